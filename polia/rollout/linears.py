"""Prepacks linear layers once for a whole rollout, in which their weights do not change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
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
def prepacked_linears(*models: nn.Module) -> Iterator[None]:
    """Within it, the models' plain linear layers, those inside LoRA layers too, run as `prepack_linear` has them."""
    changed = []
    try:
        for layer in (layer for model in models for layer in model.modules()):
            if type(layer) is nn.Linear and "forward" not in vars(layer) and (forward := prepack_linear(layer)):
                vars(layer)["forward"] = forward
                changed.append(layer)
        yield
    finally:
        for layer in changed:
            del layer.forward


def _plain_adapter(layer: Any) -> str | None:
    """The name of a layer's adapter, if it has one and that is LoRA with nothing more."""
    if not isinstance(layer, LoraLayer) or layer.lora_variant or layer.merged or layer.disable_adapters:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    return names[0] if len(names) == 1 and layer.lora_B[names[0]].bias is None else None


def join_linears(layers: Sequence[Any], dtype: torch.dtype) -> Callable[[Tensor], Sequence[Tensor]]:
    """The outputs of layers that read the same inputs [N, H], in few GEMMs.

    Weights that would be rounded anyway are joined into one. So are the adapters' first halves.
    """
    adapted = [(index, layer, name) for index, layer in enumerate(layers) if (name := _plain_adapter(layer))]
    bases = [layer.base_layer if _plain_adapter(layer) else layer for layer in layers]
    is_joined = all(type(base) is nn.Linear and base.weight.dtype != dtype for base in bases)
    if is_joined := is_joined and len({base.bias is None for base in bases}) == 1:
        weight, widths = torch.cat([base.weight.to(dtype) for base in bases]), [base.out_features for base in bases]
        bias = None if bases[0].bias is None else torch.cat([base.bias.to(dtype) for base in bases])
    if adapted:
        down = torch.cat([layer.lora_A[name].weight for _, layer, name in adapted]).to(dtype)
        ups = [(layer.lora_B[name].weight * layer.scaling[name]).to(dtype).T for _, layer, name in adapted]

    def project(inputs: Tensor) -> Sequence[Tensor]:
        inputs = inputs.to(dtype)
        outputs = linear(inputs, weight, bias).split(widths, dim=1) if is_joined else [base(inputs) for base in bases]
        if adapted:
            narrow = linear(inputs, down).split([len(up) for up in ups], dim=1)
            for (index, *_), own, up in zip(adapted, narrow, ups, strict=True):
                outputs[index].addmm_(own, up)
        return outputs

    return project
