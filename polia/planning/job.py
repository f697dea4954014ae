"""All that a job's memory depends on. A field that is a setting too has that setting's name."""

from dataclasses import dataclass
from typing import NamedTuple

from .shapes import Shape


class AuxJob(NamedTuple):
    """A pass of a reference model or a teacher."""

    shape: Shape | None = None  # None where the policy itself runs, with its adapters off
    is_copy: bool = False  # of the policy, and stored as that is
    bits: int | None = None
    is_ema: bool = False
    views: int = 1
    extra_images: int = 0
    lends_lm_head: bool = False  # to the update

    @property
    def can_wait(self) -> bool:
        """In host memory. An EMA changes at every step, and an 8-bit layer keeps a hold on its weight."""
        return self.shape is not None and not self.is_ema and self.bits != 8


@dataclass(frozen=True)
class Job:
    """For one process."""

    policy: Shape
    aux: AuxJob | None
    device: str
    processes: int
    compute_bytes: int

    # The most that a step can bring.
    prompts: int
    prompts_per_batch: int
    sampled_prompts: int  # at once; 0 for a method that samples nothing
    evaluated_prompts: int  # at once
    group_size: int
    prompt_tokens: int
    completion_tokens: int
    images: int  # of one prompt
    max_pixels: int | None

    # These change the result, so only the user sets them.
    lora_rank: int | None
    freeze_vision: bool
    bf16_weights: bool
    bits: int | None
    optimizer_bytes: float  # of state, for each trained weight

    # These do not.
    micro_batch_tokens: int
    gradient_checkpointing: bool = False
    shard: bool = False
    offload_optimizer: bool = False
    offload_aux_model: bool = False
    vllm: bool = False
    vllm_cache_share: float = 1.0  # of the KV cache with which no request waits
    vllm_bytes: float | None = None  # all that the engine takes, where the user has set that
    vllm_sleeps: bool = True
