"""Picks right and wrong rows of an evaluation, with their pictures, for its report."""

from collections import defaultdict
from collections.abc import Sequence
from random import Random

from ..data.images import load_image
from ..data.rows import Row
from ..data.sources import Rows
from ..report.pictures import corners, make_picture
from ..report.samples import Group, Sample, WrittenBox
from ..scoring.matching import match_boxes
from .journal import Record
from .results import METRICS, box_outcomes

_PER_KIND = 12


def drawn_examples(rows: Rows, predictions: Sequence[Record]) -> dict[str, list[Group]]:
    """A random sample of each kind, under a heading that says how many there are."""
    kinds = defaultdict(list)
    for index, prediction in enumerate(predictions):
        outcomes = [prediction["accuracy"]] if "accuracy" in prediction else box_outcomes(prediction)["f1"]
        is_scored = "accuracy" in prediction or "matches" in prediction
        kinds[("Right" if all(outcomes) else "Wrong") if is_scored else "Not scored"].append(index)
    return {
        f"{kind}: {len(own):,} rows": [
            _group(rows[index], predictions[index]) for index in sorted(Random(0).sample(own, min(len(own), _PER_KIND)))
        ]
        for kind, own in sorted(kinds.items(), reverse=True)
    }


def _group(row: Row, prediction: Record) -> Group:
    pictures = [
        make_picture(prediction["source"].rpartition(", ")[2], load_image(x), row.boxes) for x in row.images[:1]
    ]
    matches, boxes = match_boxes(prediction["boxes"], row.boxes), []
    for index, box in enumerate(prediction["boxes"] if pictures else ()):
        match, iou = matches.get(index, (None, None))
        boxes.append(WrittenBox(corners(box, prediction["size"]), match, {} if match is None else {"IoU": iou}))
    figures = {heading: prediction[name] for name, heading in METRICS.items() if name in prediction}
    sample = Sample([prediction["output"]], {}, figures, "cut at the length limit" * prediction["truncated"], boxes)
    return Group(row.question, " or ".join(row.answers) or None, pictures, "", [sample])
