"""What a model's memory depends on, read from its layers with no weights loaded."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import PreTrainedConfig

from ..errors import PoliaError
from ..models.families import can_pack, family_of
from ..models.quantization import hollow_model

# "decoder" and "tower" are their linear layers, "linear" any others but the lm_head, and the "rest" are not linear.
Part = Literal["decoder", "tower", "linear", "lm_head", "embedding", "tower rest", "rest"]


class UnplannableError(PoliaError):
    """A model's layers are laid out in a way that is not known here."""


class Block(NamedTuple):
    """One transformer layer's widths."""

    hidden: int
    mlp: int
    is_gated: bool  # its MLP
    queries: int  # all heads together
    keys: int
    state: int = 0  # of linear attention: the values in one sequence's recurrent state


@dataclass(frozen=True)
class Shape:
    sizes: Counter[Part]  # numbers of weights
    lora_widths: Counter[Part]  # the adapters' weights, for each unit of rank
    largest_block: int  # its weights
    largest_linear: int  # in a block
    blocks: Counter[Block]
    tower_blocks: Counter[Block]
    vocab: int
    hidden: int
    patch_values: int
    patches_per_token: int
    packs: bool
    config: PreTrainedConfig

    @classmethod
    def of(cls, config: PreTrainedConfig, lora_targets: Sequence[str] | None = None) -> "Shape":
        try:
            shape = cls._read(config, lora_targets)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UnplannableError(f"the memory of {config.model_type} cannot be planned: {error!r:.200}") from error
        if lora_targets and not shape.lora_widths:
            raise PoliaError(f"lora_targets: {lora_targets[0]} is not a layer that can take an adapter")
        return shape

    @classmethod
    def _read(cls, config: PreTrainedConfig, lora_targets: Sequence[str] | None) -> "Shape":
        model = hollow_model(config)
        layers, tower = model.get_decoder().layers, model.get_encoder(modality="image")
        lm_head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        in_decoder = set(layers.modules())
        in_tower = set() if tower in (model, model.base_model) else set(tower.modules())
        sizes, lora_widths = Counter[Part](), Counter[Part]()
        for name, layer in model.named_modules():
            part: Part = "tower rest" if layer in in_tower else "embedding" if layer is embedding else "rest"
            if layer is lm_head:
                part = "lm_head"
                if lm_head.weight is embedding.weight:
                    continue
            elif isinstance(layer, nn.Linear):
                part = "decoder" if layer in in_decoder else "tower" if layer in in_tower else "linear"
                if not lora_targets or f".{name}".endswith(tuple(f".{target}" for target in lora_targets)):
                    lora_widths[part] += layer.in_features + layer.out_features
            sizes[part] += sum(weight.numel() for weight in layer.parameters(recurse=False))
        stacks = [layer for layer in in_tower if isinstance(layer, nn.ModuleList)]
        tower_layers: Any = max(stacks, key=lambda stack: len(list(stack.parameters())), default=())
        convolutions = [layer for layer in in_tower if isinstance(layer, nn.Conv2d | nn.Conv3d)]
        merge = getattr(getattr(config, "vision_config", None), "spatial_merge_size", None)
        return cls(
            sizes,
            lora_widths,
            largest_block=max(sum(weight.numel() for weight in layer.parameters()) for layer in layers),
            largest_linear=max(weight.numel() for weight in layers.parameters()),
            blocks=Counter(_block(layer, config.get_text_config()) for layer in layers),
            tower_blocks=Counter(_block(layer, None) for layer in tower_layers),
            vocab=lm_head.out_features,
            hidden=lm_head.in_features,
            patch_values=max((layer.weight[0].numel() for layer in convolutions), default=0),
            patches_per_token=(merge or getattr(config, "scale_factor", 1)) ** 2,
            packs=can_pack(config),
            config=config,
        )

    def patches(self, max_pixels: int | None, images: int, prompt_tokens: int) -> int:
        """The most that one prompt can bring to the tower."""
        most, count = prompt_tokens * self.patches_per_token, family_of(self.config).most_patches
        return min(most, images * count(self.config.vision_config, max_pixels) if count and max_pixels else most)


def _block(layer: Any, config: Any) -> Block:
    """`config` is the decoder's, and None in a tower."""
    linears = {name.rpartition(".")[2]: x for name, x in layer.named_modules() if isinstance(x, nn.Linear)}
    hidden = next(iter(linears.values())).in_features if config is None else config.hidden_size
    experts = math.prod(getattr(config, name, None) or 0 for name in ("num_experts_per_tok", "moe_intermediate_size"))
    mlp = experts or (linears.get("down_proj") or list(linears.values())[-1]).in_features
    if config is None:
        return Block(hidden, max(x.in_features for x in linears.values()), "gate_proj" in linears, hidden, hidden)
    if mixer := getattr(layer, "linear_attn", None):
        return Block(hidden, mlp, True, mixer.value_dim, mixer.key_dim, mixer.value_dim * mixer.head_k_dim)
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or hidden // heads
    return Block(hidden, mlp, True, heads * head_dim, getattr(config, "num_key_value_heads", heads) * head_dim)
