"""What a model that never looked at the image would score, and whether this one seems to be such a model."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from statistics import fmean
from typing import Any

import numpy as np

from ..scoring.answers import same_answer
from ..scoring.boxes import union_iou
from ..terminal import printable
from .journal import Record

_SEARCHED_ROWS, _STARTS = 1000, 20
_FEWEST_ROWS = 5
_FEWEST_IN_KIND = 10  # with fewer, a category's commonest answer would be close to an answer key
_NEARLY_ALL = 0.8


def is_right(answer: str | None, row: Record) -> bool:
    decimals = None if row.get("decimals") is None else int(row["decimals"])
    references = [row["reference"], *row.get("other_references", ())] if answer is not None else []
    return any(same_answer(answer or "", reference, row["question"], decimals=decimals) for reference in references)


def baselines(predictions: Sequence[Record]) -> Record:
    """Both baselines are fitted to these very rows, which favours them."""
    found: Record = {"baselines": {}, "alike": {}}
    if scored := [x for x in predictions if "accuracy" in x and "answer_box" not in x]:
        right, answers = 0, []
        for own in _kinds(scored):
            ((majority, count),) = Counter(x["reference"] for x in own).most_common(1)
            right += sum(is_right(majority, x) for x in own)
            answers.append((majority, count, Counter((x["answer"] or "").lower() for x in own)))
        mean = right / sum("accuracy" in x for x in predictions)
        found["baselines"]["accuracy"] = {"mean": mean, "answer": " / ".join(answer for answer, *_ in answers)}
        found["alike"] |= _alike("answer", [given for *_, given in answers], sum(x[1] for x in answers) / len(scored))
    if boxed := [x for x in predictions if "iou" in x and "size" in x]:
        true = [_in_fractions(x, "true_boxes") for x in boxed]
        box = best_constant_box(Random(0).sample(true, min(len(true), _SEARCHED_ROWS)))
        found["baselines"]["iou"] = {"mean": fmean(union_iou([box], own.tolist()) for own in true), "box": box}
        # In pixels too, since a model may count in those.
        written = [[str((_in_fractions(x, "boxes") * 20).round()), str(x["boxes"])] for x in boxed if x["boxes"]]
        usual = Counter(str((own * 20).round()) for own in true).most_common(1)[0][1] / len(true)
        for outputs in zip(*written, strict=True):
            found["alike"] |= _alike("boxes", [Counter(outputs)], usual)
    return found


def _kinds(predictions: Sequence[Record]) -> list[list[Record]]:
    """The rows by category, since a model tells a count from a yes-or-no question without looking."""
    sizes, kinds = Counter(x.get("category") for x in predictions), defaultdict(list)
    for x in predictions:
        kinds[x.get("category") if sizes[x.get("category")] >= _FEWEST_IN_KIND else None].append(x)
    return list(kinds.values())


def _in_fractions(prediction: Record, name: str) -> np.ndarray:
    return np.array(prediction[name], dtype=float).reshape(-1, 4) / np.tile(prediction["size"], 2)


def _alike(name: str, outputs_by_kind: Sequence[Counter[str]], true_share: float) -> dict[str, float]:
    commonest, rows = [own.most_common(1)[0] for own in outputs_by_kind], sum(own.total() for own in outputs_by_kind)
    share = sum(count for output, count in commonest if output) / rows
    return {name: share} if rows >= _FEWEST_ROWS and share >= max(_NEARLY_ALL, true_share + 0.1) else {}


def best_constant_box(rows: Sequence[np.ndarray]) -> Any:
    """A compass search for the highest mean IoU, from several rows' own boxes. A row is boxes [n, 4] in fractions."""
    boxes, starts = np.concatenate(rows), np.cumsum([0, *map(len, rows[:-1])])
    covered = np.array([union_iou([(0, 0, 1, 1)], own.tolist()) for own in rows])
    # Where a row's boxes overlap, each counts for less, so that together they have their union's area.
    weights = covered / np.add.reduceat((boxes[:, 2:] - boxes[:, :2]).prod(axis=1), starts)

    def scores(candidates: np.ndarray) -> np.ndarray:
        own = candidates[:, None]
        sides = (np.minimum(own[..., 2:], boxes[:, 2:]) - np.maximum(own[..., :2], boxes[:, :2])).clip(min=0)
        area = (own[..., 2:] - own[..., :2]).clip(min=0).prod(axis=2)
        shared = np.minimum(np.add.reduceat(sides.prod(axis=2), starts, axis=1) * weights, area)
        return (shared / (area + covered - shared).clip(min=1e-12)).mean(axis=1)

    moves = np.concatenate([np.zeros((1, 4)), *(sign * np.r_[np.eye(4), np.tile(np.eye(2), 2)] for sign in (1, -1))])
    found = []
    for box in [np.array([0.0, 0, 1, 1]), boxes.mean(axis=0), *boxes[:: -(-len(boxes) // _STARTS)]]:
        step = 0.125
        while step > 0.002:
            candidates = (box + step * moves).clip(0, 1)
            best = int(scores(candidates).round(9).argmax())
            box, step = candidates[best], step if best else step / 2
        found.append(box)
    return tuple(found[int(scores(np.array(found)).argmax())].round(4).tolist())


def baseline_notes(results: Mapping[str, Any]) -> Iterator[str]:
    for metric, own in results.get("baselines", {}).items():
        what = f'Always answering "{printable(own["answer"], 30)}"' if metric == "accuracy" else "The best constant box"
        verdict = "" if results[metric]["low"] > own["mean"] else " The model is not clearly better."
        yield f"{what} scores {own['mean']:.1%}.{verdict}"
    for name, share in results.get("alike", {}).items():
        yield f"The outputs are nearly all alike: {share:.0%} give the same {name}. The model may ignore the images."
