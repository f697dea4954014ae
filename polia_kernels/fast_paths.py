"""A GPU's fast paths. Each is used only once it has agreed with its plain twin on that device."""

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

# Several times what bf16's rounding causes, and far below what a wrong index or mask does.
_TOLERANCE = 0.02

_forced = threading.local()


class FastPath:
    """`agrees(device, *case)` is its self-check. A case is whatever selects the kernel: sizes, dtypes, a model."""

    def __init__(self, name: str, agrees: Callable[..., bool]) -> None:
        self.name, self._agrees = name, agrees
        self._faults: dict[tuple[Any, ...], str | None] = {}

    def is_on(self, device: torch.device, *case: Any) -> bool:
        forced = getattr(_forced, self.name, None)
        return device.type == "cuda" and self.fault(device, *case) is None if forced is None else forced

    def fault(self, device: torch.device, *case: Any) -> str | None:
        """What is wrong with it, if anything. The check runs once for each case, and models count by their class."""
        key = device, *(type(part) if isinstance(part, nn.Module) else part for part in case)
        if key not in self._faults:
            # A new thread is free of the caller's autocast, grad mode, checkpointing and custom operator.
            with ThreadPoolExecutor(1) as pool:
                fault = self._faults[key] = pool.submit(self._check, device, case).result()
            if fault:
                warnings.warn(f"polia: {self.name} {fault} on {device}, so a slower route is taken", stacklevel=1)
        return self._faults[key]

    def _check(self, device: torch.device, case: Sequence[Any]) -> str | None:
        # The caller may be autograd's own thread for this device, which could not take another backward.
        on_device = torch.cuda.device(device if device.type == "cuda" else -1)
        try:
            with on_device, torch.autograd.set_multithreading_enabled(False):
                return None if self._agrees(device, *case) else "gave wrong results"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler raises errors of many types
            return f"failed with {error!r:.300}"

    def matches_twin(self, compute: Callable[[], Sequence[Tensor]], tolerance: float = _TOLERANCE) -> bool:
        """For a self-check: whether `compute` gives the same tensors with this path on as with it off."""
        results = []
        for forced in (True, False):
            setattr(_forced, self.name, forced)
            results.append([tensor.detach().float() for tensor in compute()])
        return all((fast - plain).norm() <= tolerance * plain.norm() for fast, plain in zip(*results, strict=True))


def noise(device: torch.device, dtype: torch.dtype, *shapes: Sequence[int]) -> list[Tensor]:
    """Inputs for a self-check, drawn without touching the global random state."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    weights = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    return [output, *torch.autograd.grad((output * weights).sum(), inputs)]
