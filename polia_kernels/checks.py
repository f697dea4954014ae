"""Checks of shape, type and device. Each error names the argument."""

from typing import Literal

import torch
from torch import Tensor

Kind = Literal["float", "integer", "number", "mask"]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_DTYPES: dict[Kind, tuple[tuple[torch.dtype, ...], str]] = {
    "float": (_FLOATS, "float32, bfloat16 or float16"),
    "integer": (_INTEGERS, "an integer type"),
    "number": ((*_FLOATS, torch.float64, *_INTEGERS), "a real number type"),
    "mask": ((torch.bool, *_FLOATS, torch.float64, *_INTEGERS), "bool, or 0 and 1"),
}


def check_tensor(
    name: str, tensor: object, kind: Kind, shape: tuple[int | str, ...], device: torch.device | None = None
) -> None:
    """A string in `shape` stands for a dimension of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    dtypes, description = _DTYPES[kind]
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {description}, not {tensor.dtype}")
    fits = tensor.dim() == len(shape)
    for size, wanted in zip(tensor.shape, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; only CPU and CUDA tensors are supported")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other arguments are on {device}")


def refuse_second_order() -> None:
    """For a backward pass, which autograd runs with gradients on only under `create_graph=True`."""
    if torch.is_grad_enabled():
        raise RuntimeError("polia_kernels has first derivatives only, so it cannot run under create_graph=True")
