"""A small, untrained Qwen3-VL with a tokenizer that knows the demo's words."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    PreTrainedTokenizerFast,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

from .scenes import SIDE

# The question goes before the image. A model this small learns far sooner when image tokens can see it.
_CHAT_TEMPLATE = (
    "{% set parts = messages[0]['content'] %}"
    "{{ parts | selectattr('text') | map(attribute='text') | join }}"
    "{% for part in parts if part['type'] == 'image' %}<|image_pad|>{% endfor %}<|im_start|>"
)
_CONTROL_TOKENS = ["<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_PATCH = 10


def make_tokenizer(words: list[str]) -> PreTrainedTokenizerFast:
    """One token for each of `words`, and bytes for all other text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_tokens(words)
    core.add_special_tokens(_CONTROL_TOKENS)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>")


def token_settings(tokenizer: PreTrainedTokenizerFast) -> dict[str, int]:
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return dict(zip(names, tokenizer.convert_tokens_to_ids(_CONTROL_TOKENS[1:]), strict=True))


def make_model(words: list[str]) -> tuple[Qwen3VLForConditionalGeneration, Any]:
    """The model, drawn from torch's global generator, and its processor."""
    tokenizer = make_tokenizer(words)
    area = {"shortest_edge": SIDE * SIDE, "longest_edge": SIDE * SIDE}
    processor = Qwen3VLProcessor(
        Qwen2VLImageProcessor(size=area, patch_size=_PATCH, temporal_patch_size=1, do_normalize=False),
        tokenizer,
        Qwen3VLVideoProcessor(),
        chat_template=_CHAT_TEMPLATE,
    )
    width = 96
    config = Qwen3VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": 3,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "head_dim": 24,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 4, 4]},
            "eos_token_id": tokenizer.eos_token_id,
            "pad_token_id": tokenizer.pad_token_id,
            "initializer_range": 0.1,
        },
        vision_config={
            "depth": 1,
            "initializer_range": 0.05,
            "hidden_size": 48,
            "intermediate_size": 96,
            "num_heads": 2,
            "patch_size": _PATCH,
            "temporal_patch_size": 1,
            "out_hidden_size": width,
            "num_position_embeddings": (SIDE // _PATCH) ** 2,
            "deepstack_visual_indexes": [],
        },
        **token_settings(tokenizer),
    )
    return Qwen3VLForConditionalGeneration(config), processor
