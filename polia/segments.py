"""A tree of token segments. A segment reads its ancestors and itself; the leaves are the completions."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


class Images(dict[str, Tensor]):
    """The processor's tensors for a segment's images, on the CPU."""

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for tensor in self.values():
            digest.update(repr(tensor.shape).encode())
            digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.digest()


@dataclass(frozen=True, eq=False)
class Segment:
    token_ids: Tensor  # [L], on the CPU
    images: Images = field(default_factory=Images)
    token_type_ids: Mapping[str, Tensor] = field(default_factory=dict)  # per-token tensors, each [1, L, ...]
    children: tuple["Segment", ...] = ()

    def followed_by(self, completions: Iterable[Sequence[int]]) -> "Segment":
        """This tree of prompts, with the completions below each of its ends."""
        if self.children:
            completions = list(completions)
            return replace(self, children=tuple(child.followed_by(completions) for child in self.children))
        leaves = (Segment(torch.tensor(token_ids, dtype=torch.int64)) for token_ids in completions)
        return replace(self, children=tuple(leaves))

    def with_ending(self, dropped: int, token_ids: Sequence[int]) -> "Segment":
        """With other text in place of its last `dropped` tokens, which are text too."""
        kept = len(self.token_ids) - dropped
        places = torch.tensor([*range(kept), *[-1] * len(token_ids)])
        types = {name: values[:, places] for name, values in self.token_type_ids.items()}
        return Segment(torch.cat([self.token_ids[:kept], self.token_ids.new_tensor(token_ids)]), self.images, types)


Path = tuple[Segment, ...]  # from a root down to one segment


def leaf_paths(trees: Iterable[Segment], above: Path = ()) -> Iterator[Path]:
    """Depth first. This is the order of every per-completion tensor."""
    for segment in trees:
        if segment.children:
            yield from leaf_paths(segment.children, (*above, segment))
        else:
            yield (*above, segment)


def completion_tokens(trees: Iterable[Segment]) -> tuple[Tensor, Tensor]:
    """The leaves' token ids and their mask, both [B, T]."""
    leaves = [path[-1].token_ids for path in leaf_paths(trees)]
    token_ids = pad_sequence(leaves, batch_first=True)
    return token_ids, torch.arange(token_ids.shape[1]) < torch.tensor([len(leaf) for leaf in leaves])[:, None]


def join_images(segments: Iterable[Segment], axis: int, device: torch.device) -> dict[str, Tensor]:
    pictured = [segment.images for segment in segments if segment.images]
    names = pictured[0] if pictured else ()
    return {name: torch.cat([images[name] for images in pictured], axis).to(device) for name in names}
