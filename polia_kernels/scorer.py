"""From hidden states to log-probs, entropies and `one_hot - softmax`, by the fastest route that applies."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from .capability import fuses_softmax
from .head import Chunk, Head, kernel_backend
from .tokens import Targets


class Scorer:
    """Fills in the log-prob and entropy of `scores` [B, T, 6]."""

    def __init__(self, lm_head: Head, hidden: Tensor, targets: Targets, scores: Tensor) -> None:
        self.lm_head, self.hidden, self.targets, self.scores = lm_head, hidden, targets, scores
        weight = lm_head.weight
        aligned = weight.is_contiguous() and weight.data_ptr() % 16 == 0 and weight.shape[1] % 8 == 0
        self.is_fused = aligned and targets.softcap is None and fuses_softmax(weight.device, lm_head.dtype)

    def bytes_per_token(self, *, with_gradient: bool) -> int:
        if not self.is_fused:
            return self.lm_head.bytes_per_token(with_gradient=with_gradient)
        from . import projection

        return projection.bytes_per_token(self.lm_head, with_gradient=with_gradient)

    def score_chunks(self, chunks: Sequence[Tensor], *, with_gradient: bool) -> Iterator[Chunk]:
        if chunks and self.is_fused:
            from . import projection

            arguments = self.lm_head, self.hidden, chunks, self.targets, self.scores
            yield from projection.score_chunks(*arguments, with_gradient=with_gradient)
            return
        for chunk, logits in self.lm_head.project(self.hidden, chunks, with_gradient=with_gradient):
            kernel_backend(logits).score_tokens(logits, chunk.positions, self.targets, self.scores, chunk.gradient)
            yield chunk

    def score(self, positions: Tensor, workspace_bytes: int | None) -> None:
        """One GEMM, with no gradient."""
        chunks = self.lm_head.split(positions, self.bytes_per_token(with_gradient=False), workspace_bytes)
        for _ in self.score_chunks(chunks, with_gradient=False):
            pass
