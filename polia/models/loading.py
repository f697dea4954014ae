"""Loads a model and its processor, and readies the model for training."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedModel

from ..errors import PoliaError
from ..settings.paths import refuse_missing_model
from . import adapters, quantization
from .families import can_pack, family_of
from .fingerprint import files_digest
from .sharding import run_gathered

_HOST = torch.device("cpu")


@contextmanager
def _loading(name: str | Path) -> Iterator[str]:
    try:
        refuse_missing_model(name)
        yield str(Path(name).expanduser())
    except PoliaError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        cause, path = str(error).strip().splitlines()[0], Path(name).expanduser()
        if not path.is_dir():
            cause = (
                "it is a file; give its folder" if path.exists() else f"there is no such folder. As a hub id: {cause}"
            )
        raise PoliaError(f"model {name} cannot be loaded: {cause}") from error


def base_model_of(name: str | Path) -> str | None:
    """For an adapter, the model that it goes on."""
    with _loading(name) as path:
        base = adapters.base_of(path)
    if base == "" or (base and Path(base).is_absolute() and not Path(base).is_dir()):
        raise PoliaError(
            f"{name} is an adapter whose base model is missing ({base or 'none is named'}); set "
            "base_model_name_or_path in its adapter_config.json"
        )
    return base


def load_config(name: str | Path) -> Any:
    base = base_model_of(name)
    with _loading(name) as path:
        if base is None:
            return AutoConfig.from_pretrained(path)
        config = load_config(base)
        # An adapter from another tool has neither prompt settings nor a processor, and takes its base's.
        if notes := adapters.saved_notes(path):
            config.polia, config.name_or_path = notes["prompt"], path
        return config


def saved_prompt(folder: Path) -> dict[str, Any]:
    notes = adapters.saved_notes(folder)
    return notes["prompt"] if notes else getattr(load_config(folder), "polia", {})


def config_and_processor(model: str | Path | PreTrainedModel, processor: Any = None) -> tuple[Any, Any]:
    """All that is needed to check data, without loading any weights."""
    config = load_config(model) if isinstance(model, str | Path) else model.config
    if processor is not None:
        return config, processor
    if not config.name_or_path:
        raise PoliaError(f"{type(model).__name__} was not loaded from a folder or the hub, so pass its processor too")
    with _loading(config.name_or_path) as path:
        return config, AutoProcessor.from_pretrained(path)


def trained_with_vzero(name: str | Path, config: Any) -> bool:
    if method := getattr(config, "polia", {}).get("method"):
        return method == "vzero"
    # Older folders tell only by the class of their pickled settings, which is searched for and never unpickled.
    settings = Path(name).expanduser() / "training_args.bin"
    return settings.is_file() and b"VZeroConfig" in settings.read_bytes()


def weights_digest(name: str | Path, bits: int | None = None) -> str:
    """An adapter's takes in its base model's."""
    base = base_model_of(name)
    return files_digest(name) + (f" on {weights_digest(base)}" if base else "") + (f" in {bits} bits" if bits else "")


def planned_bits(name: str | Path | PreTrainedModel, config: Any, bits: int | None = None) -> int | None:
    """What `load_model` will give. An adapter that was trained on quantised weights gets those again."""
    notes = isinstance(name, str | Path) and base_model_of(name) and adapters.saved_notes(Path(name).expanduser())
    return bits or quantization.bits_of(config) or (notes or {}).get("bits")


def load_model(
    name: str | Path | PreTrainedModel,
    dtype: torch.dtype = torch.float32,
    bits: int | None = None,
    device: torch.device = _HOST,
    *,
    dequantize: bool = False,
) -> PreTrainedModel:
    """With its family's patches. A loaded model keeps its dtype, and only a quantised one is put on `device`.

    An adapter is merged into its base model. On a quantised base it stays apart, unless that is to `dequantize`.
    """
    if not isinstance(name, str | Path):
        check_head(name)
        if bits not in (None, quantization.bits_of(name.config)):
            raise PoliaError(f"a model is quantised to {bits} bits as it loads, so pass its folder or hub id")
        return patch_model(name)
    base, config = base_model_of(name), load_config(name)
    with _loading(name) as path:
        if base is None:
            options = {"dtype": dtype, "use_kernels": False} | quantization.loading_options(config, bits, device)
            model, found = AutoModelForImageTextToText.from_pretrained(
                path, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
            # transformers would fill these with random numbers.
            if lacking := sorted([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]):
                raise PoliaError(f"{name} lacks {lacking[0]}, or has it in another shape ({len(lacking)} in all)")
            return patch_model(quantization.store_in(model, dtype) if "device_map" in options else model)
        model = load_model(base, dtype, planned_bits(name, config, bits), device)
        model = patch_model(adapters.load_onto(model, path, dequantize=dequantize))
    model.config.polia, model.config.name_or_path = getattr(config, "polia", {}), config.name_or_path
    return model


def patch_model(model: PreTrainedModel) -> PreTrainedModel:
    # With the hub's kernels on, as newer transformers loads a model, each train() and eval() would undo the patches.
    model.use_kernels = False
    for patch in family_of(model.config).patches if can_pack(model.config) else ():
        patch(model)
    return model


def prepare_for_training(model: PreTrainedModel, dtype: torch.dtype = torch.float32, *, freeze_vision: bool) -> None:
    if adapters.has_adapters(model):
        raise PoliaError("the model already has adapters; pass it without them, and set lora_rank")
    quantization.store_in(model, dtype)
    if dtype == torch.float32 and not quantization.bits_of(model.config):
        model.float()  # its buffers too
    # With dropout, the policy that is trained would not be the one that was sampled.
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("attention_dropout", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    if freeze_vision:
        tower = model.get_encoder(modality="image")
        if tower is model or tower is model.base_model:
            raise PoliaError(f"freeze_vision: no vision tower was found in {type(model).__name__}")
        tower.requires_grad_(False)
    check_head(model)


def check_head(model: PreTrainedModel) -> None:
    """The fused loss stands in for the head, so the head must do no more than a linear map."""
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
        raise PoliaError(f"{type(model).__name__} is not a decoder-only transformers model")
    if type(head := model.get_output_embeddings()) is not nn.Linear:
        raise PoliaError(
            f"the output head is a {type(head).__name__}, not a plain linear layer; the fused loss would "
            "bypass it, so an adapter on it would never train"
        )


@torch.no_grad()
def check_logits(model: PreTrainedModel) -> None:
    """Nor may anything follow the head. This runs the model, so it must be on its device."""
    inputs = {"input_ids": torch.arange(4, device=model.device)[None], "use_cache": False}
    own = model(**inputs).logits.float()
    linear = run_gathered(model, lambda: model.get_output_embeddings()(model.base_model(**inputs)[0])).float()
    if own.shape != linear.shape or not torch.allclose(own, linear, rtol=1e-3, atol=1e-3):
        raise PoliaError(
            f"{model.config.model_type} scales or caps its logits after the head, which the fused loss does not do"
        )


def frozen_copy(model: PreTrainedModel, compute_dtype: torch.dtype) -> PreTrainedModel:
    """A copy that gives the same log-probs under autocast, in about half the memory."""
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    narrow_frozen_layers(frozen, compute_dtype)
    return frozen


def narrow_frozen_layers(model: PreTrainedModel, compute_dtype: torch.dtype) -> None:
    """Stores frozen linear layers in `compute_dtype`, to which autocast would round them anyway."""
    embedding = model.get_input_embeddings().weight
    for module in model.modules():
        if type(module) is nn.Linear and module.weight is not embedding and not module.weight.requires_grad:
            module.to(compute_dtype)
