"""Guesses each rollout's next tokens by suffix match, and decides how many guesses a step should verify."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch

from polia_kernels._native import DraftIndex

from .interface import Partial, PartialGroup

HISTORY_TOKENS = 16_384
_START = -1  # goes before each completion, so that beginnings match beginnings
_CHOICES = (1, 3, 7)  # few, since a GPU compiles a kernel for each
_LEAST_GAIN = 1.1
_HIT_WINDOW = 512  # tokens
# The rule is applied again after this many tokens, and when half the rollouts have finished.
_RULE_TOKENS = 64


def step_cost(device: torch.device, tokens: int, *, drafts: bool) -> float:
    """Of one forward, as a multiple of reading the weights once."""
    on_gpu, work = device.type == "cuda", tokens * (1.2 if drafts else 1)  # the host has more to do for each
    # With drafts, a GPU waits for the host after every step.
    return 1 + work / 400 + 0.15 * drafts if on_gpu else 1 + work / 10


def newest(history: Sequence[list[int]], groups: Sequence[PartialGroup]) -> tuple[list[int], ...]:
    """The history, with these groups' finished completions."""
    completions = [*history, *(x.token_ids for group in groups if group.is_done for x in group.members)]
    kept = sum(total <= HISTORY_TOKENS for total in accumulate(map(len, reversed(completions))))
    return tuple(completions[len(completions) - kept :])


class Drafter:
    """With `count` None it drafts as many tokens as pay, by the device, the batch and its recent hits."""

    def __init__(
        self,
        groups: Sequence[PartialGroup],
        history: Sequence[list[int]],
        excluded_ids: Sequence[int],
        count: int | None,
        device: torch.device,
    ) -> None:
        self._groups, self._history, self._excluded, self._device = groups, history, set(excluded_ids), device
        self._is_fixed, self._count = count is not None, count or 0
        self._learned: dict[int, int] = {}  # by rollout, how many of its tokens
        self._hits = self._tries = 0.0
        self._decided_at = 0, 0  # the rollouts then running, and the first one's length

    @cached_property
    def _index(self) -> DraftIndex:
        index = DraftIndex()
        for token_ids in self._history:
            self._score(index.learn([_START, *token_ids], 1), len(token_ids))
        for group in self._groups:
            index.learn([x for x in group.prompt.segment.token_ids.tolist() if x not in self._excluded], 1)
        return index

    def _score(self, hits: int, tries: int) -> None:
        kept = (1 - 1 / _HIT_WINDOW) ** tries
        self._hits, self._tries = self._hits * kept + hits, self._tries * kept + tries

    def _catch_up(self) -> None:
        index = self._index
        for rollout in (member for group in self._groups for member in group.members):
            if new := len(rollout.token_ids) - (learned := self._learned.get(id(rollout), 0)):
                tokens = _suffix(rollout, new + index.longest_suffix)
                self._score(index.learn(tokens, len(tokens) - new), new)
                self._learned[id(rollout)] = learned + new

    def _best(self, rollouts: int, hit_rate: float) -> int:
        def speed(count: int) -> float:
            tokens = sum(hit_rate**accepted for accepted in range(count + 1))
            return tokens / step_cost(self._device, rollouts * (count + 1), drafts=count > 0)

        best = max(_CHOICES, key=speed)
        return best if speed(best) > _LEAST_GAIN * speed(0) else 0

    def _decide(self, running: Sequence[Partial]) -> None:
        rollouts, length = len(running), len(running[0].token_ids)
        if self._decided_at[0] >= rollouts > self._decided_at[0] / 2 and length < self._decided_at[1] + _RULE_TOKENS:
            return
        self._decided_at, self._count = (rollouts, length), self._best(rollouts, 1.0)
        if self._count:  # otherwise the index is not worth building
            self._catch_up()
            self._count = self._best(rollouts, self._hits / (self._tries + 8))

    def guess(self, running: Sequence[Partial]) -> list[list[int]] | None:
        if not self._is_fixed:
            self._decide(running)
        if not self._count:
            return None
        self._catch_up()
        return [self._index.guess(_suffix(rollout, self._index.longest_suffix), self._count) for rollout in running]


def _suffix(rollout: Partial, length: int) -> list[int]:
    tokens = rollout.token_ids[-length:]
    return tokens if len(tokens) == length else [_START, *tokens]
