"""Has a grounding model propose each row's evidence box, so that V-Zero needs no annotation at all."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from polia.data.images import Size, image_digest
from polia.data.rows import Box, Row, is_proper
from polia.data.screening import screen
from polia.data.sources import Rows, RowSource, load_rows
from polia.errors import PoliaError
from polia.evaluation.decoding import DecodingConfig, GreedyDecoder
from polia.evaluation.journal import PROGRESS_FILE, Journal
from polia.models import loading
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.scoring.reading import Rollout
from polia.training.config import option
from polia.training.run_folder import sole_writer

from .prepared_files import write_results

PROGRESS_FORMAT = 1
_PROMPT = PromptSettings(
    'Do not answer. Give the region of the image that settles this question, as JSON: {"bbox_2d": [x1, y1, x2, y2]}.',
    thinking=False,
    max_pixels=1_003_520,
)


@dataclass
class PrepareConfig(DecodingConfig):
    max_pixels: int | None = option(None, "Larger images are scaled down to this area; by default 1,003,520.")


def propose_boxes(model: str | Path, data: RowSource, config: PrepareConfig) -> None:
    """Writes `train.jsonl`, `ungrounded.jsonl` and `contact-sheet.jpg`. Run again, it goes on where it stopped."""
    folder = Path(config.output_dir)
    model_config, processor = loading.config_and_processor(model)
    given: Any = {name: getattr(config, name) for name in ("instruction", "box_frame", "max_pixels")}
    # A saved instruction is right for a model that was trained to ground, but not for one trained on "Be brief."
    saved = getattr(model_config, "polia", {}).get("instruction")
    if config.instruction is None and saved and "box" not in saved.lower():
        given["instruction"] = _PROMPT.instruction
    encoder = PromptEncoder(processor, model_config, PromptSettings(**given), _PROMPT)
    decoder = GreedyDecoder(model, model_config, encoder, config)

    def check(row: Row, sizes: list[Size]) -> None:
        if not sizes:
            raise PoliaError("missing field 'image'")
        encoder.check_length(row, sizes, config.max_prompt_length)

    rows, skipped = screen(load_rows(data).without("answer"), check, skip_bad=config.skip_bad_rows, progress=True)
    job = {
        "format": PROGRESS_FORMAT,
        "model": _identity(model),
        "model weights": loading.weights_digest(model),
        "rows": _fingerprint(rows),
        "max_completion_length": config.max_completion_length,
    }
    with sole_writer(folder):
        progress = folder / PROGRESS_FILE
        if not progress.exists() and any((folder / name).exists() for name in ("train.jsonl", "ungrounded.jsonl")):
            raise PoliaError(f"{folder} already holds other files; choose another output_dir")
        journal = Journal(progress, job | asdict(encoder.settings), {"boxes": list | None})
        if len(journal.records) > len(rows):
            raise PoliaError(f"{progress} is damaged: it has more lines than there are rows; choose another output_dir")
        for batch in _propose(decoder, rows, len(journal.records)):
            journal.add(batch)
        write_results(folder, rows, journal.records, skipped)


def _identity(model: str | Path) -> str:
    """All that older folders recorded of the model: a hub id, or its config and the end of each weight file."""
    folder, digest = Path(model).expanduser(), hashlib.sha256()
    if not folder.is_dir():
        return str(model)
    for path in [*folder.glob("config.json"), *sorted(folder.glob("*.safetensors"))]:
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - (1 << 24), 0))
            digest.update(file.read())
    return digest.hexdigest()


def _fingerprint(rows: Rows) -> str:
    digest = hashlib.sha256()
    for row in tqdm(rows, "Identifying rows", leave=False, delay=1):
        images = [image.resolve() if isinstance(image, Path) else image_digest(image) for image in row.images]
        digest.update(repr((row.question, images, row.boxes, _has_evidence(row))).encode())
    return digest.hexdigest()


def _propose(decoder: GreedyDecoder, rows: Rows, first: int) -> Iterator[list[dict[str, Any]]]:
    with decoder.running() as answer, tqdm(desc="Proposing boxes", total=len(rows), initial=first, delay=1) as bar:
        for start in range(first, len(rows), decoder.batch_size):
            batch = [rows[index] for index in range(start, min(start + decoder.batch_size, len(rows)))]
            read = answer([row for row in batch if not _has_evidence(row)])
            yield [{"boxes": row.boxes} if _has_evidence(row) else _proposal(next(read)) for row in batch]
            bar.update(len(batch))


def _has_evidence(row: Row) -> bool:
    """A positive crop alone is not enough: a negative one can only be drawn around a box."""
    return bool(row.boxes) or None not in (row.positive_crop, row.negative_crop)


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
