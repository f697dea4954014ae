"""Sums a set's predictions up, stores them, and reads them back."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import PoliaError
from ..files import read_text, refuse_newer_format, staged, write_lines, write_whole
from ..report.evaluation import RESULTS_FILE, write_examples
from ..report.samples import Group
from ..terminal import printable, table
from .baselines import baseline_notes
from .benchmarks import grouped
from .intervals import mean_score
from .journal import Record, check_fields

FORMAT = 1
METRICS = {"accuracy": "accuracy", "judge": "judge", "iou": "IoU"}  # each score's key, and its heading
BOX_METRICS = {"precision": "precision", "recall": "recall", "f1": "F1"}  # over boxes, where those are over rows
_PREDICTIONS_FILE = "predictions.jsonl"
_MAX_SHOWN_CATEGORIES = 20
_SHORT_WORDS = 3
_PREDICTION_FIELDS = {"id": str, "image": str, "question": str, **dict.fromkeys(METRICS, int | float | None)}


def summarise(predictions: Sequence[Record]) -> Record:
    """A score is absent where it does not apply to a row, and None where it could not be had."""
    categories = {name: members for name, members in grouped(predictions, "category").items() if name is not None}
    wrong = [record["answer"] or "" for record in predictions if record.get("accuracy") == 0]
    return _estimates(predictions) | {
        "categories": {name: _estimates(categories[name]) for name in sorted(categories)},
        "truncated": sum(record["truncated"] for record in predictions),
        "no_answer": sum(not record["answer"] for record in predictions),
        "wordy": sum(len(answer.split()) > _SHORT_WORDS for answer in wrong),
        "no_boxes": sum("iou" in record and not record["boxes"] for record in predictions),
        "judge_missing": sum(record.get("judge", 0) is None for record in predictions),
    }


def box_outcomes(prediction: Record) -> dict[str, list[float]]:
    """1 for each box that is matched, and 0 for each other. The means of many rows' are the three scores."""
    if (matches := prediction.get("matches")) is None:
        return {name: [] for name in BOX_METRICS}
    written, true = ([1.0] * matches + [0.0] * (len(prediction.get(x, ())) - matches) for x in ("boxes", "true_boxes"))
    return {"precision": written, "recall": true, "f1": written + true}


def _estimates(predictions: Sequence[Record]) -> Record:
    estimates: Record = {"rows": len(predictions)}
    for metric in METRICS:
        scored = [record for record in predictions if metric in record]
        scores = [record[metric] for record in scored]
        # Scores are not missing at random: a row with no answer gets its 0 without a call to the judge.
        if scores and None not in scores:
            estimates[metric] = mean_score(scores, [record["image"] for record in scored])._asdict()
    outcomes = [(box_outcomes(record), record["image"]) for record in predictions]
    for metric in BOX_METRICS:
        if pairs := [(outcome, image) for own, image in outcomes for outcome in own[metric]]:
            estimates[metric] = mean_score(*zip(*pairs, strict=True))._asdict()
    return estimates


def save(folder: Path, results: Record, predictions: Sequence[Record], examples: dict[str, list[Group]]) -> Record:
    """Returns the results as they were stored."""
    stored = {"format": FORMAT} | results
    with staged(folder, [RESULTS_FILE]) as draft:
        write_lines(draft / _PREDICTIONS_FILE, predictions)
        write_examples(draft, describe(folder.name, stored), examples)
        write_whole(draft / RESULTS_FILE, json.dumps(stored, indent=2) + "\n")
    return stored


def load(folder: Path) -> tuple[Record, list[Record]]:
    texts = read_text(folder / RESULTS_FILE), read_text(folder / _PREDICTIONS_FILE)
    try:
        results, predictions = json.loads(texts[0]), [json.loads(line) for line in texts[1].split("\n") if line.strip()]
        version = int(results["format"])
        if version <= FORMAT:
            check_fields([results], {"settings": dict})
            check_fields(predictions, _PREDICTION_FIELDS)
    except (ValueError, KeyError, TypeError):
        raise PoliaError(f"{folder} is damaged, or was not written by `polia eval`") from None
    refuse_newer_format(folder, version, FORMAT)
    return results, predictions


def describe(name: str, results: Record) -> str:
    shown = [metric for metric in METRICS if metric in results]
    categories = results["categories"] if len(results["categories"]) <= _MAX_SHOWN_CATEGORIES else {}
    lines = [["", "rows", *(f"{METRICS[metric]} (95% interval)" for metric in shown)]]
    for label, part in [(name, results), *((f"  {printable(key)}", part) for key, part in categories.items())]:
        cells = (interval(part[key]) if key in part else "" for key in shown)
        lines.append([label, f"{part['rows']:,}", *cells])
    return "\n".join([table(lines), *_notes(results)])


def interval(estimate: Record) -> str:
    return "{mean:.1%} ({low:.1%} to {high:.1%})".format(**estimate)


def _notes(results: Mapping[str, Any]) -> Iterator[str]:
    if found := [f"{name} {interval(results[x])}" for x, name in BOX_METRICS.items() if x in results]:
        yield f"Boxes at IoU 0.5: {', '.join(found)}"
    yield from baseline_notes(results)
    for name, score in results.get("official", {}).items():
        yield f"Official score, {name}: {'needs every row and its score' if score is None else f'{score:.1f}'}"
    counts = {
        "Bad rows skipped": len(results["skipped"]),
        "Cut at max_completion_length": results["truncated"],
        "No answer found, so scored as wrong": results["no_answer"],
        f"Wrong by rule and over {_SHORT_WORDS} words long, where a judge may disagree": results["wordy"],
        "No box written, so an IoU of 0": results["no_boxes"],
        "No score from the judge, so it has no mean": results["judge_missing"],
    }
    yield from (f"{what}: {count:,}" for what, count in counts.items() if count)
