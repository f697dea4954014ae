"""Has a saved model answer rows greedily, outside a trainer."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..data.rows import Row
from ..errors import PoliaError
from ..models import loading, vocabulary
from ..models.families import BoxFrame
from ..models.prompts import PromptEncoder
from ..rollout.choice import BackendName, TransformersSampler, choose_backend
from ..rollout.interface import RolloutBackend, Sampler, Sampling
from ..rollout.vllm_backend import EngineSettings, VllmRollout
from ..scoring.reading import Rollout, read_rollout
from ..training.config import CheckedSettings, option
from ..training.memory import out_of_memory_advice

_VLLM_MEMORY = 0.8

Answering = Callable[[list[Row]], Iterator[Rollout]]  # each rollout holds its pixels, so none is kept


@dataclass
class DecodingConfig(CheckedSettings):
    output_dir: str
    instruction: str | None = option(None, "Follows each question. By default the model's saved one, or ours.")
    box_frame: str | None = option(None, "What the model's coordinates count. Known families need none.", BoxFrame)
    max_pixels: int | None = option(None, "Larger images are scaled down to this area.")
    max_prompt_length: int = option(4096, "A row with a longer prompt, image tokens included, is a bad row.")
    max_completion_length: int = option(256, "Decoding stops after this many tokens.")
    batch_size: int | None = option(None, "Rows that are decoded at once: 16, or 256 with vLLM.")
    skip_bad_rows: bool = option(False, "Skip and count bad rows instead of stopping at the first.")
    rollout: str = option("auto", "What decodes: by default vLLM, where it and a GPU are present.", BackendName)
    vllm_memory: float | None = option(
        None, f"The share of the GPU's memory that vLLM takes; by default {_VLLM_MEMORY}."
    )

    def __post_init__(self) -> None:
        self.require_above(0, "max_pixels", "max_prompt_length", "max_completion_length", "batch_size")
        if self.vllm_memory is not None and not 0 < self.vllm_memory < 1:
            raise PoliaError(f"vllm_memory must be above 0 and below 1, not {self.vllm_memory}")
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise PoliaError("this command runs as one process; start it without torchrun")
        if Path(self.output_dir).is_file():
            raise PoliaError(f"output_dir {self.output_dir} is a file")


class GreedyDecoder:
    def __init__(self, name: str | Path, model_config: Any, encoder: PromptEncoder, config: DecodingConfig) -> None:
        self._name, self._encoder, self._config = name, encoder, config
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._uses_vllm = choose_backend(config.rollout, model_config, self._device) == "vllm"
        if config.vllm_memory is not None and not self._uses_vllm:
            raise PoliaError("vllm_memory has no effect without vLLM")
        self.batch_size = config.batch_size or (VllmRollout if self._uses_vllm else TransformersSampler).batch_size

    @contextmanager
    def running(self) -> Iterator[Answering]:
        """Yields a function that answers one batch. The weights load at its first call, so a finished job is quick."""
        with ExitStack() as stack:
            started = cache(lambda: self._start(stack))

            def answer(rows: list[Row]) -> Iterator[Rollout]:
                for prompts in self._encoder.encode_in_batches(rows):
                    backend, sampling = started()
                    with out_of_memory_advice(lambda: "lower batch_size or max_pixels"):
                        pairs = zip(prompts, backend.generate(prompts, sampling), strict=True)
                    yield from (
                        read_rollout(prompt, completion, self._encoder.vocabulary) for prompt, (completion,) in pairs
                    )

            yield answer

    def _start(self, stack: ExitStack) -> tuple[RolloutBackend, Sampling]:
        config, device, processor = self._config, self._device, self._encoder.processor
        half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        model = loading.load_model(self._name, torch.bfloat16 if half else torch.float32)
        length = config.max_prompt_length + config.max_completion_length
        settings = EngineSettings(device, model.dtype, length, config.vllm_memory or _VLLM_MEMORY)
        sampler: Sampler = (
            VllmRollout(model, self._encoder, settings) if self._uses_vllm else TransformersSampler(model.to(device))
        )
        ids = vocabulary.stop_ids(model, processor.tokenizer), vocabulary.excluded_ids(model, processor)
        return stack.enter_context(sampler.awake()), Sampling(1, config.max_completion_length, 0.0, *ids)
