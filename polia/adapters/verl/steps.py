"""What both methods' trainers share: verl's synchronous trainer, with a view of each step's whole groups."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import transfer_queue
from tensordict import TensorDict
from torch import Tensor
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.workers.utils.padding import response_to_nested

from ...errors import PoliaError


class GroupTrainer(PPOTrainerSync):
    """A `batch` here is verl's `KVBatchMeta`: the keys of a whole step's rollouts, before it is split over ranks."""

    def __init__(self, config: Any) -> None:
        # verl finds the class by this option, and from then on takes any name but "sync" to mean asynchronous.
        config.trainer.v1.trainer_mode = "sync"
        super().__init__(config)

    @staticmethod
    def groups(batch: Any) -> list[list[int]]:
        """The rollouts of each prompt, without those that verl adds to fill a mini-batch."""
        rollouts: dict[str, list[int]] = {}
        for index, (key, tag) in enumerate(zip(batch.keys, batch.tags, strict=True)):
            prompt, _, output = key.rsplit("_", 2)
            if output != "0":
                raise PoliaError("an agent loop that returns several outputs for one rollout is not supported")
            if not tag.get("is_padding"):
                rollouts.setdefault(prompt, []).append(index)
        return list(rollouts.values())

    @staticmethod
    def fetch(batch: Any, *fields: str) -> TensorDict:
        """Each tensor is jagged, [B, j]."""
        return transfer_queue.kv_batch_get(batch.keys, batch.partition_id, list(fields))

    @staticmethod
    def store(batch: Any, like: Tensor, **fields: Tensor) -> Any:
        """Stores tensors [B, T], cut to the lengths of the jagged `like`. Returns the batch, which now has them."""
        jagged = {name: response_to_nested(values, like) for name, values in fields.items()}
        return transfer_queue.kv_batch_put(batch.keys, batch.partition_id, TensorDict(jagged, batch_size=len(batch)))


def means(section: str, metrics: Mapping[str, list[float]]) -> dict[str, float]:
    return {f"{section}/{name}": fmean(values) for name, values in metrics.items() if values}
