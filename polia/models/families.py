"""What differs from one model family to the next."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import PoliaError
from ..settings.options import BoxFrame
from .gpu_layers import speed_up_layers
from .patches import cast_image_states, route_attention


def _limit_patches(image_processor: Any, min_pixels: int | None, max_pixels: int) -> None:
    # In Qwen's processors these two "edges" are areas.
    least = min_pixels or min(image_processor.size["shortest_edge"], max_pixels)
    image_processor.size = type(image_processor.size)(shortest_edge=least, longest_edge=max_pixels)


def _limit_tiles(image_processor: Any, min_pixels: int | None, max_pixels: int) -> None:
    if min_pixels is not None:
        raise PoliaError("min_pixels has no effect on SmolVLM, which scales every image to whole tiles")
    tile = image_processor.max_image_size["longest_edge"]
    tiles_per_side = max(1, math.isqrt(max_pixels) // tile)
    image_processor.size = type(image_processor.size)(longest_edge=tile * tiles_per_side)
    image_processor.do_image_splitting = tiles_per_side > 1


def _patches_in_area(vision: Any, max_pixels: int) -> int:
    return max_pixels // vision.patch_size**2


def _patches_in_tiles(vision: Any, max_pixels: int) -> int:
    tiles = max(1, math.isqrt(max_pixels) // vision.image_size) ** 2
    return (tiles + (tiles > 1)) * (vision.image_size // vision.patch_size) ** 2  # a split image is shown whole too


@dataclass(frozen=True)
class Family:
    box_frame: BoxFrame | None = None
    limit_pixels: Callable[[Any, int | None, int], None] | None = None
    # Of one image, from the tower's config and max_pixels.
    most_patches: Callable[[Any, int], int] | None = None
    # Set only where a test shows that a packed sequence gives plain replay's gradients.
    packs: bool = False
    # Positions have three axes (time, height, width) rather than one.
    grid_positions: bool = False
    # The dimension along which the image tensors of two prompts join.
    image_axis: int = 0
    # vLLM is the default only where a test shows that it takes the trainer's weights and gives its log-probs.
    in_vllm: bool = False
    # The fields of the vision tower's output that the model reads. With none, that output is not cached.
    vision_outputs: tuple[str, ...] = ()
    # What the default instruction asks a model to reason in, where its template has no thinking mode.
    reasoning_tag: str = "think"
    # Applied once, at load, to a model that can be packed.
    patches: tuple[Callable[[PreTrainedModel], None], ...] = (route_attention, speed_up_layers)


_QWEN = Family(
    "thousandths",
    _limit_patches,
    _patches_in_area,
    packs=True,
    grid_positions=True,
    in_vllm=True,
    vision_outputs=("pooler_output", "deepstack_features"),
)
# SmolVLM has no frame of its own; this is the one that a warm start teaches it.
_SMOLVLM = Family(
    "thousandths", _limit_tiles, _patches_in_tiles, packs=True, image_axis=1, vision_outputs=("last_hidden_state",)
)
# By the config's model_type.
FAMILIES = {
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": replace(_QWEN, box_frame="resized"),
    # Qwen3-VL-Instruct is reported never to write <think>, which is a reserved token of its tokenizer.
    "qwen3_vl": replace(_QWEN, reasoning_tag="thinking"),
    "qwen3_vl_moe": replace(_QWEN, reasoning_tag="thinking", in_vllm=False),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": replace(_QWEN, in_vllm=False),
    "idefics3": replace(_SMOLVLM, in_vllm=True),
    "smolvlm": replace(_SMOLVLM, patches=(*_SMOLVLM.patches, cast_image_states)),
    "internvl": Family("thousandths", packs=True),
}


def family_of(config: PreTrainedConfig) -> Family:
    return FAMILIES.get(config.model_type, Family())


def can_pack(config: PreTrainedConfig) -> bool:
    """A packed sequence knows full causal attention and Qwen3.5's linear attention, but no sliding window."""
    text = config.get_text_config()
    layers = set(getattr(text, "layer_types", None) or ())
    windowed = not layers and getattr(text, "sliding_window", None) is not None
    return family_of(config).packs and layers <= {"full_attention", "linear_attention"} and not windowed
