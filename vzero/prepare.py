"""Has a grounding model propose each row's evidence box, so that V-Zero needs no annotation at all."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path

from tqdm.auto import tqdm

from polia.data.fingerprint import digest, row_fingerprint
from polia.data.images import ImageSource, Size, image_digest, load_image
from polia.data.rows import Box, Row, is_proper
from polia.data.screening import screen
from polia.data.sources import Rows, RowSource, load_rows
from polia.errors import PoliaError
from polia.evaluation.config import DecodingConfig
from polia.evaluation.evaluator import Evaluator, SavedModelEvaluator
from polia.evaluation.journal import PROGRESS_FILE, Journal, Record
from polia.files import sole_writer, write_lines, writing
from polia.models import loading
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.rollout.reading import Rollout

from .contact_sheet import draw_contact_sheet

logger = logging.getLogger(__name__)

PROGRESS_FORMAT = 2
_PROMPT = PromptSettings(
    instruction="Do not answer. Give the region of the image that settles this question, as JSON: "
    '{"bbox_2d": [x1, y1, x2, y2]}.',
    thinking=False,
    max_pixels=1_003_520,
)


def propose_boxes(model: str | Path, data: RowSource, config: DecodingConfig) -> None:
    """Writes `train.jsonl`, `ungrounded.jsonl` and `contact-sheet.jpg`. Run again, it goes on where it stopped."""
    folder = Path(config.output_dir)
    model_config, processor = loading.config_and_processor(model)
    given = config.prompt_settings
    # A saved instruction is right for a model that was trained to ground, but not for one trained on "Be brief."
    saved = getattr(model_config, "polia", {}).get("instruction")
    if config.instruction is None and saved and "box" not in saved.lower():
        given.instruction = _PROMPT.instruction
    encoder = PromptEncoder(processor, model_config, given, _PROMPT)
    evaluator = SavedModelEvaluator(model, model_config, encoder, config)

    def check(row: Row, sizes: list[Size]) -> None:
        if not sizes:
            raise PoliaError("missing field 'image'")
        encoder.check_length(row, sizes, config.max_prompt_length)

    rows, skipped, *_ = screen(load_rows(data).without("answer"), check, skip_bad=config.skip_bad_rows, progress=True)
    identified = tqdm(rows, "Identifying rows", leave=False, delay=1)
    job = {
        "format": PROGRESS_FORMAT,
        "model weights": loading.weights_digest(model, config.bits),
        "rows": digest([(row_fingerprint(row), row.boxes, _has_evidence(row)) for row in identified]),
        "max_completion_length": config.max_completion_length,
    }
    with sole_writer(folder), closing(evaluator):
        progress = folder / PROGRESS_FILE
        if not progress.exists() and any((folder / name).exists() for name in ("train.jsonl", "ungrounded.jsonl")):
            raise PoliaError(f"{folder} already holds other files; choose another output_dir")
        migrate = partial(_migrate, model, rows)
        journal = Journal(progress, job | asdict(encoder.settings), {"boxes": list | None}, migrate)
        if len(journal.records) > len(rows):
            raise PoliaError(f"{progress} is damaged: it has more lines than there are rows; choose another output_dir")
        for batch in _propose(evaluator, rows, len(journal.records)):
            journal.add(batch)
        _write_results(folder, rows, journal.records, skipped)


def _migrate(model: str | Path, rows: Rows, job: Record) -> Record:
    """Format 1 identified rows and weights in other ways. What does not match in those is marked as unknown."""
    if job["format"] > 1:
        return job
    of_rows, of_model, folder = hashlib.sha256(), hashlib.sha256(), Path(model).expanduser()
    for row in rows:
        images = [image.resolve() if isinstance(image, Path) else image_digest(image) for image in row.images]
        of_rows.update(repr((row.question, images, row.boxes, _has_evidence(row))).encode())
    for path in [*folder.glob("config.json"), *sorted(folder.glob("*.safetensors"))]:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - (1 << 24), 0))
            of_model.update(file.read())
    same = {"rows": job["rows"] == of_rows.hexdigest(), "model weights": job["model"] in (of_model.hexdigest(), model)}
    kept = {name: value for name, value in job.items() if name not in ("format", "rows")}
    return kept | {name: None for name in same if not same[name]}


def _propose(evaluator: Evaluator, rows: Rows, first: int) -> Iterator[list[Record]]:
    with tqdm(desc="Proposing boxes", total=len(rows), initial=first, delay=1) as bar:
        for start in range(first, len(rows), evaluator.batch_size):
            batch = [rows[index] for index in range(start, min(start + evaluator.batch_size, len(rows)))]
            read = iter(list(map(_proposal, evaluator.answer([row for row in batch if not _has_evidence(row)]))))
            yield [{"boxes": row.boxes} if _has_evidence(row) else next(read) for row in batch]
            bar.update(len(batch))


def _has_evidence(row: Row) -> bool:
    """A positive crop alone is not enough: a negative one can only be drawn around a box."""
    return bool(row.boxes) or None not in (row.positive_crop, row.negative_crop)


def _proposal(rollout: Rollout) -> Record:
    size = rollout.prompt.image_size
    clipped: list[Box] = []
    for box in rollout.boxes:
        left, top, right, bottom = (round(min(max(edge, 0), size[i % 2])) for i, edge in enumerate(box))
        # A lone pixel in the corner is what fractions look like in another frame.
        if is_proper((left, top, right, bottom)) and max(right, bottom) > 1:
            clipped.append((left, top, right, bottom))
    if clipped:
        return {"boxes": list(dict.fromkeys(clipped))}
    reason = "no box lies in the image" if rollout.boxes else "no box was written"
    return {"reason": reason + " before max_completion_length" * rollout.completion.truncated, "output": rollout.text}


def _write_results(folder: Path, rows: Rows, proposals: list[Record], skipped: list[str]) -> None:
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
    if left_out := len(failed) + len(skipped):
        logger.warning("%d rows could not be grounded; %s lists them.", left_out, folder / "ungrounded.jsonl")


def _record(row: Row, answer: object, folder: Path, dropped: set[str]) -> Record:
    def stored(image: ImageSource) -> str:
        if not isinstance(image, Path):
            path = folder / "images" / f"{image_digest(image)[:32]}.png"
            path.parent.mkdir(exist_ok=True)
            load_image(image).save(path, compress_level=1)
            image = path
        return os.path.relpath(image.resolve(), folder.resolve())

    record: Record = {"images": list(map(stored, row.images)), "question": row.question, "boxes": row.boxes}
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
