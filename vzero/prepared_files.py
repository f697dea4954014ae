"""Writes what `vzero prepare` found: the training file, the rows that failed, and the contact sheet."""

import json
import logging
import os
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from polia.data.images import ImageSource, image_digest, load_image
from polia.data.rows import Row
from polia.data.sources import Rows
from polia.errors import PoliaError
from polia.files import write_lines, writing

from .contact_sheet import draw_contact_sheet

logger = logging.getLogger(__name__)


def write_results(folder: Path, rows: Rows, proposals: list[dict[str, Any]], skipped: list[str]) -> None:
    grounded = [index for index, proposal in enumerate(proposals) if "boxes" in proposal]
    failed = [index for index, proposal in enumerate(proposals) if "boxes" not in proposal]

    def with_boxes(index: int) -> Row:
        return replace(rows[index], boxes=tuple(map(tuple, proposals[index]["boxes"])))

    dropped: set[str] = set()
    records = (_record(with_boxes(i), rows.column(i, "answer"), folder, dropped) for i in grounded)
    write_lines(folder / "train.jsonl", records)
    if dropped:
        logger.warning("JSON cannot hold %s, so train.jsonl lacks that.", " or ".join(sorted(dropped)))
    reports = ({"source": rows.where(i), "question": rows[i].question} | proposals[i] for i in failed)
    write_lines(folder / "ungrounded.jsonl", chain(reports, ({"reason": fault} for fault in skipped)))
    if not grounded:
        raise PoliaError(f"the model grounded none of the {len(rows)} rows; see {folder / 'ungrounded.jsonl'}")
    with writing(folder / "contact-sheet.jpg"):
        draw_contact_sheet(grounded, with_boxes).save(folder / "contact-sheet.jpg", quality=90)
    logger.info("%d rows are in %s; contact-sheet.jpg shows their crops.", len(grounded), folder / "train.jsonl")
    if failed or skipped:
        logger.warning(
            "%d rows could not be grounded; %s lists them.", len(failed) + len(skipped), folder / "ungrounded.jsonl"
        )


def _record(row: Row, answer: object, folder: Path, dropped: set[str]) -> dict[str, Any]:
    def stored(image: ImageSource) -> str:
        if not isinstance(image, Path):
            path = folder / "images" / f"{image_digest(image)[:32]}.png"
            path.parent.mkdir(exist_ok=True)
            load_image(image).save(path, compress_level=1)
            image = path
        return os.path.relpath(image.resolve(), folder.resolve())

    record: dict[str, Any] = {
        "images": [stored(image) for image in row.images],
        "question": row.question,
        "boxes": row.boxes,
    }
    crops = {"positive_crop": row.positive_crop, "negative_crop": row.negative_crop}
    record |= {name: stored(crop) for name, crop in crops.items() if crop is not None}
    # The boxes are in the image's own pixels, whatever size the row stated.
    others = {name: value for name, value in row.extra.items() if name not in ("width", "height")}
    for name, value in (others if answer is None else {"answer": answer} | others).items():
        try:
            json.dumps(value)
            record[name] = value
        except TypeError:
            dropped.add(name)
    return record
