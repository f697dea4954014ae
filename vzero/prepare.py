"""Has a grounding model propose each row's evidence box, so that V-Zero needs no annotation at all."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from polia.data.images import ImageSource, Size, load_image
from polia.data.rows import Box, Row, is_proper
from polia.data.screening import screen
from polia.data.sources import Rows, RowSource, load_rows, read_text
from polia.errors import PoliaError
from polia.models import loading, vocabulary
from polia.models.families import BoxFrame
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.rollout.interface import Sampling
from polia.rollout.transformers_backend import TransformersRollout
from polia.scoring.reading import Rollout, read_rollout
from polia.training.config import option

from .contact_sheet import draw_contact_sheet

logger = logging.getLogger(__name__)

PROGRESS_FORMAT = 1
_PROMPT = PromptSettings(
    'Do not answer. Give the region of the image that settles this question, as JSON: {"bbox_2d": [x1, y1, x2, y2]}.',
    thinking=False,
    max_pixels=1_003_520,
)


@dataclass
class PrepareConfig:
    output_dir: str
    instruction: str | None = option(None, "Follows each question. By default the model's saved one, or ours.")
    box_frame: str | None = option(None, "What the model's coordinates count. Known families need none.", BoxFrame)
    max_pixels: int | None = option(None, "Larger images are scaled down to this area; by default 1,003,520.")
    max_prompt_length: int = option(4096, "A row with a longer prompt, image tokens included, is a bad row.")
    max_completion_length: int = option(256, "Decoding stops after this many tokens.")
    batch_size: int = option(16, "Rows that are decoded at once.")
    skip_bad_rows: bool = option(False, "Skip and count bad rows instead of stopping at the first.")

    def __post_init__(self) -> None:
        for name in ("max_pixels", "max_prompt_length", "max_completion_length", "batch_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise PoliaError(f"{name} must be above 0, not {getattr(self, name)}")


def propose_boxes(model: str | Path, data: RowSource, config: PrepareConfig) -> None:
    """Writes `train.jsonl`, `ungrounded.jsonl` and `contact-sheet.jpg`. Run again, it goes on where it stopped."""
    folder = Path(config.output_dir)
    model_config, processor = loading.config_and_processor(model)
    given: Any = {name: getattr(config, name) for name in ("instruction", "box_frame", "max_pixels")}
    encoder = PromptEncoder(processor, model_config, PromptSettings(**given), _PROMPT)

    def check(row: Row, sizes: list[Size]) -> None:
        if not sizes:
            raise PoliaError("missing field 'image'")
        encoder.check_length(row, sizes, config.max_prompt_length)

    rows = screen(load_rows(data), check, skip_bad=config.skip_bad_rows, progress=True)
    job = {"model": str(model), "rows": _fingerprint(rows), "max_completion_length": config.max_completion_length}
    proposals = _resume(folder, {"format": PROGRESS_FORMAT} | job | asdict(encoder.settings))
    if len(proposals) < len(rows):
        with (folder / "progress.jsonl").open("a", encoding="utf-8") as log:
            for batch in _propose(model, encoder, rows, len(proposals), config):
                proposals += batch
                log.write("".join(json.dumps(proposal) + "\n" for proposal in batch))
                log.flush()
    _write_results(folder, rows, proposals)


def _fingerprint(rows: Rows) -> str:
    digest = hashlib.sha256()
    for row in rows:
        images = [image.resolve() if isinstance(image, Path) else _digest(image) for image in row.images]
        digest.update(repr((row.question, images, row.boxes, row.positive_crop is None)).encode())
    return digest.hexdigest()


def _digest(image: ImageSource) -> str:
    return hashlib.sha256(image if isinstance(image, bytes) else load_image(image).tobytes()).hexdigest()


def _resume(folder: Path, job: dict[str, Any]) -> list[dict[str, Any]]:
    """The proposals of an earlier run of the same job. `progress.jsonl` holds the job, then a line per row."""
    path = folder / "progress.jsonl"
    # A stop may have cut the last line short.
    lines = read_text(path).split("\n")[:-1] if path.is_file() else []
    if not lines:
        if folder.is_file() or any((folder / name).exists() for name in ("train.jsonl", "ungrounded.jsonl")):
            raise PoliaError(f"{folder} already holds other files; choose another output_dir")
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(job) + "\n", encoding="utf-8")
        return []
    try:
        earlier, *proposals = map(json.loads, lines)
    except ValueError:
        raise PoliaError(f"{path} is damaged; choose another output_dir") from None
    if changed := [name for name in job if earlier.get(name) != job[name]]:
        raise PoliaError(f"{folder} was prepared with other {' and '.join(changed)}; choose another output_dir")
    os.truncate(path, path.read_bytes().rindex(b"\n") + 1)
    return proposals


def _propose(
    name: str | Path, encoder: PromptEncoder, rows: Rows, first: int, config: PrepareConfig
) -> Iterator[list[dict[str, Any]]]:
    on_gpu = torch.cuda.is_available()
    half = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    model = loading.load_model(name, torch.bfloat16 if half else torch.float32).to("cuda" if on_gpu else "cpu")
    backend, processor = TransformersRollout(model), encoder.processor
    ids = vocabulary.stop_ids(model, processor.tokenizer), vocabulary.excluded_ids(model, processor)
    sampling = Sampling(1, config.max_completion_length, 0.0, *ids)
    with tqdm(desc="Proposing boxes", total=len(rows), initial=first, delay=1) as bar:
        for start in range(first, len(rows), config.batch_size):
            batch = [rows[index] for index in range(start, min(start + config.batch_size, len(rows)))]
            prompts = encoder.encode_all([row for row in batch if not _has_evidence(row)])
            groups = backend.generate(prompts, sampling) if prompts else []
            read = (
                read_rollout(prompt, one, encoder.vocabulary) for prompt, (one,) in zip(prompts, groups, strict=True)
            )
            yield [{"boxes": row.boxes} if _has_evidence(row) else _proposal(next(read)) for row in batch]
            bar.update(len(batch))


def _has_evidence(row: Row) -> bool:
    return bool(row.boxes) or row.positive_crop is not None


def _proposal(rollout: Rollout) -> dict[str, Any]:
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


def _write_results(folder: Path, rows: Rows, proposals: list[dict[str, Any]]) -> None:
    grounded = [index for index, proposal in enumerate(proposals) if "boxes" in proposal]
    failed = [index for index, proposal in enumerate(proposals) if "boxes" not in proposal]

    def with_boxes(index: int) -> Row:
        return replace(rows[index], boxes=tuple(map(tuple, proposals[index]["boxes"])))

    _write_lines(folder / "train.jsonl", (_record(with_boxes(index), folder) for index in grounded))
    reports = ({"source": rows.where(i), "question": rows[i].question} | proposals[i] for i in failed)
    _write_lines(folder / "ungrounded.jsonl", reports)
    if not grounded:
        raise PoliaError(f"the model grounded none of the {len(rows)} rows; see {folder / 'ungrounded.jsonl'}")
    draw_contact_sheet(grounded, with_boxes).save(folder / "contact-sheet.jpg", quality=90)
    logger.info("%d rows are in %s; contact-sheet.jpg shows their crops.", len(grounded), folder / "train.jsonl")
    if failed:
        logger.warning("%d rows could not be grounded; %s lists them.", len(failed), folder / "ungrounded.jsonl")


def _record(row: Row, folder: Path) -> dict[str, Any]:
    def stored(image: ImageSource) -> str:
        if not isinstance(image, Path):
            path = folder / "images" / f"{_digest(image)[:32]}.png"
            path.parent.mkdir(exist_ok=True)
            load_image(image).save(path, compress_level=1)
            image = path
        return os.path.relpath(image.resolve(), folder.resolve())

    record = {"images": [stored(image) for image in row.images], "question": row.question, "boxes": row.boxes}
    crops = {"positive_crop": row.positive_crop, "negative_crop": row.negative_crop}
    record |= {name: stored(crop) for name, crop in crops.items() if crop is not None}
    return record | ({} if row.answer is None else {"answer": row.answer}) | dict(row.extra)


def _write_lines(path: Path, records: Iterator[dict[str, Any]]) -> None:
    """Renamed into place, so that a stop leaves no half of a file."""
    draft = path.with_suffix(".part")
    with draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, default=str) + "\n" for record in records)
    draft.replace(path)
