"""Faster forwards for the layers that waste most of a GPU's time under autocast.

On a CPU, or without autocast, each calls the layer's own forward.
"""

from functools import lru_cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import PreTrainedModel

from polia_kernels.fast_paths import FastPath, noise, with_gradients
from polia_kernels.flash_attention import Lengths, can_flash, flash

from .patches import replace_forward

# By class: the name of its epsilon, and what it adds to its weight.
_NORMS = {
    "LlamaRMSNorm": ("variance_epsilon", 0.0),
    "Qwen2_5_VLRMSNorm": ("variance_epsilon", 0.0),
    "Qwen3VLTextRMSNorm": ("variance_epsilon", 0.0),
    "Qwen3_5RMSNorm": ("eps", 1.0),
    "Qwen3_5RMSNormGated": ("variance_epsilon", 0.0),
}
_TOWER_ATTENTIONS = {"Qwen2_5_VLVisionAttention", "Qwen3VLVisionAttention", "Qwen3_5VisionAttention"}


def speed_up_layers(model: PreTrainedModel) -> None:
    batch_tower_windows(model)
    # Not the last norm, whose output is the caller's and keeps its precision.
    for layer in (*model.get_encoder(modality="image").modules(), *model.get_decoder().layers.modules()):
        if type(layer).__name__ in _NORMS:
            replace_forward(layer, _normalize)
        elif type(layer) is nn.Conv3d and layer.groups == 1 and not any(layer.padding):
            replace_forward(layer, _embed_patches)


def batch_tower_windows(model: PreTrainedModel) -> None:
    for layer in model.get_encoder(modality="image").modules():
        if type(layer).__name__ in _TOWER_ATTENTIONS and layer.config._attn_implementation == "sdpa":
            replace_forward(layer, _attend_within_windows)


def _applies_to(inputs: Tensor) -> bool:
    return inputs.is_cuda and torch.is_autocast_enabled("cuda")


def _normalize(layer: Any, inputs: Tensor, *gate: Tensor) -> Tensor:
    """One kernel for eight, and a half-precision result: each projection that reads it would round it anyway."""
    dtype = torch.get_autocast_dtype(inputs.device.type)
    if _applies_to(inputs) and TRITON_NORM.is_on(inputs.device, type(layer), inputs.shape[-1], inputs.dtype, dtype):
        return _fused_norm(layer, dtype, inputs, *gate)
    return type(layer).forward(layer, inputs, *gate)


def _fused_norm(layer: Any, dtype: torch.dtype, inputs: Tensor, gate: Tensor | None = None) -> Tensor:
    from polia_kernels.rms_norm import rms_norm

    eps_name, offset = _NORMS[type(layer).__name__]
    return rms_norm(inputs, layer.weight, gate, eps=getattr(layer, eps_name), offset=offset, dtype=dtype)


def _norm_agrees(device: torch.device, kind: type, size: int, input_dtype: torch.dtype, dtype: torch.dtype) -> bool:
    layer = kind(size).to(device)
    weight, *inputs = noise(device, input_dtype, (size,), *[(37, size)] * (1 + kind.__name__.endswith("Gated")))
    layer.weight.data = weight.detach()

    def compute() -> list[Tensor]:
        output = _fused_norm(layer, dtype, *inputs) if TRITON_NORM.is_on(device) else layer(*inputs)
        return with_gradients(output, [*inputs, layer.weight])

    return TRITON_NORM.matches_twin(compute)


TRITON_NORM = FastPath("the Triton norm", _norm_agrees)


def _embed_patches(layer: nn.Conv3d, patches: Tensor) -> Tensor:
    """A convolution whose kernel covers its input is a GEMM, and that needs no plan for each new shape."""
    if not _applies_to(patches) or patches.shape[2:] != layer.kernel_size:
        return nn.Conv3d.forward(layer, patches)
    return linear(patches.flatten(1), layer.weight.flatten(1), layer.bias)[..., None, None, None]


def _attend_within_windows(
    layer: Any, patches: Tensor, cu_seqlens: Tensor, position_embeddings: tuple[Tensor, Tensor], **options: Any
) -> Tensor:
    """One kernel for all windows. With SDPA, a Qwen tower waits for the GPU in each layer and then loops over them."""
    if _applies_to(patches) and not layer.attention_dropout:
        query, key, value = layer.qkv(patches).unflatten(1, (3, layer.num_heads, -1)).unbind(1)
        suited = can_flash(*[value.transpose(0, 1)[None]] * 3)
        if suited and WINDOW_FLASH.is_on(value.device, value.shape[2], value.dtype):
            rotate = import_module(type(layer).__module__).apply_rotary_pos_emb_vision
            query, key = rotate(query, key, *position_embeddings)
            windows = _windows(cu_seqlens)
            return layer.proj(flash(query, key, value, windows, windows, layer.scaling, causal=False).flatten(1))
    return type(layer).forward(layer, patches, cu_seqlens, position_embeddings=position_embeddings, **options)


@lru_cache(maxsize=2)
def _windows(bounds: Tensor) -> Lengths:
    """Cached by the tensor's identity, since reading it waits for the GPU. A tower has at most two for all layers."""
    return Lengths(bounds.int(), int(bounds.diff().max()))


def _windows_agree(device: torch.device, head_dim: int, dtype: torch.dtype) -> bool:
    lengths = [64, 4, 150]
    operands, windows = noise(device, dtype, *[(sum(lengths), 2, head_dim)] * 3), Lengths.of(lengths, device)

    def compute() -> list[Tensor]:
        if WINDOW_FLASH.is_on(device):
            query, key, value = operands
            return with_gradients(flash(query, key, value, windows, windows, None, causal=False), operands)
        parts = zip(*(x.float().transpose(0, 1).split(lengths, dim=1) for x in operands), strict=True)
        outputs = torch.cat([scaled_dot_product_attention(*part) for part in parts], dim=1)
        return with_gradients(outputs.transpose(0, 1), operands)

    return WINDOW_FLASH.matches_twin(compute)


WINDOW_FLASH = FastPath("FlashAttention in the vision tower", _windows_agree)
