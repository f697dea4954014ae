"""An optimiser step over any number of ranks, each with any number of micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from ..data.rows import Row
from ..models.prompts import Prompt, PromptEncoder
from ..models.sharding import full_tensor, run_gathered
from ..replay import replay
from .checkpoints import ResumableTrainer
from .micro_batches import dummy_batch

# From the whole step's denominator to a micro-batch's share of the loss.
MicroBatchLoss = Callable[[Tensor], Tensor]


def own_prompts(encoder: PromptEncoder, rank: int, world_size: int, rows: list[Row]) -> list[Prompt]:
    """A rank's share of a batch. At an epoch's end it may be empty: no row is repeated to fill it."""
    return encoder.encode_all(rows[rank::world_size])


class _Step(nn.Module):
    """Runs replay and the fused loss as one forward, which is where DDP's hooks expect a model's work."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return run_gathered(self.model, work)


class ParallelTrainer(ResumableTrainer):
    def next_step(self, prompt_batches: Iterator[list[Prompt]], count: int) -> tuple[list[MicroBatchLoss], int]:
        """Takes `count` batches of prompts. Returns this rank's micro-batches, and its part of the denominator."""
        raise NotImplementedError

    def get_train_dataloader(self) -> DataLoader:
        size = self.args.per_device_train_batch_size * self.args.world_size
        loader = self._get_dataloader(self.train_dataset, "Training", size, self._get_train_sampler, is_training=True)
        if self.args.world_size > 1:
            # Every rank draws the whole batch, and the collator takes its share.
            shard = loader.batch_sampler
            shard.num_processes, shard.process_index, shard.even_batches = 1, 0, False
        return loader

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        return self._step

    @cached_property
    def _step(self) -> nn.Module:
        step = _Step(self.model)
        return step if self.args.shard else self.accelerator.prepare_model(step)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        losses, count = self.next_step(epoch_iterator, num_batches)
        lengths, counts = zip(*gather_object([(len(losses), count)]), strict=True)
        # Sharded ranks meet at every layer of every micro-batch, and others only in their last backward.
        length = max(1, *lengths) if self.args.shard else max(1, len(losses))
        losses = [*losses, *[self._idle_loss] * (length - len(losses))]
        # Trainer counts on a fixed number of micro-batches, so the last that it sees carries all of ours.
        batches: list[Any] = [{"losses": []}] * (num_batches - 1) + [{"losses": losses}]
        return batches, torch.tensor(max(sum(counts), 1), device=device)

    def _idle_loss(self, denominator: Tensor) -> Tensor:
        return replay(self.model, dummy_batch()).float().sum() * 0

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Tensor) -> Tensor:
        total, losses = torch.zeros((), device=self.args.device), inputs["losses"]
        for index, loss in enumerate(losses, 1):
            with self.accelerator.no_sync(model) if index < len(losses) else nullcontext():
                total += super().training_step(model, {"loss": loss}, num_items_in_batch)
        return total

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        with self.accelerator.autocast():
            # Gradients and the logged loss are averaged over the ranks, but these shares must add up.
            return model(partial(inputs["loss"], num_items_in_batch)) * self.args.world_size

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        return full_tensor(super()._get_grad_norm(model, grad_norm))
