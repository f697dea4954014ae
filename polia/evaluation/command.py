"""`polia eval`."""

import logging
from collections import Counter
from collections.abc import Sequence

from ..errors import PoliaError
from ..settings.parser import parse_settings
from . import results
from .benchmark_rows import load_benchmark
from .benchmarks import BENCHMARKS
from .config import EvalConfig
from .options import EvalInputs
from .run import EvalSet, evaluate_sets, set_name

logger = logging.getLogger(__name__)


def _sets(inputs: EvalInputs) -> list[EvalSet]:
    data, named = inputs.data or [], [name.partition("=")[::2] for name in inputs.benchmark or []]
    benchmarks = [name for name, _ in named]
    if not data and not named:
        raise PoliaError("give --data or --benchmark")
    if unknown := [name for name in benchmarks if name not in BENCHMARKS]:
        raise PoliaError(f"benchmark {unknown[0]} is not one of {', '.join(BENCHMARKS)}")
    if inputs.coco_images and "vsr" not in benchmarks:
        raise PoliaError("coco_images has no effect without the benchmark vsr")
    ((commonest, count),) = Counter([*map(set_name, data), *benchmarks]).most_common(1)
    if count > 1:
        raise PoliaError(f"two sets are called {commonest}, and would share a folder; rename one")
    own = zip(data, inputs.load((data, inputs.image_root))[0], strict=True)
    return [
        *(EvalSet(set_name(source), rows) for source, rows in own),
        *(EvalSet(name, load_benchmark(name, copy, inputs.coco_images), BENCHMARKS[name]) for name, copy in named),
    ]


def main(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("polia eval", arguments, EvalInputs, EvalConfig)
    judge = inputs.judge() if inputs.names_judge else None
    incomplete = []
    for name, summary in evaluate_sets(inputs.model, _sets(inputs), config, judge):
        print(f"\n{results.describe(name, summary)}", flush=True)
        if summary["judge_missing"]:
            incomplete.append(name)
    logger.info("\nEvery prediction is in %s. `polia report` on that folder draws some.", config.output_dir)
    if incomplete:
        raise PoliaError(
            f"the judge's scores of {', '.join(incomplete)} are incomplete; run the same command again to fill them in"
        )
