"""Stops a run whose sampler is not the policy."""

from typing import Any

from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback

from ..errors import PoliaError


class SyncGuard(TrainerCallback):
    """Checks each rank's engine before the optimiser steps, so that no such batch reaches the weights."""

    def __init__(self, limit: float) -> None:
        self._limit = limit
        self._entries: list[tuple[Tensor, Tensor]] = []

    def add(self, gap: Tensor, tokens: Tensor) -> None:
        """`gap` is summed over the tokens."""
        self._entries.append((gap, tokens))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        entries, self._entries = self._entries, []
        own = float(sum(gap for gap, _ in entries) / max(sum(tokens for _, tokens in entries), 1))
        if (worst := max(gather_object([own]))) > self._limit:
            raise PoliaError(
                f"the weight sync to vLLM has failed: at step {state.global_step + 1} its log-probs differ from the "
                f"trainer's by {worst:.3g} a token, more than max_sampler_gap ({self._limit}). That step was not "
                "applied. Set rollout to transformers to go on"
            )
