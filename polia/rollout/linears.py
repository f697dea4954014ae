"""Prepacks linear layers once for a whole rollout, in which their weights do not change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from polia_kernels.head import compute_dtype

# Below this many weights, a call to oneDNN costs more than it saves.
_SMALLEST_PACKED = 100_000


def prepack_linear(layer: nn.Linear) -> Callable[[Tensor], Tensor] | None:
    """A faster equal of the layer's forward, on a copy of its weight. None where a copy would gain nothing."""
    weight, bias, dtype = layer.weight, layer.bias, compute_dtype(layer.weight)
    if type(weight) is not nn.Parameter:  # quantised or sharded
        return None
    if dtype != weight.dtype:
        # Autocast would round a frozen weight again for every token.
        rounded = weight.to(dtype), None if bias is None else bias.to(dtype)
        device = weight.device.type
        # Some models turn autocast off around a layer.
        return lambda inputs: linear(inputs, *(rounded if torch.is_autocast_enabled(device) else (weight, bias)))
    has_onednn = weight.is_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if has_onednn and dtype == torch.float32 and weight.numel() >= _SMALLEST_PACKED:
        # BLAS rearranges the weight in every GEMM, and with few tokens that is most of the work.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, packed, bias, "none", [], "")
    return None


@contextmanager
def prepacked_linears(model: nn.Module) -> Iterator[None]:
    """Within it, the model's plain linear layers, those inside LoRA layers too, run as `prepack_linear` has them."""
    changed = []
    try:
        for layer in model.modules():
            if type(layer) is nn.Linear and "forward" not in vars(layer) and (forward := prepack_linear(layer)):
                vars(layer)["forward"] = forward
                changed.append(layer)
        yield
    finally:
        for layer in changed:
            del layer.forward
