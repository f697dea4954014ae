"""Prompts in, groups of rollouts out, on the back end that the settings choose."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import PoliaError
from ..models import vocabulary
from ..models.families import family_of
from ..models.prompts import Prompt, PromptEncoder, PromptSettings
from ..settings import option
from .interface import RolloutBackend, Sampling
from .reading import Rollout, read_rollout
from .transformers_backend import TransformersRollout
from .vllm_backend import EngineSettings, VllmRollout

logger = logging.getLogger(__name__)

Share = Annotated[float, Field(gt=0, lt=1)]


@dataclass(kw_only=True)
class SamplerSettings(PromptSettings):
    """What every command that runs a model on rows shares."""

    max_prompt_length: PositiveInt = option(4096, "A row with a longer prompt, image tokens included, is a bad row.")
    max_completion_length: PositiveInt = option(512, "Sampling stops after this many tokens.")
    skip_bad_rows: bool = option(False, "Skip and count bad rows instead of stopping at the first.")
    rollout: Literal["auto", "vllm", "transformers"] = option("auto", "By default vLLM, if it and a GPU are present.")
    vllm_memory: Share = option(0.3, "The share of the GPU's memory that vLLM takes while it samples.")
    vision_cache_gb: Annotated[float, Field(ge=0)] = option(4.0, "Host memory for a frozen vision tower's outputs.")

    @property
    def distributed(self) -> bool:
        return False


class Sampler:
    """It is made before the weights are loaded, so that bad settings are refused at once, and then `attach`ed."""

    backend: RolloutBackend

    def __init__(
        self, encoder: PromptEncoder, config: PreTrainedConfig, settings: SamplerSettings, device: torch.device
    ) -> None:
        self.encoder, self._settings, self._device = encoder, settings, device
        installed = find_spec("vllm") is not None
        if settings.rollout == "vllm" and not installed:
            raise PoliaError('rollout is vllm, which is not installed: pip install -e ".[vllm]"')
        fits = installed and device.type == "cuda" and family_of(config).in_vllm
        self.uses_vllm = settings.rollout == "vllm" or (settings.rollout == "auto" and fits)
        logger.info("Rollout back end: %s.", "vllm" if self.uses_vllm else "transformers")
        if not self.uses_vllm:
            settings.refuse_changed("without vLLM", "vllm_memory")

    def attach(self, model: PreTrainedModel, dtype: torch.dtype, seed: int = 0, *, shard: bool = False) -> None:
        """`dtype` is the compute type. With `shard`, the model is about to be sharded."""
        settings, processor = self._settings, self.encoder.processor
        self.stop_ids = vocabulary.stop_ids(model, processor.tokenizer)
        self.excluded_ids = vocabulary.excluded_ids(model, processor)
        self._dtype, self._casts = dtype, model.get_input_embeddings().weight.dtype != dtype
        if self.uses_vllm:
            length = settings.max_prompt_length + settings.max_completion_length
            engine = EngineSettings(self._device, dtype, length, settings.vllm_memory, seed, settings.distributed)
            self.backend = VllmRollout(model, self.encoder, engine)
        else:
            self.backend = TransformersRollout(model, (self._device, dtype) if shard else None)

    def sync_weights(self) -> None:
        self.backend.sync_weights()

    def sleep(self) -> None:
        self.backend.sleep()

    def sample(
        self, prompts: Sequence[Prompt], group_size: int = 1, temperature: float = 0, seed: int = 0
    ) -> list[list[Rollout]]:
        limit = self._settings.max_completion_length
        sampling = Sampling(group_size, limit, temperature, self.stop_ids, self.excluded_ids, seed)
        with torch.autocast(self._device.type, self._dtype, enabled=self._casts):
            groups = self.backend.generate(prompts, sampling) if prompts else []
        return [
            [read_rollout(prompt, completion, self.encoder.vocabulary) for completion in group]
            for prompt, group in zip(prompts, groups, strict=True)
        ]
