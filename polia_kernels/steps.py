"""What each kind of loss does to a chunk. Both kinds fill in every field of the scorer's `scores`.

`score` takes tokens that need no gradient. `differentiate` yields the others' chunks with their logit gradient,
and `row_bytes` is the memory that it needs per token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from .head import Chunk, Head, row_step, states_at
from .scorer import Scorer
from .surrogate import apply_surrogate
from .tokens import Scores, Surrogate, in_common_unit


@dataclass
class SampledSteps:
    """Losses of the sampled token's log-prob, and of the entropy."""

    scorer: Scorer
    surrogate: Surrogate
    workspace_bytes: int | None

    def row_bytes(self) -> int:
        return (self.scorer.head if self.surrogate.entropy_coef else self.scorer).row_bytes(with_gradient=True)

    def score(self, positions: Tensor) -> None:
        if len(positions) > 0:
            self.scorer.score(positions, self.workspace_bytes)
            self._apply(positions)

    def differentiate(self, chunks: Sequence[Tensor]) -> Iterator[Chunk]:
        if self.surrogate.sequence_ratio and len(chunks) > 1:
            # A slope needs its whole rollout's log-probs, so tokens past a chunk's end are scored ahead of it.
            length = self.scorer.hidden.shape[1]
            ahead = [later[later // length == earlier[-1] // length] for earlier, later in pairwise(chunks)]
            self.scorer.score(torch.cat(ahead), self.workspace_bytes)
        if self.surrogate.entropy_coef:
            yield from self._with_entropy(chunks)
            return
        for chunk in self.scorer.score_chunks(chunks, with_gradient=True):
            self._apply(chunk.positions)
            yield chunk

    def _with_entropy(self, chunks: Sequence[Tensor]) -> Iterator[Chunk]:
        """The gradient mixes two shapes in a proportion that the slope sets, so the logits wait for the slope."""
        scorer, scores = self.scorer, Scores.of(self.scorer.scores)
        entropy_slopes = torch.full_like(scores.slope, -self.surrogate.entropy_coef)
        for chunk, logits in scorer.head.project(scorer.hidden, chunks, with_gradient=True):
            rows = row_step(logits)
            rows.score_rows(logits, chunk.positions, scorer.targets, scorer.scores, None)
            self._apply(chunk.positions)
            units, factors = in_common_unit(scores.logprob, scores.slope, scores.entropy, entropy_slopes)
            rows.gradient_rows(logits, chunk.positions, scorer.targets, factors, chunk.gradient)
            scores.slope.view(-1)[chunk.positions] = units.take(chunk.positions)
            yield chunk

    def _apply(self, positions: Tensor) -> None:
        apply_surrogate(self.surrogate, positions, self.scorer.targets.mask, self.scorer.scores)


@dataclass
class DivergenceSteps:
    """The exact reverse KL to a teacher, times `gates` [B, T]."""

    scorer: Scorer
    teacher_hidden: Tensor
    teacher: Head
    gates: Tensor
    workspace_bytes: int | None

    def row_bytes(self, *, with_gradient: bool = True) -> int:
        teacher_bytes = self.teacher.row_bytes(with_gradient=False) + 8 * self.teacher_hidden.shape[2]
        return self.scorer.head.row_bytes(with_gradient=with_gradient) + teacher_bytes

    def score(self, positions: Tensor) -> None:
        chunks = self.scorer.head.split(positions, self.row_bytes(with_gradient=False), self.workspace_bytes)
        for _ in self.differentiate(chunks, with_gradient=False):
            pass

    def differentiate(self, chunks: Sequence[Tensor], *, with_gradient: bool = True) -> Iterator[Chunk]:
        scorer, room = self.scorer, None
        for chunk, logits in scorer.head.project(scorer.hidden, chunks, with_gradient=with_gradient):
            # The first chunk is the largest, so its memory serves the others.
            states = states_at(self.teacher_hidden, chunk.positions)
            room = self.teacher.logits(states, None if room is None else room[: len(logits)])
            row_step(logits).divergence_rows(
                logits, room, chunk.positions, scorer.targets, self.gates, scorer.scores, chunk.gradient
            )
            yield chunk
