"""Answers rows greedily and scores the answers. Training, `polia eval` and `vzero prepare` all go through here."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..memory import out_of_memory_advice
from ..models import loading
from ..models.prompts import VZERO_PROMPT, Prompt, PromptEncoder, PromptSettings
from ..replay.vision_cache import attach_vision_cache
from ..rollout.reading import Rollout
from ..rollout.sampler import Sampler, default_batch_size
from .config import AnswerConfig
from .predictions import describe_output, describe_truth, score
from .results import BOX_METRICS, box_outcomes

# An image token takes about 24 kB of fp32 pixels, so this is about 3 GB.
_MAX_BATCH_TOKENS = 131_072
_THREADS = 8


class Evaluator:
    def __init__(self, sampler: Sampler, batch_size: int | None) -> None:
        self.sampler, self.batch_size = sampler, batch_size or default_batch_size(vllm=sampler.uses_vllm)

    def answer(self, rows: Sequence[Any], encode: Callable[[Any], Prompt | None] | None = None) -> Iterator[Rollout]:
        """In order, less the rows for which `encode` gives None. Each rollout holds its pixels, so keep none."""
        for start in range(0, len(rows), self.batch_size):
            for prompts in _encoded(rows[start : start + self.batch_size], encode or self.sampler.encoder.encode):
                yield from (rollout for (rollout,) in self.sampler.sample(prompts))

    def metrics(self, rollouts: Sequence[Rollout]) -> dict[str, list[float]]:
        """Per rollout, or per box. Accuracy counts rows that have an answer, and IoU rows that have boxes."""
        thinking = bool(self.sampler.encoder.opening)
        scored = [score(describe_truth(x.prompt.row), describe_output(x), thinking=thinking) for x in rollouts]
        names = {"accuracy": "accuracy", "iou": "iou", "completion_length": "tokens", "truncated_share": "truncated"}
        metrics = {name: [record[key] for record in scored if key in record] for name, key in names.items()}
        outcomes = list(map(box_outcomes, scored))
        return metrics | {name: [x for own in outcomes for x in own[name]] for name in BOX_METRICS}


def _encoded(rows: Sequence[Any], encode: Callable[[Any], Prompt | None]) -> Iterator[list[Prompt]]:
    """As one batch, unless their pixels would take too much memory."""
    batch: list[Prompt] = []
    tokens = 0
    # Large images are slow to decode and scale, and neither holds the GIL.
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(rows), _THREADS):
            for prompt in filter(None, list(pool.map(encode, rows[start : start + _THREADS]))):
                if batch and tokens + len(prompt.segment.token_ids) > _MAX_BATCH_TOKENS:
                    yield batch
                    batch, tokens = [], 0
                batch.append(prompt)
                tokens += len(prompt.segment.token_ids)
    if batch:
        yield batch


class SavedModelEvaluator(Evaluator):
    """The weights load when the first row is asked, so a finished job is quick. `close` frees the engine's memory."""

    def __init__(self, name: str | Path, config: PreTrainedConfig, encoder: PromptEncoder, job: AnswerConfig) -> None:
        self._name, self._job, self._loaded = name, job, False
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._bits = loading.planned_bits(name, config, job.bits)
        super().__init__(Sampler(encoder, config, job, self._device, quantized=bool(self._bits)), job.batch_size)
        if self.sampler.uses_vllm:
            job.refuse_changed("with vLLM, which runs the vision tower itself", "vision_cache_gb")

    def answer(self, rows: Sequence[Any], encode: Callable[[Any], Prompt | None] | None = None) -> Iterator[Rollout]:
        if rows and not self._loaded:
            half = self._device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            dtype = torch.bfloat16 if half else torch.float32
            model = loading.load_model(self._name, dtype, self._job.bits, self._device).requires_grad_(False)
            attach_vision_cache(model, self._job.vision_cache_gb)
            self.sampler.attach(model if self.sampler.uses_vllm or self._bits else model.to(self._device), model.dtype)
            self.sampler.sync_weights()
            self._loaded = True
        with out_of_memory_advice(lambda: "lower batch_size or max_pixels"):
            yield from super().answer(rows, encode)

    def close(self) -> None:
        if self._loaded:
            self.sampler.sleep()


def encoder_as_trained(
    model: str | Path, model_config: Any, processor: Any, config: AnswerConfig, prompt: str | None = None
) -> PromptEncoder:
    method = prompt or ("vzero" if loading.trained_with_vzero(model, model_config) else "polia")
    if prompt:  # it outranks what the model has saved, so that two models can be asked alike
        model_config.polia = {"box_frame": getattr(model_config, "polia", {}).get("box_frame")}
    # With no true boxes to compare with, any frame will do.
    defaults = replace(VZERO_PROMPT if method == "vzero" else PromptSettings(), box_frame="pixels")
    return PromptEncoder(processor, model_config, config.prompt_settings, defaults)
