"""Evaluates a model: checks the rows, answers those that have no saved answer, scores them and sums up."""

import logging
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from ..data.screening import screen
from ..data.sources import Rows, RowSource, load_rows
from ..errors import PoliaError
from ..files import sole_writer
from ..models import loading
from ..models.prompts import PromptEncoder
from ..scoring.judge import Judge
from . import results
from .baselines import baselines
from .benchmark_rows import load_benchmark
from .benchmarks import BENCHMARKS, Benchmark
from .config import EvalConfig
from .evaluator import Evaluator, SavedModelEvaluator, encoder_as_trained
from .examples import drawn_examples
from .journal import PROGRESS_FILE, Journal, Record
from .predictions import OUTPUT_FIELDS, add_judge_scores, describe_output, describe_row, score

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvalSet:
    name: str  # of its folder
    rows: Rows
    benchmark: Benchmark | None = None


class _Checked(NamedTuple):
    name: str
    rows: Rows
    records: list[Record]  # one for each row
    skipped: list[str]


def evaluate(
    model: str | Path,
    data: RowSource,
    config: EvalConfig,
    *,
    judge: Judge | None = None,
    coco_images: str | None = None,
) -> Record:
    """What `polia eval` does, for one set: anything that `load_rows` takes, or a benchmark's name.

    Returns the contents of the set's `results.json`.
    """
    if not isinstance(model, str | Path):
        raise PoliaError(f"model must be a hub id or a folder, not a {type(model).__name__}; save it first")
    if coco_images and data != "vsr":
        raise PoliaError("coco_images has no effect without the benchmark vsr")
    if isinstance(data, str) and data in BENCHMARKS:
        chosen = EvalSet(data, load_benchmark(data, coco_images=coco_images), BENCHMARKS[data])
    else:
        chosen = EvalSet(set_name(str(data)) if isinstance(data, str | Path) else "rows", load_rows(data))
    ((_, summary),) = evaluate_sets(model, [chosen], config, judge)
    return summary


def set_name(source: str) -> str:
    path = Path(source).expanduser()
    # With no dot, it can name neither another folder nor one of the job's own files.
    return re.sub("[.:]", "-", path.stem if path.is_file() else path.resolve().name)


def evaluate_sets(
    model: str | Path, sets: Sequence[EvalSet], config: EvalConfig, judge: Judge | None
) -> Iterator[tuple[str, Record]]:
    """Yields each set's name and results as it is finished."""
    folder = Path(config.output_dir)
    if not (folder / PROGRESS_FILE).exists() and any(not path.name.startswith(".") for path in folder.glob("*")):
        raise PoliaError(f"{folder} already holds other files; choose another output_dir")
    model_config, processor = loading.config_and_processor(model)
    encoder = encoder_as_trained(model, model_config, processor, config, config.prompt)
    logger.info("Instruction: %r. max_pixels: %s.", encoder.settings.instruction, encoder.settings.max_pixels)
    evaluator = SavedModelEvaluator(model, model_config, encoder, config)
    settings = asdict(encoder.settings) | {"max_completion_length": config.max_completion_length}
    # Before the weights are loaded, so that a bad row is reported at once.
    checked = [_check(eval_set, encoder, config) for eval_set in sets]
    if any("true_boxes" in record for eval_set in checked for record in eval_set.records):
        # Raises if the frame was only our stand-in.
        replace(encoder.settings, box_frame=config.box_frame).completed_for(model_config)
    with sole_writer(folder), closing(evaluator):
        job = {"format": results.FORMAT, "job": "eval", "model weights": loading.weights_digest(model, config.bits)}
        journal = Journal(
            folder / PROGRESS_FILE, job | settings | {"opening": encoder.opening}, OUTPUT_FIELDS, _migrate
        )
        settings |= encoder.pixel_limits
        for eval_set, (name, rows, records, skipped) in zip(sets, checked, strict=True):
            outputs = _outputs(name, rows, [record["id"] for record in records], journal, evaluator)
            thinking = bool(encoder.opening)
            predictions = [score(record, outputs[record["id"]], thinking=thinking) for record in records]
            if judge:
                add_judge_scores(predictions, judge, folder)
            summary: Record = {"model": str(model), "settings": settings, "judge_model": judge and judge.model}
            summary |= results.summarise(predictions) | {"rows_in_set": len(eval_set.rows), "skipped": skipped}
            summary |= baselines(predictions)
            if eval_set.benchmark and eval_set.benchmark.official:
                title, compute = eval_set.benchmark.official
                summary["official"] = {title: compute(predictions) if len(rows) == len(eval_set.rows) else None}
            yield name, results.save(folder / name, summary, predictions, drawn_examples(rows, predictions))


def _migrate(job: Record) -> Record:
    """Until the opening was recorded, there was one only with `thinking`."""
    return {"opening": "<think>" * bool(job.get("thinking")), "system_prompt": None} | job


def _check(chosen: EvalSet, encoder: PromptEncoder, config: EvalConfig) -> _Checked:
    name, rows = chosen.name, chosen.rows
    if config.limit and config.limit < len(rows):
        # So that it neither replaces the whole set's results nor passes for them.
        name = f"{name}-sample-{config.limit}"
        # Benchmarks are often sorted by topic, so the first rows would not stand for the rest.
        order = list(range(len(rows)))
        random.Random(0).shuffle(order)
        rows = rows.select(sorted(order[: config.limit]))
    check = partial(encoder.check_length, limit=config.max_prompt_length)
    rows, skipped, sizes, _ = screen(rows, check, skip_bad=config.skip_bad_rows, progress=True)
    columns = ("decimals", "pair") if chosen.benchmark else ()
    indices = tqdm(range(len(rows)), "Identifying rows", leave=False, delay=1)
    records = [describe_row(rows[index], rows.where(index), columns) for index in indices]
    for record, own in zip(records, (own for own in sizes if own is not None), strict=True):
        record |= {"size": own[0]} if own else {}
    if not any(record["reference"] or "true_boxes" in record for record in records):
        logger.warning("No row of %s has an 'answer' or 'boxes': its predictions get no score.", chosen.name)
    return _Checked(name, rows, records, skipped)


def _outputs(name: str, rows: Rows, ids: list[str], journal: Journal, evaluator: Evaluator) -> dict[str, Record]:
    """By row id."""
    outputs, size = {record["id"]: record for record in journal.records}, evaluator.batch_size
    distinct = list({row_id: index for index, row_id in enumerate(ids)}.items())
    # Rounding depends on a row's neighbours, so a batch that a stop cut short is answered again as a whole.
    batches = [distinct[start : start + size] for start in range(0, len(distinct), size)]
    waiting = [batch for batch in batches if any(row_id not in outputs for row_id, _ in batch)]
    done = len(distinct) - sum(map(len, waiting))
    with tqdm(desc=f"Answering {name}", total=len(distinct), initial=done, leave=False, delay=1) as bar:
        for batch in waiting:
            rollouts = zip(batch, evaluator.answer([rows[index] for _, index in batch]), strict=True)
            written = {row_id: {"id": row_id} | describe_output(rollout) for (row_id, _), rollout in rollouts}
            journal.add(list(written.values()))
            outputs |= written
            bar.update(len(batch))
    return outputs
