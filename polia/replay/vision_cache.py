"""Runs a frozen vision tower once for each image, whichever model or phase asks."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from polia_kernels.head import compute_dtype

from ..models.families import family_of
from ..models.fingerprint import fingerprint
from ..segments import Images, Segment

_Entry = tuple[type, dict[str, Tensor | list[Tensor]]]  # the output's class and fields


class VisionCache:
    """The tower's outputs, in host memory, by its weights and the scaled pixels. The least recently used go first."""

    def __init__(self, limit: float) -> None:
        self._limit, self.size = limit, 0  # bytes
        self._entries: OrderedDict[Hashable, tuple[_Entry, int]] = OrderedDict()

    def __deepcopy__(self, _: Any) -> "VisionCache":
        return self  # so that the reference model and a self-teacher share it

    def get(self, model: PreTrainedModel, tower: nn.Module, weights: Hashable, images: Images) -> _Entry:
        key = weights, images.digest
        if key not in self._entries:
            self._entries[key] = _encode(model, tower, images)
            self.size += self._entries[key][1]
        self._entries.move_to_end(key)
        entry, _ = self._entries[key]
        while self.size > self._limit:
            self.size -= self._entries.popitem(last=False)[1][1]
        return entry


def attach_vision_cache(model: PreTrainedModel, gigabytes: float) -> None:
    """Copies of the model that are made after this share the cache."""
    model.vision_cache = VisionCache(gigabytes * 1e9) if gigabytes and family_of(model.config).vision_outputs else None


@contextmanager
def cached_vision(model: PreTrainedModel, segments: Iterable[Segment]) -> Iterator[None]:
    """Within it, the tower returns its outputs for these segments' images, in this order, and does not run."""
    cache, images = getattr(model, "vision_cache", None), [segment.images for segment in segments if segment.images]
    tower: Any = cache and images and model.get_encoder(modality="image")
    if not cache or not tower or "forward" in vars(tower) or any(x.requires_grad for x in tower.parameters()):
        yield
        return
    # In the compute type, a frozen copy's weights equal those of the model that it was made from.
    precision = compute_dtype(next(tower.parameters()))
    weights = precision, fingerprint(tower, precision)
    kinds, outputs = zip(*(cache.get(model, tower, weights, own) for own in images), strict=True)
    joined = {name: _join([output[name] for output in outputs], model.device) for name in outputs[0]}
    vars(tower)["forward"] = lambda *_, **__: kinds[0](**joined)
    try:
        yield
    finally:
        del tower.forward


@torch.no_grad()
def _encode(model: PreTrainedModel, tower: nn.Module, images: Images) -> tuple[_Entry, int]:
    """One segment at a time: rounding then depends on no neighbour, so an empty cache gives a full one's result."""
    wanted, seen = family_of(model.config).vision_outputs, []
    # The fields are taken at once, since the model goes on to overwrite some of them.
    with tower.register_forward_hook(lambda _, __, output: seen.append((type(output), dict(output)))):
        model.base_model.get_image_features(**{name: tensor.to(model.device) for name, tensor in images.items()})
    ((kind, fields),) = seen
    kept = {name: _join([fields[name]], torch.device("cpu")) for name in wanted if name in fields}
    return (kind, kept), sum(x.nbytes for part in kept.values() for x in (part if isinstance(part, list) else [part]))


def _join(parts: list[Any], device: torch.device) -> Any:
    """Tensors, or lists with one for each of several layers."""
    if isinstance(parts[0], Tensor):
        return torch.cat([part.to(device) for part in parts])
    return [_join(list(layer), device) for layer in zip(*parts, strict=True)]
