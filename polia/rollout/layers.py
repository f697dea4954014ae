"""The decoder's layers for one step on a GPU, in 11 kernels each where the model's own forward launches 26."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from polia_kernels.head import compute_dtype

from ..models.patches import Recur
from ..replay.packed import text_positions
from .linears import join_linears

# (layer, queries, keys and values [N * K, *] before the rotary embedding, cos and sin [N, K, *]) -> [N * K, *]
RotateAndAttend = Callable[[Any, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class FusedLayers:
    """Holds rounded copies of the weights, so it lasts for one rollout."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._decoder = model, model.get_decoder()
        dtype = compute_dtype(model.get_input_embeddings().weight)
        self._projections: dict[nn.Module, Any] = {}  # by attention layer or MLP, those into it and out of it
        for block in self._decoder.layers:
            is_dense = hasattr(block.mlp, "gate_proj")  # a mixture of experts runs as it is
            parts: dict[nn.Module, Any] = {block.mlp: (("gate_proj", "up_proj"), ("down_proj",))} if is_dense else {}
            if attention := getattr(block, "self_attn", None):
                parts[attention] = ("q_proj", "k_proj", "v_proj"), ("o_proj",)
            for part, groups in parts.items():
                self._projections[part] = [join_linears([getattr(part, x) for x in names], dtype) for names in groups]

    def __call__(self, token_ids: Tensor, positions: Tensor, attend: RotateAndAttend, recur: Recur) -> Tensor:
        """Token ids and positions [N, K] -> states [N, K, H]."""
        decoder = self._decoder
        hidden = self._model.get_input_embeddings()(token_ids)
        cos, sin = (part.contiguous() for part in decoder.rotary_emb(hidden, text_positions(self._model, positions)))
        hidden = hidden.flatten(0, 1)
        for block in decoder.layers:
            normed = block.input_layernorm(hidden)
            if attention := getattr(block, "self_attn", None):
                hidden += self._attention(attention, normed, cos, sin, attend)
            else:
                hidden += block.linear_attn(normed[:, None], polia_recur=recur)[:, 0]
            hidden += self._mlp(block.mlp, block.post_attention_layernorm(hidden))
        return decoder.norm(hidden).unflatten(0, token_ids.shape)

    def _mlp(self, mlp: Any, normed: Tensor) -> Tensor:
        if mlp not in self._projections:
            return mlp(normed[:, None])[:, 0]
        into, out_of = self._projections[mlp]
        gate, up = into(normed)
        return out_of(mlp.act_fn(gate).mul_(up))[0]

    def _attention(self, layer: Any, normed: Tensor, cos: Tensor, sin: Tensor, attend: RotateAndAttend) -> Tensor:
        into, out_of = self._projections[layer]
        (query, key, value), gate = into(normed), None
        if query.shape[1] > layer.o_proj.in_features:  # Qwen3.5 gates each head's output
            query, gate = (part.flatten(1) for part in query.unflatten(1, (-1, 2, layer.head_dim)).unbind(2))
        if hasattr(layer, "q_norm"):
            query = layer.q_norm(query.unflatten(1, (-1, layer.head_dim))).flatten(1).to(value.dtype)
            key = layer.k_norm(key.unflatten(1, (-1, layer.head_dim))).flatten(1).to(value.dtype)
        outputs = attend(layer, query, key, value, cos, sin)
        return out_of(outputs if gate is None else outputs * gate.sigmoid())[0]
