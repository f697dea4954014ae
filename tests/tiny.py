"""Small random models of the real classes, with processors, and rows to feed them. Nothing is downloaded."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image

from polia.data.rows import Row
from polia.demo.model import make_tokenizer, token_settings
from polia.models.loading import patch_model
from polia.models.prompts import PromptEncoder, PromptSettings

PACKED = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3", "smolvlm"]
PACKED += ["qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "internvl"]
PLAIN = ["llava"]
_TEMPLATES = {"qwen2_vl": "qwen2_5_vl", "qwen2_5_vl": "qwen2_5_vl", "qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5_think"}
PADDING_ROWS = 5  # the head is wider than the tokenizer, as in real checkpoints


def real_template(name):
    """A released model's chat template, from the copies that TRL ships."""
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _template(image):
    return (
        "{% for m in messages %}<|im_start|>{% for part in m['content'] %}"
        "{% if part['type'] == 'image' %}" + image + "{% else %}{{ part['text'] }}{% endif %}"
        "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>A:{% endif %}"
    )


def _text(tokenizer, **extra):
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "initializer_range": 0.15,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    } | extra


def _qwen(family, tokenizer):
    older = family.startswith("qwen2")
    patch = 14 if older else 16
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 10**7}, patch_size=patch)
    kind = {"qwen2_vl": hf.Qwen2VLProcessor, "qwen2_5_vl": hf.Qwen2_5_VLProcessor}.get(family, hf.Qwen3VLProcessor)
    videos = hf.Qwen2VLVideoProcessor() if older else hf.Qwen3VLVideoProcessor()
    processor = kind(images, tokenizer, videos, chat_template=_template("<|vision_start|><|image_pad|><|vision_end|>"))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    rope |= {} if older else {"mrope_interleaved": True}  # as in released configs; only vLLM reads it
    text = {"rope_parameters": rope} | ({} if older else {"head_dim": 16})
    vision = {"depth": 2, "num_heads": 2, "patch_size": patch}
    if family == "qwen2_vl":
        vision |= {"embed_dim": 16, "hidden_size": 32}
    else:
        vision |= {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
    if family == "qwen2_5_vl":
        vision |= {"fullatt_block_indexes": [1], "window_size": 56}
    if family.endswith("moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        text |= {"shared_expert_intermediate_size": 16} if family == "qwen3_5_moe" else {}
    if family.startswith("qwen3_vl"):
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    if family.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = 1.0
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    settings = {"text_config": _text(tokenizer, **text), "vision_config": vision} | token_settings(tokenizer)
    return hf.AutoConfig.for_model(family, **settings), processor


def _llama_based(family, tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>", "<fake_token_around_image>", "<global-img>"]})
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 8}
    if family == "llava":
        images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
        processor = hf.LlavaProcessor(
            images, tokenizer, 8, "default", _template("<image>"), num_additional_image_tokens=1
        )
        settings = {"vision_feature_layer": -1}
    else:
        images = hf.Idefics3ImageProcessor(max_image_size={"longest_edge": 32})
        processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
        settings = {"scale_factor": 2, "pad_token_id": tokenizer.pad_token_id}
    settings |= {"text_config": _text(tokenizer, model_type="llama"), "vision_config": vision}
    return hf.AutoConfig.for_model(
        family, image_token_id=tokenizer.convert_tokens_to_ids("<image>"), **settings
    ), processor


def _internvl(family, tokenizer):
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer,
        eos_token=tokenizer.eos_token,
        pad_token=tokenizer.pad_token,
        extra_special_tokens=marks | {"video_token": "<video>"},
    )
    images = hf.GotOcr2ImageProcessor(size={"height": 32, "width": 32}, max_patches=3)
    processor = hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(), 4, _template("<IMG_CONTEXT>"))
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = {"vision_config": vision | {"image_size": 32, "patch_size": 8}, "image_seq_length": 4}
    settings |= {
        "text_config": _text(tokenizer, model_type="qwen2"),
        "image_token_id": tokenizer.context_image_token_id,
    }
    return hf.AutoConfig.for_model(family, **settings), processor


def _widen(text):
    """To the smallest heads that vLLM's kernels take."""
    text.update({"num_attention_heads": 1, "head_dim": 32})
    if "mrope_section" in text.rope_parameters:
        text.rope_parameters["mrope_section"] = [6, 5, 5]
    if hasattr(text, "linear_key_head_dim"):
        text.update({"linear_key_head_dim": 128, "linear_value_head_dim": 128})


def make_model(
    family="qwen2_5_vl", device="cpu", words=(), seed=0, padding=PADDING_ROWS, *, wide=False, tied=False, real=True
):
    """With `real`, a Qwen has its released chat template. That needs TRL, beside which verl does not run."""
    torch.manual_seed(seed)
    build = _qwen if family.startswith("qwen") else _internvl if family == "internvl" else _llama_based
    config, processor = build(family, make_tokenizer(list(words)))
    if real and family in _TEMPLATES:
        processor.chat_template = real_template(_TEMPLATES[family])
    config.text_config.vocab_size += padding
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = tied
    if wide:
        _widen(config.text_config)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-5, -2)  # a slow decay, so that a wrong recurrent state would show
    return model.to(device), processor


def patched_model(*arguments, **options):
    """As loading leaves it, for a test that uses no trainer."""
    model, processor = make_model(*arguments, **options)
    return patch_model(model), processor


def prompt_settings(family):
    small = {"max_pixels": 96 * 96 if "qwen" in family else 64 * 64}
    return {"instruction": "Look."} | {"llava": {"box_frame": "fractions"}, "internvl": {}}.get(family, small)


def make_encoder(model, processor, **settings):
    settings = prompt_settings(model.config.model_type) | settings
    return PromptEncoder(processor, model.config, PromptSettings(**settings))


def encode_all(encoder, rows):
    return [encoder.encode(row) for row in rows]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(width * height).integers(256, size=(height, width, 3), dtype=np.uint8))


def mixed_rows():
    """One image, none, and two."""
    return [
        Row("What is this?", (noise(120, 70),)),
        Row("No picture, but a longer question?"),
        Row("Same?", (noise(60, 90), noise(64, 64))),
    ]


def plain_logits(model, segments, completion):
    """One sequence through the model's own forward and head: the reference for replay and rollout."""
    completion = torch.as_tensor(completion)
    inputs = {"input_ids": torch.cat([*(segment.token_ids for segment in segments), completion])[None]}
    pictured = [segment for segment in segments if segment.images]
    for name in pictured[0].images if pictured else ():
        axis = int(model.config.model_type in ("idefics3", "smolvlm"))
        inputs[name] = torch.cat([segment.images[name] for segment in pictured], axis)
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == model.config.image_token_id).int()
    model.base_model.rope_deltas = None
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    return model(**inputs, use_cache=False, logits_to_keep=len(completion) + 1).logits[0, :-1].float()


def plain_logprobs(model, segments, completion, temperature=1.0, excluded_ids=None):
    logits = plain_logits(model, segments, completion) / temperature
    if excluded_ids:
        logits = logits.index_fill(1, torch.tensor(excluded_ids, device=model.device), -torch.inf)
    return logits.log_softmax(-1).gather(1, torch.as_tensor(completion, device=model.device)[:, None])[:, 0]


def flat_gradient(model):
    """All gradients as one vector. Clears them."""
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    model.zero_grad()
    return torch.cat([part.flatten() for part in parts])
