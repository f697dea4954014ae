"""Models of the real classes with random weights, and rows of an exact length for them."""

from dataclasses import astuple, dataclass

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from polia import Row
from polia.demo.model import make_tokenizer, token_settings
from polia.models.prompts import PromptEncoder, PromptSettings
from tests import tiny
from tests.published import SIZES, published_config

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% for part in m['content'] %}"
    "{% if part['type'] == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


QWEN2_5_3B, QWEN3_5_4B = "Qwen/Qwen2.5-VL-3B-Instruct", "Qwen/Qwen3.5-4B"


@dataclass(frozen=True)
class Shape:
    """The arguments of `published_config`."""

    model: str
    narrower: int = 1
    shallower: int = 1

    @property
    def family(self):
        return SIZES[self.model][0]

    @property
    def name(self):
        reduced = f" at 1/{self.narrower} width and 1/{self.shallower} depth"
        return self.model.split("/")[1].removesuffix("-Instruct") + reduced * (self.narrower * self.shallower > 1)

    @property
    def patch(self):
        return 14 if self.family == "qwen2_5_vl" else 16


def make_processor(shape):
    """Text takes one token for each byte. The rest of the vocabulary can be sampled, and reads as numbers."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    small = make_tokenizer([])
    pieces += [f"#{number}" for number in range(published_config(*astuple(shape)).text_config.vocab_size - len(small))]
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
    text = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return published_config(*astuple(shape), text, **token_settings(tokenizer))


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
