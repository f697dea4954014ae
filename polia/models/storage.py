"""Saves and restores the weights of a model in training: whole or sharded, with adapters or without."""

import shutil
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from ..errors import DivergedError, PoliaError
from . import adapters
from .loading import load_model
from .sharding import full_tensor, placed_like
from .source import Source


def _stored_state(model: PreTrainedModel) -> dict[str, Tensor]:
    """Tied weights go by their first name only."""
    first_names = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    state = dict(sorted(first_names.values()))
    return {name: state[name] for name in state if ".lora_" in name} if adapters.has_adapters(model) else state


def gather_weights(model: PreTrainedModel, *, keep: bool) -> dict[str, Tensor]:
    """In host memory, on the rank that is to `keep` them. Every rank must call this."""
    state: dict[str, Tensor] = {}
    for name, tensor in _stored_state(model).items():
        gathered = full_tensor(tensor)
        if gathered.is_floating_point() and not gathered.isfinite().all():
            raise DivergedError(f"training diverged: {name} is not finite; lower learning_rate")
        if keep:
            state[name] = gathered.cpu()
    return state


def write_weights(model: PreTrainedModel, state: dict[str, Tensor], folder: Path, source: Source) -> None:
    if adapters.has_adapters(model):
        adapters.save_adapters(model, state, folder)
    else:
        model.should_save_on_this_rank = bool  # by itself it writes nothing on any rank but the first
        model.save_pretrained(folder, state_dict=state | source.weights)
        del model.should_save_on_this_rank
        source.complete_config(folder)
    for path in folder.glob("*.safetensors"):  # safetensors ignores the umask
        shutil.copymode(next(folder.glob("*config.json")), path)


def restore_weights(model: PreTrainedModel, folder: str | Path) -> None:
    """Trainer's own loader skips weights that were saved under other names: for Qwen2.5-VL, nearly all."""
    own = _stored_state(model)
    if adapters.has_adapters(model):
        saved = adapters.read_adapters(model, Path(folder))
    elif adapters.base_of(folder) is not None:
        raise PoliaError(f"{folder} holds an adapter; resume it with the lora_rank that it was trained with")
    else:
        saved = _stored_state(load_model(folder))
    shapes = [{name: tensor.shape for name, tensor in state.items()} for state in (own, saved)]
    if differing := sorted(name for name in own | saved if shapes[0].get(name) != shapes[1].get(name)):
        raise PoliaError(f"{folder} is a checkpoint of another model or other lora_targets: {differing[0]} differs")
    for name, tensor in own.items():
        tensor.detach().copy_(placed_like(tensor, saved[name]))
