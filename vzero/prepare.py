"""Has a grounding model propose each row's evidence box, so that V-Zero needs no annotation at all."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from polia.data.images import Size, image_digest
from polia.data.rows import Box, Row, is_proper
from polia.data.screening import screen
from polia.data.sources import Rows, RowSource, load_rows, read_text
from polia.errors import PoliaError
from polia.models import loading, vocabulary
from polia.models.families import BoxFrame
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.rollout.choice import BackendName, TransformersSampler, choose_backend
from polia.rollout.interface import Sampler, Sampling
from polia.rollout.vllm_backend import EngineSettings, VllmRollout
from polia.scoring.reading import Rollout, read_rollout
from polia.training.config import option
from polia.training.memory import out_of_memory_advice
from polia.training.run_folder import sole_writer

from .prepared_files import write_results

PROGRESS_FORMAT = 1
_VLLM_MEMORY = 0.8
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
    batch_size: int | None = option(None, "Rows that are decoded at once: 16, or 256 with vLLM.")
    skip_bad_rows: bool = option(False, "Skip and count bad rows instead of stopping at the first.")
    rollout: str = option("auto", "What decodes: by default vLLM, where it and a GPU are present.", BackendName)
    vllm_memory: float | None = option(
        None, f"The share of the GPU's memory that vLLM takes; by default {_VLLM_MEMORY}."
    )

    def __post_init__(self) -> None:
        for name in ("max_pixels", "max_prompt_length", "max_completion_length", "batch_size"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise PoliaError(f"{name} must be above 0, not {getattr(self, name)}")
        if self.vllm_memory is not None and not 0 < self.vllm_memory < 1:
            raise PoliaError(f"vllm_memory must be above 0 and below 1, not {self.vllm_memory}")


def propose_boxes(model: str | Path, data: RowSource, config: PrepareConfig) -> None:
    """Writes `train.jsonl`, `ungrounded.jsonl` and `contact-sheet.jpg`. Run again, it goes on where it stopped."""
    folder = Path(config.output_dir)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise PoliaError("vzero prepare runs as one process; start it without torchrun")
    if folder.is_file():
        raise PoliaError(f"output_dir {folder} is a file")
    model_config, processor = loading.config_and_processor(model)
    uses_vllm = choose_backend(config.rollout, model_config, _device()) == "vllm"
    if config.vllm_memory is not None and not uses_vllm:
        raise PoliaError("vllm_memory has no effect without vLLM")
    given: Any = {name: getattr(config, name) for name in ("instruction", "box_frame", "max_pixels")}
    # A saved instruction is right for a model that was trained to ground, but not for one trained on "Be brief."
    saved = getattr(model_config, "polia", {}).get("instruction")
    if config.instruction is None and saved and "box" not in saved.lower():
        given["instruction"] = _PROMPT.instruction
    encoder = PromptEncoder(processor, model_config, PromptSettings(**given), _PROMPT)

    def check(row: Row, sizes: list[Size]) -> None:
        if not sizes:
            raise PoliaError("missing field 'image'")
        encoder.check_length(row, sizes, config.max_prompt_length)

    rows, skipped = screen(load_rows(data).without("answer"), check, skip_bad=config.skip_bad_rows, progress=True)
    job = {"model": _identity(model), "rows": _fingerprint(rows), "max_completion_length": config.max_completion_length}
    with sole_writer(folder):
        proposals = _resume(folder, {"format": PROGRESS_FORMAT} | job | asdict(encoder.settings))
        if len(proposals) < len(rows):
            with (folder / "progress.jsonl").open("a", encoding="utf-8") as log:
                for batch in _propose(model, encoder, rows, len(proposals), config, uses_vllm):
                    proposals += batch
                    log.write("".join(json.dumps(proposal) + "\n" for proposal in batch))
                    log.flush()
        write_results(folder, rows, proposals, skipped)


def _identity(model: str | Path) -> str:
    """A hub id, or for a folder a digest of its config and of the end of each weight file."""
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
    for row in rows:
        images = [image.resolve() if isinstance(image, Path) else image_digest(image) for image in row.images]
        digest.update(repr((row.question, images, row.boxes, _has_evidence(row))).encode())
    return digest.hexdigest()


def _resume(folder: Path, job: dict[str, Any]) -> list[dict[str, Any]]:
    """The proposals of an earlier run of the same job. `progress.jsonl` holds the job, then a line per row."""
    path = folder / "progress.jsonl"
    # A stop may have cut the last line short.
    lines = read_text(path).split("\n")[:-1] if path.is_file() else []
    if not lines:
        if any((folder / name).exists() for name in ("train.jsonl", "ungrounded.jsonl")):
            raise PoliaError(f"{folder} already holds other files; choose another output_dir")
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
    name: str | Path, encoder: PromptEncoder, rows: Rows, first: int, config: PrepareConfig, uses_vllm: bool
) -> Iterator[list[dict[str, Any]]]:
    device = _device()
    half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    model, processor = loading.load_model(name, torch.bfloat16 if half else torch.float32), encoder.processor
    length = config.max_prompt_length + config.max_completion_length
    settings = EngineSettings(device, model.dtype, length, config.vllm_memory or _VLLM_MEMORY)
    sampler: Sampler = VllmRollout(model, encoder, settings) if uses_vllm else TransformersSampler(model.to(device))
    ids = vocabulary.stop_ids(model, processor.tokenizer), vocabulary.excluded_ids(model, processor)
    sampling, size = Sampling(1, config.max_completion_length, 0.0, *ids), config.batch_size or sampler.batch_size
    with sampler.awake() as backend, tqdm(desc="Proposing boxes", total=len(rows), initial=first, delay=1) as bar:
        for start in range(first, len(rows), size):
            batch = [rows[index] for index in range(start, min(start + size, len(rows)))]
            prompts = encoder.encode_all([row for row in batch if not _has_evidence(row)])
            with out_of_memory_advice(lambda: "lower batch_size or max_pixels"):
                groups = backend.generate(prompts, sampling) if prompts else []
            read = (
                read_rollout(prompt, one, encoder.vocabulary) for prompt, (one,) in zip(prompts, groups, strict=True)
            )
            yield [{"boxes": row.boxes} if _has_evidence(row) else _proposal(next(read)) for row in batch]
            bar.update(len(batch))


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
