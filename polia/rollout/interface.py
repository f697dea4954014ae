"""What a trainer asks of a rollout back end. Tokens go in and out as ids; text is never encoded again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..models.prompts import Prompt


@dataclass(frozen=True)
class Sampling:
    """The whole distribution: a model's own top-k, top-p and penalties do not apply."""

    group_size: int
    max_tokens: int
    temperature: float  # 0 takes the most likely token
    stop_ids: frozenset[int]
    excluded_ids: tuple[int, ...]
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with the end token, if one was sampled
    logprobs: list[float]  # of each token, under the distribution that was sampled
    truncated: bool


class RolloutBackend(Protocol):
    def sync_weights(self) -> None:
        """Takes the policy's weights as they are now. Every rank must call this, even with no prompts."""

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        """One group of completions for each prompt, from the weights of the last sync."""

    def sleep(self) -> None:
        """Frees its memory until the next sync."""
