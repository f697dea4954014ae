"""Picks the rollout back end."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import PoliaError
from ..models.families import family_of
from ..models.sharding import UnshardedCopy
from .interface import RolloutBackend
from .transformers_backend import TransformersRollout

logger = logging.getLogger(__name__)

BackendName = Literal["auto", "vllm", "transformers"]


def choose_backend(asked: str, config: PreTrainedConfig, device: torch.device) -> str:
    if asked not in get_args(BackendName):
        raise PoliaError(f"rollout must be one of {', '.join(get_args(BackendName))}, not {asked!r}")
    installed = find_spec("vllm") is not None
    if asked == "vllm" and not installed:
        raise PoliaError('rollout is vllm, which is not installed: pip install -e ".[vllm]"')
    fits = installed and device.type == "cuda" and family_of(config).in_vllm
    chosen = asked if asked != "auto" else "vllm" if fits else "transformers"
    logger.info("Rollout back end: %s.", chosen)
    return chosen


class TransformersSampler:
    """Samples from the model itself or, if that is sharded, from a whole copy, so that ranks need not keep step."""

    batch_size = 16

    def __init__(self, model: PreTrainedModel | UnshardedCopy) -> None:
        self._source = model if isinstance(model, UnshardedCopy) else TransformersRollout(model)

    @contextmanager
    def awake(self) -> Iterator[RolloutBackend]:
        if isinstance(self._source, UnshardedCopy):
            with self._source.filled() as model:
                yield TransformersRollout(model)
        else:
            yield self._source
