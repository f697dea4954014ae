"""What a trainer asks of a rollout back end. Tokens go in and out as ids; text is never encoded again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import DivergedError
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
    top_p: float = 1.0


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]  # with the end token, if one was sampled
    logprobs: list[float]  # of each token, under the distribution that was sampled
    truncated: bool
    carried: int = 0  # its first tokens that earlier weights sampled


@dataclass
class Partial:
    """A completion while it is sampled."""

    key: int  # with a token's position, decides that token's random draw
    limit: int
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    carried: int = 0
    has_stopped: bool = False

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.token_ids) >= self.limit

    def append(self, token_id: int, logprob: float, stop_ids: frozenset[int]) -> None:
        if not math.isfinite(logprob):
            raise DivergedError("the model's logits are not finite; if training diverged, lower learning_rate")
        self.token_ids.append(token_id)
        self.logprobs.append(logprob)
        self.has_stopped = token_id in stop_ids


@dataclass(eq=False)
class PartialGroup:
    prompt: Prompt
    members: list[Partial]
    first_step: int = 0  # the optimiser step in which its sampling began

    @property
    def is_done(self) -> bool:
        return all(member.is_done for member in self.members)

    @property
    def completions(self) -> list[Completion]:
        return [Completion(x.token_ids, x.logprobs, not x.has_stopped, x.carried) for x in self.members]


def begin_groups(prompts: Sequence[Prompt], sampling: Sampling, step: int = 0) -> list[PartialGroup]:
    keys = np.random.default_rng(sampling.seed).integers(2**62, size=(len(prompts), sampling.group_size)).tolist()
    members = ([Partial(key, sampling.max_tokens) for key in own] for own in keys)
    return [PartialGroup(prompt, own, step) for prompt, own in zip(prompts, members, strict=True)]


# Hears of each group as it finishes. A true result ends the sampling, and leaves the others partial.
OnFinished = Callable[[PartialGroup], bool | None]


class RolloutBackend:
    decode_steps = 0  # sequential forwards so far, prefills included
    # Earlier completions, from which drafts are guessed. They decide a forward's shape, and so its rounding.
    history: tuple[list[int], ...] = ()

    def sync_weights(self) -> None:
        """Takes the policy's weights as they are now. Every rank must call this, even with no prompts."""

    def extend(self, groups: Sequence[PartialGroup], sampling: Sampling, on_finished: OnFinished) -> None:
        """Samples on from where the groups are, with the weights of the last sync. None of them is done yet."""
        raise NotImplementedError

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, on_finished: OnFinished = lambda _: None
    ) -> list[list[Completion]]:
        groups = begin_groups(prompts, sampling)
        self.extend(groups, sampling, on_finished)
        return [group.completions for group in groups]

    def sleep(self) -> None:
        """Frees its memory until the next sync."""
