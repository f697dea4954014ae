"""Prompts in, groups of rollouts out, on the back end that the settings choose."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import PoliaError
from ..models import vocabulary
from ..models.families import family_of
from ..models.prompts import Prompt, PromptEncoder, PromptSettings
from ..models.quantization import bits_of
from ..planning.peaks import PREFILL_TOKENS, Engine
from ..settings.options import SamplerOptions
from .interface import Completion, OnFinished, RolloutBackend, Sampling
from .reading import Rollout, read_rollout
from .transformers_backend import TransformersRollout, takes_drafts
from .vllm_backend import EngineMemory, EngineSettings, VllmRollout, vllm_takes_drafts

logger = logging.getLogger(__name__)

_UNPLANNED_SHARE = 0.3


@dataclass(kw_only=True)
class SamplerSettings(SamplerOptions, PromptSettings):
    """What every command that runs a model on rows shares."""

    @property
    def bits(self) -> int | None:
        return 4 if self.load_in_4bit else None

    @property
    def token_budget(self) -> int:
        """Of one forward."""
        return PREFILL_TOKENS

    @property
    def vllm_options(self) -> tuple[str, ...]:
        """Others that have no effect on the transformers back end."""
        return ()

    @property
    def nucleus(self) -> float:
        """Top-p."""
        return 1.0

    @property
    def leaves_partial(self) -> bool:
        return False

    @property
    def distributed(self) -> bool:
        return False


def wants_vllm(settings: SamplerSettings, config: PreTrainedConfig, *, on_gpu: bool, quantized: bool = False) -> bool:
    """Refuses settings that the chosen back end would not follow."""
    is_quantized = quantized or settings.bits or bits_of(config)
    if is_quantized and settings.rollout == "vllm":
        raise PoliaError("vLLM cannot take quantised weights from polia; leave rollout unset")
    if settings.draft_tokens and not takes_drafts(config):
        raise PoliaError(f"draft_tokens: {config.model_type} cannot take back a rejected token")
    suits = on_gpu and not (is_quantized or settings.draft_tokens) and family_of(config).in_vllm
    if settings.rollout == "vllm" or (settings.rollout == "auto" and suits and find_spec("vllm") is not None):
        return True
    settings.refuse_changed("without vLLM", "vllm_memory", *settings.vllm_options)
    return False


def default_batch_size(*, vllm: bool) -> int:
    """Of prompts that are answered once each."""
    return 256 if vllm else 16


class Sampler:
    """It is made before the weights are loaded, so that bad settings are refused at once, and then `attach`ed."""

    backend: RolloutBackend

    def __init__(
        self,
        encoder: PromptEncoder,
        config: PreTrainedConfig,
        settings: SamplerSettings,
        device: torch.device,
        *,
        quantized: bool = False,
    ) -> None:
        self.encoder, self._settings, self._device = encoder, settings, device
        self.uses_vllm = wants_vllm(settings, config, on_gpu=device.type == "cuda", quantized=quantized)
        if self.uses_vllm and find_spec("vllm") is None:
            raise PoliaError('rollout is vllm, which is not installed: pip install -e ".[vllm]"')
        if settings.draft_tokens and self.uses_vllm and not vllm_takes_drafts():
            raise PoliaError("draft_tokens needs vLLM 0.36 or later; or set rollout to transformers")
        self._memory = EngineMemory(
            settings.vllm_memory or _UNPLANNED_SHARE, max_num_seqs=default_batch_size(vllm=True)
        )

    def follow(self, engine: Engine | None, *, sleeps: bool) -> None:
        """Takes up a memory plan, in which there may be no room for an engine."""
        self.uses_vllm = engine is not None
        if engine:
            share, total = self._settings.vllm_memory, torch.cuda.get_device_properties(self._device).total_memory
            kv_cache_bytes = None if share else engine.kv_cache_bytes
            self._memory = EngineMemory(
                share or engine.total_bytes / total, engine.max_num_seqs, kv_cache_bytes, sleeps
            )

    def attach(self, model: PreTrainedModel, dtype: torch.dtype, seed: int = 0, *, shard: bool = False) -> None:
        """`dtype` is the compute type. With `shard`, the model is about to be sharded."""
        settings, processor = self._settings, self.encoder.processor
        logger.info("Rollout back end: %s.", "vllm" if self.uses_vllm else "transformers")
        self.stop_ids = vocabulary.stop_ids(model, processor.tokenizer)
        self.excluded_ids = vocabulary.excluded_ids(model, processor)
        self._dtype = dtype
        if self.uses_vllm:
            length = settings.max_prompt_length + settings.max_completion_length
            modes = settings.distributed, settings.leaves_partial, settings.draft_tokens
            engine = EngineSettings(self._device, dtype, length, self._memory, seed, *modes)
            self.backend = VllmRollout(model, self.encoder, engine)
        else:
            copy_to, budget = (self._device, dtype) if shard else None, min(PREFILL_TOKENS, settings.token_budget)
            self.backend = TransformersRollout(model, copy_to, settings.draft_tokens, budget)

    def sync_weights(self) -> None:
        self.backend.sync_weights()

    def sleep(self) -> None:
        self.backend.sleep()

    def sampling(self, group_size: int, temperature: float, seed: int) -> Sampling:
        limit = self._settings.max_completion_length
        return Sampling(group_size, limit, temperature, self.stop_ids, self.excluded_ids, seed, self._settings.nucleus)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, self._dtype, self._dtype != torch.float32, cache_enabled=False)

    def read(self, prompt: Prompt, completions: Sequence[Completion]) -> list[Rollout]:
        return [read_rollout(prompt, completion, self.encoder.vocabulary) for completion in completions]

    def sample(
        self,
        prompts: Sequence[Prompt],
        group_size: int = 1,
        temperature: float = 0,
        seed: int = 0,
        on_finished: OnFinished = lambda _: None,
    ) -> list[list[Rollout]]:
        sampling = self.sampling(group_size, temperature, seed)
        with self.autocast():
            groups = self.backend.generate(prompts, sampling, on_finished) if prompts else []
        return [self.read(prompt, group) for prompt, group in zip(prompts, groups, strict=True)]
