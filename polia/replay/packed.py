"""Lays whole trees out as one sequence, so that each image and each shared segment runs once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..models.families import family_of
from .attention import Attend, TreeAttention, forward_with
from .gpu_layers import speed_up_layers
from .layout import Placement, gather_rows
from .recurrence import Recur, TreeRecurrence
from .tree import Segment, join_images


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
        if device.type == "cuda":
            speed_up_layers(self._model)
        with _image_states_as_embeddings(self._model):
            return forward_with(
                self._model,
                attend or self.attention,
                recur or self.recurrence,
                input_ids=torch.cat(self._token_ids)[None].to(device),
                position_ids=torch.cat(self._positions, dim=-1).to(device),
                **join_images(self._segments, self._family.image_axis, device),
            ).squeeze(0)


def _image_states_as_embeddings(model: PreTrainedModel) -> AbstractContextManager[Any]:
    """Under autocast, SmolVLM in transformers 5.17 fails to merge half-precision image states into fp32 embeddings."""
    if model.config.model_type != "smolvlm":
        return nullcontext()
    embedding = model.get_input_embeddings()
    return model.base_model.connector.register_forward_hook(lambda _, __, states: states.to(embedding.weight.dtype))


def text_positions(model: PreTrainedModel, positions: Tensor) -> Tensor:
    """Positions [B, L] of text tokens, in the shape that the model takes."""
    return positions.expand(3, -1, -1) if family_of(model.config).grid_positions else positions


def packed_replay(model: PreTrainedModel, trees: Sequence[Segment]) -> Tensor:
    packed = PackedSequence(model, trees)
    return gather_rows(packed.run(), pad_sequence(packed.predictors, batch_first=True).to(model.device))
