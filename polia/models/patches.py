"""Changes to a family's layers, which `loading.patch_model` applies once. Any call but replay's runs as before."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import softplus
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..errors import PoliaError

# (layer, query [B, heads, L, D], key and value [B, kv heads, L, D], scaling) -> [B, L, heads, D]
Attend = Callable[[nn.Module, Tensor, Tensor, Tensor, float | None], Tensor]
# (layer, queries, keys and values before the convolution [L, C], log decay and beta [L, heads]) -> [L, heads, D]
Recur = Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor]


ATTENTION = "polia"
# Not cuDNN, which builds a plan for each new shape; here the shapes change at every step.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _dispatch(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    attend = options.pop("polia_attend", None)
    if attend is None:
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    with sdpa_kernel(_BACKENDS):
        return attend(layer, query.to(value.dtype), key.to(value.dtype), value, options.get("scaling")), None


AttentionInterface.register(ATTENTION, _dispatch)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)


def replace_forward(layer: nn.Module, forward: Callable[..., Tensor]) -> None:
    """Unless it has been replaced already, here or by another library."""
    if getattr(layer.forward, "__func__", None) is type(layer).forward:
        vars(layer)["forward"] = partial(forward, layer)


def route_attention(model: PreTrainedModel) -> None:
    """A call to the model may then bring its own attention, as `polia_attend` and `polia_recur`."""
    model.set_attn_implementation({"text_config": ATTENTION})
    for block in model.get_decoder().layers if has_linear_attention(model.config) else ():
        if layer := getattr(block, "linear_attn", None):
            replace_forward(layer, _recurrent_forward)
    check_routing(model)


def check_routing(model: PreTrainedModel) -> None:
    """With their own attention, the layers would read a packed sequence as one text, and say nothing."""
    if model.config.get_text_config()._attn_implementation != ATTENTION:
        raise PoliaError("the model's attention is not polia's; do not switch it once the trainer has the model")
    for block in model.get_decoder().layers if has_linear_attention(model.config) else ():
        if hasattr(block, "linear_attn") and getattr(block.linear_attn.forward, "func", None) is not _recurrent_forward:
            raise PoliaError("another library has replaced the linear-attention layers' forward")


def has_linear_attention(config: PreTrainedConfig) -> bool:
    return "linear_attention" in (getattr(config.get_text_config(), "layer_types", None) or ())


def _recurrent_forward(
    layer: Any, hidden_states: Tensor, *args: Any, polia_recur: Recur | None = None, **options: Any
) -> Tensor:
    if polia_recur is None:
        return type(layer).forward(layer, hidden_states, *args, **options)
    tokens = hidden_states.flatten(0, 1)
    decay = -layer.A_log.float().exp() * softplus(layer.in_proj_a(tokens).float() + layer.dt_bias)
    outputs = polia_recur(layer, layer.in_proj_qkv(tokens), decay, layer.in_proj_b(tokens).sigmoid())
    gated = layer.norm(outputs.reshape(-1, layer.head_v_dim), layer.in_proj_z(tokens).reshape(-1, layer.head_v_dim))
    return layer.out_proj(gated.reshape(*hidden_states.shape[:2], -1))


def cast_image_states(model: PreTrainedModel) -> None:
    """Under autocast, SmolVLM in transformers 5.17 fails to merge half-precision image states into fp32 embeddings."""
    connector = model.base_model.connector
    vars(connector).setdefault("forward", partial(_connect, connector, model.get_input_embeddings()))


def _connect(connector: nn.Module, embedding: nn.Embedding, states: Tensor) -> Tensor:
    return type(connector).forward(connector, states).to(embedding.weight.dtype)
