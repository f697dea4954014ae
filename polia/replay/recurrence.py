"""Qwen3.5's linear attention over a packed sequence.

These layers ignore any mask: each carries a short convolution window and a recurrent state from token to token.
So each segment is run from a copy of what its parent left behind.
"""

import inspect
from collections.abc import Sequence
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import ACT2FN

from polia_kernels.fast_paths import FastPath, noise, with_gradients

from .layout import Placement, by_size, gather_rows


class RecurrentState(NamedTuple):
    conv_inputs: Tensor  # [n, kernel - 1, C]: the convolution's last inputs
    state: Tensor  # [n, heads, key size, value size], fp32


def _convolve(layer: Any, window: Tensor, length: int, *, fused: bool) -> Tensor:
    """The convolution and its activation: [n, kernel - 1 + length, C] -> [n, length, C]."""
    weight, bias = layer.conv1d.weight, layer.conv1d.bias
    if fused and length > 1 and layer.activation == "silu":
        convolve = import_module("fla.modules.causal_conv1d").causal_conv1d
        return convolve(window, weight.squeeze(1), bias, activation="silu")[0][:, -length:]
    return ACT2FN[layer.activation](conv1d(window.transpose(1, 2), weight, bias, groups=len(weight))).transpose(1, 2)


@cache
def has_fused_kernels() -> bool:
    return find_spec("fla") is not None


@cache
def _in_pytorch(rule: Any) -> Any:
    """The function that transformers has wrapped, and then the `kernels` package, if installed, in a module."""
    return inspect.unwrap(inspect.getclosurevars(rule.forward).nonlocals["func"] if hasattr(rule, "forward") else rule)


def _kernels_agree(
    device: torch.device, layer: Any, _: int, dtype: torch.dtype, one_token: bool, with_gradient: bool
) -> bool:
    length, heads, channels = 1 if one_token else 70, layer.num_v_heads, layer.conv_dim
    conv_inputs, mixed = noise(device, dtype, (2, layer.conv_kernel_size - 1, channels), (2, length, channels))
    state, gates = noise(device, torch.float32, (2, heads, layer.head_k_dim, layer.head_v_dim), (2, 2, length, heads))

    def compute() -> list[Tensor]:
        start, (decay, beta) = RecurrentState(conv_inputs, state), gates.sigmoid()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32), torch.set_grad_enabled(with_gradient):
            outputs, left = continue_from(start, layer, mixed, -decay / 8, beta.to(dtype))
        return [left.state, *(with_gradients(outputs, [mixed, state, gates]) if with_gradient else [outputs])]

    return LINEAR_ATTENTION.matches_twin(compute, tolerance=0.05)  # both sides round between their GEMMs


LINEAR_ATTENTION = FastPath("flash-linear-attention", _kernels_agree)


