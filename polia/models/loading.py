"""Loads a model and its processor, and readies the model for training."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedModel

from ..errors import PoliaError


def _load(loader: Any, name: str | Path, **options: Any) -> Any:
    try:
        return loader.from_pretrained(str(Path(name).expanduser()), **options)
    except (OSError, ValueError) as error:
        raise PoliaError(f"model {name} cannot be loaded: {str(error).strip().splitlines()[0]}") from error


def config_and_processor(model: str | Path | PreTrainedModel, processor: Any = None) -> tuple[Any, Any]:
    """All that is needed to check data, without loading any weights."""
    config = _load(AutoConfig, model) if isinstance(model, str | Path) else model.config
    if processor is None and not config.name_or_path:
        raise PoliaError(f"{type(model).__name__} was not loaded from a folder or the hub, so pass its processor too")
    return config, processor or _load(AutoProcessor, config.name_or_path)


def load_model(name: str | Path, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    return _load(AutoModelForImageTextToText, name, dtype=dtype)


def prepare_for_training(model: PreTrainedModel, *, freeze_vision: bool) -> None:
    # At these learning rates most updates are smaller than a bf16 weight can record.
    model.float()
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
    head = model.get_output_embeddings()
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
        raise PoliaError(f"{type(model).__name__} is not a decoder-only transformers model")
    if type(head) is not nn.Linear:
        raise PoliaError(
            f"the output head is a {type(head).__name__}, not a plain linear layer; the fused loss would "
            "bypass it, so an adapter on it would never train"
        )
    token_ids = torch.arange(4, device=model.device)[None]
    with torch.no_grad():
        own = model(input_ids=token_ids, use_cache=False).logits
        linear = head(model.base_model(input_ids=token_ids, use_cache=False).last_hidden_state)
    if own.shape != linear.shape or not torch.allclose(own.float(), linear.float(), rtol=1e-3, atol=1e-3):
        raise PoliaError(
            f"{type(model).__name__} scales or caps its logits after the head, which the fused loss does not do"
        )


def frozen_copy(model: PreTrainedModel, compute_dtype: torch.dtype) -> PreTrainedModel:
    """A copy that gives the same log-probs under autocast, in about half the memory.

    Only linear layers are stored in `compute_dtype`: autocast would round those anyway.
    """
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    embedding = frozen.get_input_embeddings().weight
    for module in frozen.modules():
        if isinstance(module, nn.Linear) and module.weight is not embedding:
            module.to(compute_dtype)
    return frozen
