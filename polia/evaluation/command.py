"""`polia eval`."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..data.options import BoxOptions, load_each
from ..errors import PoliaError
from ..scoring.judge_options import JudgeOptions
from ..settings import option
from ..settings.parser import parse_settings
from . import results
from .benchmark_rows import load_benchmark
from .benchmarks import BENCHMARKS
from .config import EvalConfig
from .run import EvalSet, evaluate_sets, set_name

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class EvalInputs(JudgeOptions, BoxOptions):
    model: str = field(metadata={"help": "A hub id or a folder."})
    data: list[str] | None = option(None, "Your own rows: files or hub ids. Each is scored by itself.")
    image_root: list[str] | None = option(None, "Where image paths start: one folder, or one per data file.")
    benchmark: list[str] | None = option(None, f"Any of {', '.join(BENCHMARKS)}. NAME=FOLDER reads a local copy.")
    coco_images: str | None = option(None, "For vsr: a folder with COCO 2017's train2017 and val2017, or their images.")

    def sets(self) -> list[EvalSet]:
        data, named = self.data or [], [name.partition("=")[::2] for name in self.benchmark or []]
        benchmarks = [name for name, _ in named]
        if not data and not named:
            raise PoliaError("give --data or --benchmark")
        if unknown := [name for name in benchmarks if name not in BENCHMARKS]:
            raise PoliaError(f"benchmark {unknown[0]} is not one of {', '.join(BENCHMARKS)}")
        for name in ("image_root", "box_format", "box_scale"):
            if getattr(self, name) and not data:
                raise PoliaError(f"{name} has no effect without data")
        if self.coco_images and "vsr" not in benchmarks:
            raise PoliaError("coco_images has no effect without the benchmark vsr")
        ((commonest, count),) = Counter([*map(set_name, data), *benchmarks]).most_common(1)
        if count > 1:
            raise PoliaError(f"two sets are called {commonest}, and would share a folder; rename one")
        own = zip(data, load_each(data, self.image_root, "image_root", self), strict=True)
        return [
            *(EvalSet(set_name(source), rows) for source, rows in own),
            *(EvalSet(name, load_benchmark(name, copy, self.coco_images), BENCHMARKS[name]) for name, copy in named),
        ]


def main(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("polia eval", arguments, EvalInputs, EvalConfig)
    judge = inputs.judge() if inputs.names_judge else None
    incomplete = []
    for name, summary in evaluate_sets(inputs.model, inputs.sets(), config, judge):
        print(f"\n{results.describe(name, summary)}", flush=True)
        if summary["judge_missing"]:
            incomplete.append(name)
    logger.info("\nEvery prediction is in %s.", config.output_dir)
    if incomplete:
        raise PoliaError(
            f"the judge's scores of {', '.join(incomplete)} are incomplete; run the same command again to fill them in"
        )
