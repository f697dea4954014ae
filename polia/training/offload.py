"""Keeps a frozen model, or the optimiser's state, in host memory while it is not in use. No result changes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..planning.peaks import OFFLOADED_PART

_SMALLEST_MOVED = 4096


def _move(tensors: Iterable[Tensor], device: torch.device | str) -> None:
    """In place. What goes to the host lands in pinned memory, so it comes back at the bus's full speed."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device, non_blocking=True)


class WaitingModel:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._weights, self._device = list(model.parameters()), device
        _move(self._weights, "cpu")

    @contextmanager
    def on_device(self) -> Iterator[None]:
        on_host = [weight.data for weight in self._weights]
        try:
            _move(self._weights, self._device)
            yield
        finally:
            for weight, data in zip(self._weights, on_host, strict=True):
                weight.data = data


def _state_tensors(optimizer: Any, weights: Iterable[Tensor]) -> list[Tensor]:
    """torchao's low-bit state wraps its codes and scales."""
    values = [x for weight in weights for x in optimizer.state.get(weight, {}).values() if isinstance(x, Tensor)]
    plain = (part for x in values for part in ([getattr(x, name) for name in getattr(x, "tensor_attrs", ())] or [x]))
    return [tensor for tensor in plain if tensor.numel() >= _SMALLEST_MOVED]


def step_in_parts(optimizer: Any, device: torch.device) -> None:
    """Steps a few weights at a time, with only their state on the device. An optimiser skips what has no gradient."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    parts: list[list[tuple[Tensor, Tensor]]] = []
    room = 0
    for weight in weights:
        if weight.numel() > room:
            parts.append([])
            room = OFFLOADED_PART
        parts[-1].append((weight, weight.grad))
        room, weight.grad = room - weight.numel(), None
    for part in parts:
        own = [weight for weight, _ in part]
        _move(_state_tensors(optimizer, own), device)
        for weight, gradient in part:
            weight.grad = gradient
        optimizer.step()
        for weight in own:
            weight.grad = None
        _move(_state_tensors(optimizer, own), "cpu")
    for part in parts:  # callbacks may read them
        for weight, gradient in part:
            weight.grad = gradient


def load_in_parts(optimizer: Any, saved: dict[str, Any]) -> None:
    """By itself, `load_state_dict` would bring all of the state to the device at once."""
    loaded: dict[Tensor, Any] = {}
    for index, state in saved["state"].items():
        optimizer.load_state_dict(saved | {"state": {index: state}})
        _move(_state_tensors(optimizer, list(optimizer.state)), "cpu")
        loaded |= optimizer.state
    optimizer.state.update(loaded)
