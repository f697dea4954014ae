"""What each kind of loss does to a chunk. Both kinds fill in every field of the scorer's `scores`.

`score` takes tokens that need no gradient. `differentiate` yields the others' chunks with their logit gradient,
and `bytes_per_token` is the memory that it needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from .head import Chunk, Head, kernel_backend, states_at
from .scorer import Scorer
from .surrogate import apply_surrogate
from .tokens import Scores, Surrogate, factor_out_scale


@dataclass
class SampledSteps:
    """Losses of the sampled token's log-prob, and of the entropy."""

    scorer: Scorer
    surrogate: Surrogate
    workspace_bytes: int | None

    def bytes_per_token(self) -> int:
        return (self.scorer.lm_head if self.surrogate.entropy_coef else self.scorer).bytes_per_token(with_gradient=True)

    def score(self, positions: Tensor) -> None:
        if len(positions) > 0:
            self.scorer.score(positions, self.workspace_bytes)
            self._apply(positions)

    def differentiate(self, chunks: Sequence[Tensor]) -> Iterator[Chunk]:
        if self.surrogate.sequence_ratio and len(chunks) > 1:
            # A grad_logprob needs its whole rollout's log-probs, so tokens past a chunk's end are scored first.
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
        """`grad_logprob` sets the mix of the log-prob's and the entropy's gradient, so the logits are kept for it."""
        scorer, scores = self.scorer, Scores.of(self.scorer.scores)
        grad_entropies = torch.full_like(scores.grad_logprob, -self.surrogate.entropy_coef)
        for chunk, logits in scorer.lm_head.project(scorer.hidden, chunks, with_gradient=True):
            backend = kernel_backend(logits)
            backend.score_tokens(logits, chunk.positions, scorer.targets, scorer.scores, None)
            self._apply(chunk.positions)
            scales, factors = factor_out_scale(scores.logprob, scores.grad_logprob, scores.entropy, grad_entropies)
            backend.write_logit_gradient(logits, chunk.positions, scorer.targets, factors, chunk.gradient)
            scores.grad_logprob.view(-1)[chunk.positions] = scales.take(chunk.positions)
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

    def bytes_per_token(self, *, with_gradient: bool = True) -> int:
        teacher_bytes = self.teacher.bytes_per_token(with_gradient=False) + 8 * self.teacher_hidden.shape[2]
        return self.scorer.lm_head.bytes_per_token(with_gradient=with_gradient) + teacher_bytes

    def score(self, positions: Tensor) -> None:
        chunks = self.scorer.lm_head.split(positions, self.bytes_per_token(with_gradient=False), self.workspace_bytes)
        for _ in self.differentiate(chunks, with_gradient=False):
            pass

    def differentiate(self, chunks: Sequence[Tensor], *, with_gradient: bool = True) -> Iterator[Chunk]:
        scorer, buffer = self.scorer, None
        for chunk, logits in scorer.lm_head.project(scorer.hidden, chunks, with_gradient=with_gradient):
            # The first chunk is the largest, so its memory serves the others.
            states = states_at(self.teacher_hidden, chunk.positions)
            buffer = self.teacher.logits(states, None if buffer is None else buffer[: len(logits)])
            kernel_backend(logits).score_divergence(
                logits, buffer, chunk.positions, scorer.targets, self.gates, scorer.scores, chunk.gradient
            )
            yield chunk