def continue_from(
    start: RecurrentState, layer: Any, mixed: Tensor, decay: Tensor, beta: Tensor, lengths: Tensor | None = None
) -> tuple[Tensor, RecurrentState]:
    """Runs n sequences [n, T, *] on from their state. Past its length, a sequence's decay and beta must be 0."""
    case = layer.conv_dim, mixed.dtype, mixed.shape[1] == 1, torch.is_grad_enabled()
    fused = has_fused_kernels() and LINEAR_ATTENTION.is_on(mixed.device, layer, *case)
    window = torch.cat([start.conv_inputs, mixed], dim=1)
    history, length = start.conv_inputs.shape[1], mixed.shape[1]
    if lengths is None:
        conv_inputs = window[:, length:]
    else:
        last = lengths[:, None] + torch.arange(history, device=lengths.device)
        conv_inputs = window.take_along_dim(last[..., None], dim=1)
    parts = _convolve(layer, window, length, fused=fused).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    gqa_group = layer.num_v_heads // layer.num_k_heads
    query, key = (part.unflatten(-1, (-1, layer.head_k_dim)).repeat_interleave(gqa_group, dim=2) for part in parts[:2])

    # Despite their names, these run flash-linear-attention's kernels where that package is installed.
    rules = import_module(type(layer).__module__)
    one_step = length == 1 and not torch.is_grad_enabled()
    rule = rules.torch_recurrent_gated_delta_rule if one_step else rules.torch_chunk_gated_delta_rule
    outputs, state = (_in_pytorch(rule) if has_fused_kernels() and not fused else rule)(
        *(query, key, parts[2].unflatten(-1, (-1, layer.head_v_dim))),
        g=decay,
        beta=beta,
        initial_state=start.state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return outputs, RecurrentState(conv_inputs, state)


class _Batch(NamedTuple):
    places: Tensor  # [n, T] in the sequence; padding points at token 0
    real: Tensor  # [n, T, 1] bool
    lengths: Tensor  # [n]
    parents: Tensor  # [n] into the states so far, of which the first is empty
    kept: Tensor  # which of the n have states that are needed later


class TreeRecurrence:
    """Runs the tree level by level, segments of similar length as one padded batch."""

    def __init__(self, placements: Sequence[Placement], device: torch.device, ends: Sequence[range] = ()) -> None:
        """`ends` are the segments whose last states are wanted."""
        self._placements = [segment for segment in placements if segment.own]
        self._device, self._ends = device, ends

    @cached_property
    def _plan(self) -> tuple[list[_Batch], Tensor, Tensor]:
        """The batches, where each token of the sequence lies in their outputs, and each end's state."""
        needed = {*self._ends, *(segment.ancestors[-1] for segment in self._placements if segment.ancestors)}
        state_of: dict[range, int] = {}
        batches = []
        by_depth = sorted(self._placements, key=lambda segment: len(segment.ancestors))
        for _, level in groupby(by_depth, key=lambda segment: len(segment.ancestors)):
            for members in by_size(list(level)):
                rows = [torch.arange(segment.own.start, segment.own.stop) for segment in members]
                places = pad_sequence(rows, batch_first=True)
                lengths = torch.tensor([len(segment.own) for segment in members])
                real = torch.arange(places.shape[1]) < lengths[:, None]
                parents = [state_of[segment.ancestors[-1]] if segment.ancestors else 0 for segment in members]
                kept = [index for index, segment in enumerate(members) if segment.own in needed]
                for index in kept:
                    state_of[members[index].own] = len(state_of) + 1
                batches.append(
                    _Batch(places, real[..., None], lengths, torch.tensor(parents), torch.tensor(kept).long())
                )
        slots = torch.cat([batch.real.flatten() for batch in batches]).nonzero()[:, 0]
        order = slots[torch.cat([batch.places.flatten() for batch in batches])[slots].argsort()]
        batches = [_Batch(*(part.to(self._device) for part in batch)) for batch in batches]
        ends = torch.tensor([state_of[end] for end in self._ends], dtype=torch.int64, device=self._device)
        return batches, order.to(self._device), ends

    def __call__(self, layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return self.run(layer, mixed, decay, beta)[0]

    def run(self, layer: Any, mixed: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, RecurrentState]:
        """The sequence's outputs, and what each of `ends` left behind."""
        batches, order, ends = self._plan
        states = RecurrentState(
            mixed.new_zeros((1, layer.conv_kernel_size - 1, mixed.shape[1])),
            decay.new_zeros((1, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)),
        )
        outputs = []
        for batch in batches:
            start = RecurrentState(*(gather_rows(part, batch.parents) for part in states))
            own_decay, own_beta = (gather_rows(values, batch.places) * batch.real for values in (decay, beta))
            own, left = continue_from(
                start, layer, gather_rows(mixed, batch.places), own_decay, own_beta, batch.lengths
            )
            outputs.append(own.flatten(0, 1))
            states = RecurrentState(*(torch.cat([old, new[batch.kept]]) for old, new in zip(states, left, strict=True)))
        return torch.cat(outputs).index_select(0, order), RecurrentState(*(part[ends] for part in states))
