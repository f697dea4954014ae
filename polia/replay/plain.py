"""Runs every completion with its own copy of its prefix. Slow, but it assumes nothing about the model."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..models.families import family_of
from ..segments import Path, Segment, join_images, leaf_paths
from .vision_cache import cached_vision


def plain_replay(model: PreTrainedModel, trees: Sequence[Segment]) -> Tensor:
    states: list[Tensor] = []
    for prefix, paths in groupby(leaf_paths(trees), key=lambda path: path[:-1]):
        completions = [path[-1].token_ids for path in paths]
        with cached_vision(model, prefix * len(completions)):
            hidden = model.base_model(**plain_inputs(model, prefix, completions), use_cache=False).last_hidden_state
        start = sum(len(segment.token_ids) for segment in prefix) - 1
        states += [sequence[start : start + len(own)] for sequence, own in zip(hidden, completions, strict=True)]
    return pad_sequence(states, batch_first=True)


def plain_inputs(model: PreTrainedModel, prefix: Path, completions: Sequence[Tensor]) -> dict[str, Tensor]:
    """One sequence for each completion. Padding is on the right, where a causal model never looks."""
    # Qwen-style models keep position offsets from their last call, and would apply them to this one.
    if hasattr(model.base_model, "rope_deltas"):
        model.base_model.rope_deltas = None
    prefix_ids = torch.cat([segment.token_ids for segment in prefix])
    sequences = [torch.cat([prefix_ids, own]) for own in completions]
    token_ids = pad_sequence(sequences, batch_first=True, padding_value=int(prefix_ids[-1]))
    shared = join_images(prefix, family_of(model.config).image_axis, model.device)
    for name in set.intersection(*(set(segment.token_type_ids) for segment in prefix)):
        types = torch.cat([segment.token_type_ids[name] for segment in prefix], dim=1)
        # A prompt ends in text, so its last token type is the right one for a completion's tokens.
        shared[name] = types[:, torch.arange(token_ids.shape[1]).clamp_max(len(prefix_ids) - 1)].to(model.device)
    repeated = {name: torch.cat([x] * len(sequences)) for name, x in shared.items()}
    return {"input_ids": token_ids.to(model.device)} | repeated
