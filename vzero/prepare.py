"""Has a grounding model propose each row's evidence box, so that V-Zero needs no annotation at all."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tqdm.auto import tqdm

from polia.data.fingerprint import digest, row_fingerprint
from polia.data.images import Size, image_digest
from polia.data.rows import Box, Row, is_proper
from polia.data.screening import screen
from polia.data.sources import Rows, RowSource, load_rows
from polia.errors import PoliaError
from polia.evaluation.config import DecodingConfig
from polia.evaluation.evaluator import Evaluator, SavedModelEvaluator
from polia.evaluation.journal import PROGRESS_FILE, Journal, Record
from polia.files import sole_writer
from polia.models import loading
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.rollout.reading import Rollout

from .prepared_files import write_results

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
        "model weights": loading.weights_digest(model),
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
        write_results(folder, rows, journal.records, skipped)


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
