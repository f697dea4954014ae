"""LoRA through peft. The adapters sit inside the model, which stays a plain transformers model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model_state_dict, inject_adapter_in_model
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import cached_file, find_adapter_config_file

from ..errors import PoliaError
from .fingerprint import fingerprint
from .quantization import bits_of, dequantized
from .sharding import full_tensor

_NAME = "default"
_PREFIX = "base_model.model."  # of every key in peft's files
# An adapter folder cannot have a config.json, or transformers would look for whole weights in it.
_NOTES_FILE = "polia.json"


def add_adapters(
    model: PreTrainedModel, rank: int, alpha: float, targets: Sequence[str] | None, *, freeze_vision: bool = False
) -> None:
    """On each trained linear layer but the head, or on those whose names end in one of `targets`."""
    head, is_quantized = model.get_output_embeddings(), bits_of(model.config)
    # A quantised layer never needs a gradient, so it cannot tell whether it is frozen.
    frozen = set(model.get_encoder(modality="image").modules() if freeze_vision else ())
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and module is not head
        and (module.weight.requires_grad if type(module) is nn.Linear else is_quantized and module not in frozen)
    ]
    if targets:
        chosen = {target: [name for name in names if f".{name}".endswith(f".{target}")] for target in targets}
        if unknown := [target for target, found in chosen.items() if not found]:
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise PoliaError(f"lora_targets: {unknown[0]} is not a layer that can take an adapter; there are {choices}")
        names = [name for found in chosen.values() for name in found]
    source = Path(model.config.name_or_path)
    model.base_fingerprint = fingerprint(model, torch.bfloat16)
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=names)
    if is_quantized:  # Trainer takes a quantised model only if its adapters came this way
        model.add_adapter(config, _NAME)
        config = model.peft_config[_NAME]
    else:
        inject_adapter_in_model(config, model, _NAME)
    config.base_model_name_or_path = (
        str(source.resolve()) if source.name and source.is_dir() else model.config.name_or_path
    )
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # autocast would only undo that copy
            for part in (module.lora_A, module.lora_B):
                part.float()  # peft gives them the base's type, in which small steps are lost


def has_adapters(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def adapters_off(model: PreTrainedModel) -> AbstractContextManager[None]:
    """peft's own switch also changes which weights need gradients, which FSDP and DDP must not see."""
    return rescale_adapter_scale(model, 0.0)


def merged_weights(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Every weight and stored buffer of the model with no adapters that equals this one, whole and one at a time.

    The model is left as it is: merging in place and back would wear its weights.
    """
    for name, tensor in model.state_dict().items():
        owner, found, rest = name.partition(".base_layer.")
        if found and rest == "weight":
            layer = model.get_submodule(owner)
            down, up = full_tensor(layer.lora_A[_NAME].weight), full_tensor(layer.lora_B[_NAME].weight)
            with torch.autocast(down.device.type, enabled=False):
                merged = torch.addmm(full_tensor(tensor).float(), up, down, alpha=layer.scaling[_NAME])
            yield f"{owner}.{rest}", merged
        elif ".lora_" not in name:
            yield name.replace(".base_layer.", "."), full_tensor(tensor)


def save_adapters(model: PreTrainedModel, state: Mapping[str, Tensor], folder: Path) -> None:
    model.peft_config[_NAME].save_pretrained(folder)
    weights = get_peft_model_state_dict(model, state, _NAME, save_embedding_layers=False)
    save_file({_PREFIX + name: value for name, value in weights.items()}, folder / SAFETENSORS_WEIGHTS_NAME)
    notes = {"prompt": getattr(model.config, "polia", {}), "base": model.base_fingerprint}
    notes |= {"bits": bits} if (bits := bits_of(model.config)) else {}
    (folder / _NOTES_FILE).write_text(json.dumps(notes), encoding="utf-8")


def read_adapters(model: PreTrainedModel, folder: Path) -> dict[str, Tensor]:
    """What `save_adapters` wrote, under the model's own names."""
    if base_of(folder) is None:
        raise PoliaError(f"{folder} holds no adapter; it was trained without lora_rank")
    saved, own = PeftConfig.from_pretrained(str(folder)), model.peft_config[_NAME]
    if (saved.r, saved.lora_alpha) != (own.r, own.lora_alpha):
        raise PoliaError(f"{folder} was trained with lora_rank {saved.r} and lora_alpha {saved.lora_alpha}")
    weights = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    return {
        name.removeprefix(_PREFIX).removesuffix("weight") + f"{_NAME}.weight": value for name, value in weights.items()
    }


def base_of(name: str | Path) -> str | None:
    """The model that an adapter was trained on; None for anything but an adapter."""
    path = find_adapter_config_file(str(name))
    return None if path is None else PeftConfig.from_json_file(path).get("base_model_name_or_path") or ""


def saved_notes(name: str | Path) -> dict[str, Any] | None:
    """The prompt settings and the base model's fingerprint. An adapter from another tool has none."""
    path = cached_file(str(name), _NOTES_FILE, _raise_exceptions_for_missing_entries=False)
    return None if path is None else json.loads(Path(path).read_text(encoding="utf-8"))


def load_onto(base: PreTrainedModel, name: str | Path, *, dequantize: bool) -> PreTrainedModel:
    """Merges the adapter, unless the base stays quantised: rounding the sum again would lose the update."""
    notes = saved_notes(name)
    # fp16 rounds the weights in another way than the fingerprint does, and so do other bits than training had.
    is_comparable = notes and base.dtype != torch.float16 and notes.get("bits") == bits_of(base.config)
    if notes and is_comparable and notes["base"] != fingerprint(base, torch.bfloat16):
        raise PoliaError(
            f"{name} was trained on other weights than those in {base.name_or_path}; name the right ones as "
            "base_model_name_or_path in its adapter_config.json"
        )
    if dequantize and bits_of(base.config):
        base = dequantized(base)
    adapted = PeftModel.from_pretrained(base, str(name), torch_device="cpu")
    # Only this call tells what did not load.
    renamed = getattr(base, "_checkpoint_conversion_mapping", {})
    found = adapted.load_adapter(str(name), _NAME, torch_device="cpu", key_mapping=renamed)
    if unmatched := [*sorted(found.unexpected_keys), *sorted(found.missing_keys)]:
        raise PoliaError(
            f"{name} does not fit {base.name_or_path}: {len(unmatched)} keys differ, the first being {unmatched[0]}"
        )
    if bits_of(base.config):
        return base
    merged = adapted.merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged.requires_grad_()
