"""Where segments lie in a packed sequence, and how they are batched."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import embedding


def gather_rows(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`. An embedding's backward sums repeated rows in fp32, which plain indexing may not."""
    return embedding(index, rows.flatten(1)).unflatten(-1, rows.shape[1:])


class Placement(NamedTuple):
    """Where a segment lies in the packed sequence."""

    own: range
    ancestors: tuple[range, ...]

    @property
    def context(self) -> int:
        return sum(map(len, self.ancestors))


def by_size(placements: Sequence[Placement]) -> list[list[Placement]]:
    """Longest first, in buckets where padding at most doubles the work. Roots get buckets of their own."""
    buckets: list[list[Placement]] = []
    work = keys = 0
    for segment in sorted(placements, key=lambda segment: (bool(segment.ancestors), -len(segment.own))):
        own_keys = segment.context + len(segment.own)
        work, keys = work + len(segment.own) * own_keys, max(keys, own_keys)
        last = buckets[-1] if buckets and bool(buckets[-1][0].ancestors) == bool(segment.ancestors) else None
        if last and (len(last) + 1) * len(last[0].own) * keys <= 2 * work:
            last.append(segment)
        else:
            buckets.append([segment])
            work, keys = len(segment.own) * own_keys, own_keys
    return buckets
