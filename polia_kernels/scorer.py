"""From hidden states to log-probs, entropies and `one_hot - softmax`, by the fastest route that applies."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from .capability import fuses_softmax
from .head import Chunk, Head, row_step
from .tokens import Targets


class Scorer:
    """Fills in the log-prob and entropy of `scores` [B, T, 6]."""

    def __init__(self, head: Head, hidden: Tensor, targets: Targets, scores: Tensor) -> None:
        self.head, self.hidden, self.targets, self.scores = head, hidden, targets, scores
        weight = head.weight
        aligned = weight.is_contiguous() and weight.data_ptr() % 16 == 0 and weight.shape[1] % 8 == 0
        self.is_fused = aligned and targets.softcap is None and fuses_softmax(weight.device, head.dtype)

    def row_bytes(self, *, with_gradient: bool) -> int:
        if not self.is_fused:
            return self.head.row_bytes(with_gradient=with_gradient)
        from . import projection

        return projection.row_bytes(self.head, with_gradient=with_gradient)

    def score_chunks(self, chunks: Sequence[Tensor], *, with_gradient: bool) -> Iterator[Chunk]:
        if chunks and self.is_fused:
            from . import projection

            arguments = self.head, self.hidden, chunks, self.targets, self.scores
            yield from projection.score_chunks(*arguments, with_gradient=with_gradient)
            return
        for chunk, logits in self.head.project(self.hidden, chunks, with_gradient=with_gradient):
            row_step(logits).score_rows(logits, chunk.positions, self.targets, self.scores, chunk.gradient)
            yield chunk

    def score(self, positions: Tensor, workspace_bytes: int | None) -> None:
        """One pass, with no gradient."""
        chunks = self.head.split(positions, self.row_bytes(with_gradient=False), workspace_bytes)
        for _ in self.score_chunks(chunks, with_gradient=False):
            pass
