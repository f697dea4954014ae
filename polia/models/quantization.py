"""4-bit and 8-bit decoder layers, through bitsandbytes. The embeddings, lm_head and vision tower stay as they are."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from ..errors import PoliaError


def _saved(config: PreTrainedConfig) -> dict[str, Any]:
    saved = getattr(config, "quantization_config", None) or {}
    return saved if isinstance(saved, dict) else saved.to_dict()


def bits_of(config: PreTrainedConfig) -> int | None:
    """Of a model that is quantised already."""
    if not (saved := _saved(config)):
        return None
    return 4 if saved.get("load_in_4bit") else saved.get("bits", 8)


def check_trainable(config: PreTrainedConfig) -> None:
    if (saved := _saved(config)) and not (saved.get("load_in_4bit") or saved.get("load_in_8bit")):
        raise PoliaError(
            f"{config.name_or_path} is quantised with {saved.get('quant_method')}, and only bitsandbytes' layers can "
            "be trained here; take the original model, and set load_in_4bit"
        )


def hollow_model(config: PreTrainedConfig) -> PreTrainedModel:
    """With shapes and no values."""
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(type(config).from_dict(config.to_dict()))


def loading_options(config: PreTrainedConfig, bits: int | None, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`. A quantised model goes straight to `device`, one weight at a time."""
    if own := bits_of(config):
        if bits not in (None, own):
            raise PoliaError(f"{config.name_or_path} is quantised to {own} bits already, so it cannot have {bits}")
        return {"device_map": {"": device}}
    if not bits:
        return {}
    if find_spec("bitsandbytes") is None:
        raise PoliaError(f'{bits}-bit weights need bitsandbytes: pip install -e ".[lowbit]"')
    model = hollow_model(config)
    inside = set(model.get_decoder().layers.modules())
    skipped = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer not in inside]
    options = BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True},
        bnb_4bit_quant_type="nf4",
        llm_int8_skip_modules=skipped,
        llm_int8_threshold=0.0,  # to set outliers apart, each layer would wait for the GPU
    )
    # Always from bf16, so that a CPU and a GPU quantise the same numbers.
    return {"device_map": {"": device}, "quantization_config": options, "dtype": torch.bfloat16}


def store_in(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Converts the weights that are not quantised. `Module.to` would round the rotary frequencies too."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.element_size() > 1:
            weight.data = weight.data.to(dtype)
    for layer in model.modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            state.dtype = dtype
            # With the last, some CPUs repack a weight for inference, after which it has no backward.
            vars(layer).update(compute_dtype=dtype, compute_type_is_set=True, support_avx512bf16_for_cpu=False)
    return model


def dequantized(model: PreTrainedModel) -> PreTrainedModel:
    """A new model, since the old one would still be saved, and adapted, as if it were quantised."""
    weights, name = model.dequantize(model.dtype).state_dict(), model.name_or_path
    config = type(model.config).from_dict(model.config.to_dict())
    whole = type(model).from_pretrained(None, config=config, state_dict=weights, dtype=model.dtype, use_kernels=False)
    whole.name_or_path, whole.config.name_or_path, whole.generation_config = name, name, model.generation_config
    return whole
