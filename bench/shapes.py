"""Models of the real classes with random weights, and rows of an exact length for them."""

from dataclasses import dataclass

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from polia import Row
from polia.demo.model import make_tokenizer, token_settings
from polia.models.prompts import PromptEncoder, PromptSettings
from tests import tiny

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% for part in m['content'] %}"
    "{% if part['type'] == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    """The published model, with its widths divided by `narrower` and its depths by `shallower`.

    The vocabulary is divided by both, which keeps the head's share of the weights. Heads keep their size.
    """

    family: str
    narrower: int = 1
    shallower: int = 1

    @property
    def name(self):
        published = {"qwen2_5_vl": "Qwen2.5-VL-3B", "qwen3_5": "Qwen3.5-4B"}[self.family]
        reduced = f" at 1/{self.narrower} width and 1/{self.shallower} depth"
        return published + (reduced if self.narrower * self.shallower > 1 else "")

    @property
    def patch(self):
        return 14 if self.family == "qwen2_5_vl" else 16

    def wide(self, size):
        return max(1, size // self.narrower)

    def deep(self, layers):
        return max(1, layers // self.shallower)


def _qwen2_5_vl(shape):
    text = {
        "vocab_size": shape.deep(shape.wide(151_936)),
        "hidden_size": shape.wide(2048),
        "intermediate_size": shape.wide(11_008),
        "num_hidden_layers": shape.deep(36),
        "num_attention_heads": shape.wide(16),
        "num_key_value_heads": shape.wide(2),
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    }
    depth = shape.deep(32)
    vision = {"depth": depth, "hidden_size": shape.wide(1280), "intermediate_size": shape.wide(3420)}
    return text, vision | {"fullatt_block_indexes": list(range(depth - 1, -1, -8)), "window_size": 112}


def _qwen3_5(shape):
    layer_types = ["linear_attention"] * 3 + ["full_attention"]
    text = {
        "vocab_size": shape.deep(shape.wide(248_320)),
        "hidden_size": shape.wide(2560),
        "intermediate_size": shape.wide(9216),
        "num_hidden_layers": 4 * shape.deep(8),
        "layer_types": layer_types * shape.deep(8),
        "num_attention_heads": shape.wide(16),
        "num_key_value_heads": shape.wide(4),
        "head_dim": 256,
        "linear_num_key_heads": shape.wide(16),
        "linear_num_value_heads": shape.wide(32),
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
        },
    }
    return text, {"depth": shape.deep(24), "hidden_size": shape.wide(1024), "intermediate_size": shape.wide(4096)}


def _sizes(shape):
    return (_qwen2_5_vl if shape.family == "qwen2_5_vl" else _qwen3_5)(shape)


def make_processor(shape):
    """Text takes one token for each byte. The rest of the vocabulary can be sampled, and reads as numbers."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    small = make_tokenizer([])
    pieces += [f"#{number}" for number in range(_sizes(shape)[0]["vocab_size"] - len(small))]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(small.get_added_vocab()))
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=small.eos_token, pad_token=small.pad_token, padding_side="left"
    )
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 10**7}, patch_size=shape.patch)
    if shape.family == "qwen2_5_vl":
        return hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=_TEMPLATE)
    return hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor(), chat_template=_TEMPLATE)


def make_config(shape, processor):
    tokenizer = processor.tokenizer
    text, vision = _sizes(shape)
    text |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    vision |= {"num_heads": shape.wide(16), "patch_size": shape.patch, "out_hidden_size": text["hidden_size"]}
    return hf.AutoConfig.for_model(
        shape.family, text_config=text, vision_config=vision, tie_word_embeddings=True, **token_settings(tokenizer)
    )


def make_model(shape, processor, device, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    with device:
        return hf.AutoModelForImageTextToText.from_config(make_config(shape, processor), dtype=dtype)


def prompt_settings(shape, image_tokens):
    return {"instruction": "", "max_pixels": image_tokens * (2 * shape.patch) ** 2}


def make_encoder(shape, processor, image_tokens):
    config = make_config(shape, processor)
    return PromptEncoder(processor, config, PromptSettings(**prompt_settings(shape, image_tokens)))


def make_row(shape, processor, prompt_tokens, image_tokens, crop_tokens=64):
    """A square image, a square box in it, and a question that brings the prompt to `prompt_tokens`."""
    side, crop_side = (round(tokens**0.5) * 2 * shape.patch for tokens in (image_tokens, crop_tokens))
    image = tiny.noise(side, side)
    shortest = len(make_encoder(shape, processor, image_tokens).encode(Row("?", (image,))).segment.token_ids)
    return Row("x" * (prompt_tokens - shortest) + "?", (image,), boxes=((0, 0, crop_side, crop_side),))
