"""Lays whole trees out as one sequence, so that each image and each shared segment runs once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..models.families import family_of
from ..models.patches import Attend, Recur
from ..segments import Segment, join_images
from .attention import TreeAttention, forward_with
from .layout import Placement, gather_rows
from .recurrence import TreeRecurrence
from .vision_cache import cached_vision


class PackedSequence:
    """Segments in depth-first order. A segment's positions continue from its parent's."""

    def __init__(self, model: PreTrainedModel, trees: Sequence[Segment]) -> None:
        self._model = model
        self._family = family_of(model.config)
        self._segments: list[Segment] = []
        self._token_ids: list[Tensor] = []
        self._positions: list[Tensor] = []
        self.placements: list[Placement] = []
        self.next_positions: list[int] = []  # for each root, the position that follows it
        self.predictors: list[Tensor] = []  # for each completion, the places whose states predict its tokens
        for tree in trees:
            self.next_positions.append(self._place(tree, (), 0))
        self.attention = TreeAttention(self.placements, model.device)
        self.recurrence = TreeRecurrence(self.placements, model.device)

    def _place(self, segment: Segment, ancestors: tuple[range, ...], first_position: int) -> int:
        is_completion = bool(ancestors) and not segment.children
        # A completion's last token predicts nothing.
        token_ids = segment.token_ids[:-1] if is_completion else segment.token_ids
        start = self.placements[-1].own.stop if self.placements else 0
        own = range(start, start + len(token_ids))
        positions, extent = self._own_positions(segment, token_ids)
        self._segments.append(segment)
        self._token_ids.append(token_ids)
        self._positions.append(positions + first_position)
        self.placements.append(Placement(own, ancestors))
        if is_completion:
            self.predictors.append(torch.tensor([ancestors[-1][-1], *own])[: len(segment.token_ids)])
        for child in segment.children:
            self._place(child, (*ancestors, own) if own else ancestors, first_position + extent)
        return first_position + extent

    def _own_positions(self, segment: Segment, token_ids: Tensor) -> tuple[Tensor, int]:
        """Positions from 0, as [1, L] or [3, 1, L], and how far they reach."""
        if not (self._family.grid_positions and segment.images):
            return text_positions(self._model, torch.arange(len(token_ids))[None]), len(token_ids)
        positions, _ = self._model.base_model.get_rope_index(
            token_ids[None],
            mm_token_type_ids=segment.token_type_ids["mm_token_type_ids"],
            image_grid_thw=segment.images["image_grid_thw"],
        )
        return positions, int(positions.max()) + 1

    def run(self, attend: Attend | None = None, recur: Recur | None = None) -> Tensor:
        """The sequence's last hidden states, [L, H]."""
        device = self._model.device
        with cached_vision(self._model, self._segments):
            return forward_with(
                self._model,
                attend or self.attention,
                recur or self.recurrence,
                input_ids=torch.cat(self._token_ids)[None].to(device),
                position_ids=torch.cat(self._positions, dim=-1).to(device),
                **join_images(self._segments, self._family.image_axis, device),
            ).squeeze(0)


def text_positions(model: PreTrainedModel, positions: Tensor) -> Tensor:
    """Positions [B, L] of text tokens, in the shape that the model takes."""
    return positions.expand(3, -1, -1) if family_of(model.config).grid_positions else positions


def packed_replay(model: PreTrainedModel, trees: Sequence[Segment]) -> Tensor:
    packed = PackedSequence(model, trees)
    return gather_rows(packed.run(), pad_sequence(packed.predictors, batch_first=True).to(model.device))
