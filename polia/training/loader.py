"""Puts an epoch's rows in order, and loads each batch's prompts on other threads before its turn."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from random import Random
from typing import NamedTuple

import torch

from ..errors import PoliaError
from ..models.prompts import Prompt
from .method import Method
from .rows import CheckedRows

_MOST_BAD_IN_A_ROW = 32


class Plan(NamedTuple):
    """The optimiser steps that are sampled at once."""

    prompts: Future[list[list[list[Prompt]]]]  # this rank's, by step and then by batch
    rows: int  # how many there would be with none skipped
    epochs: list[float]  # the epochs done after each step
    place: list[int]  # its epoch, and its first step within that
    following: "Plan | None" = None  # in the same epoch


class Loader:
    def __init__(self, rows: CheckedRows, method: Method) -> None:
        self._rows, self._method, self._args = rows, method, method.args
        # With OpenMP teams of their own, these threads would slow down every small operator of the main one.
        pool = partial(ThreadPoolExecutor, initializer=torch.set_num_threads, initargs=(1,))
        self._batches, self._encoders = pool(1), pool(self._args.dataloader_num_workers or 1)
        self._torch_threads = torch.get_num_threads()
        self._bad_in_a_row = 0

    def close(self) -> None:
        for pool in (self._batches, self._encoders):
            pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._torch_threads)  # the workers have also set the default for new threads

    def epoch(self, epoch: int, skipped_steps: int, steps: range) -> Iterator[Plan]:
        """`steps` are those that the run has left. No row is repeated to fill a last batch, so a share may be empty."""
        args, order = self._args, self._rows.kept
        if args.train_sampling_strategy == "random":
            generator = torch.Generator().manual_seed((args.seed if args.data_seed is None else args.data_seed) + epoch)
            order = [order[index] for index in torch.randperm(len(order), generator=generator).tolist()]
        size, per_step = args.per_device_train_batch_size * args.world_size, args.gradient_accumulation_steps
        starts = range(0, len(order) - (size - 1) * args.dataloader_drop_last, size)
        batches = [order[start : start + size][args.process_index :: args.world_size] for start in starts]
        end = min(args.steps_per_epoch(len(order)), skipped_steps + len(steps))
        ahead: deque[Plan] = deque()
        for start in range(0, end, args.steps_per_batch):
            if own := range(max(start, skipped_steps), min(start + args.steps_per_batch, end)):
                indices = [batches[step * per_step : (step + 1) * per_step] for step in own]
                loading = self._batches.submit(self._load, indices, epoch, steps[own[0] - skipped_steps])
                epochs = [epoch + min((step + 1) * per_step / len(batches), 1.0) for step in own]
                ahead.append(
                    Plan(loading, sum(len(batch) for step in indices for batch in step), epochs, [epoch, own[0]])
                )
            if len(ahead) > (args.dataloader_prefetch_factor or 1) + args.leaves_partial:
                yield ahead.popleft()._replace(following=ahead[0])
        while ahead:
            yield ahead.popleft()._replace(following=ahead[0] if ahead else None)

    def extra(self, count: int, epoch: int, steps_done: int, rng: Random) -> list[Prompt]:
        """Prompts drawn at random, so that the epoch's own order is not disturbed."""
        indices = rng.sample(self._rows.kept, min(count, len(self._rows.kept)))
        return self._batches.submit(self._load, [[indices]], epoch, steps_done).result()[0][0]

    def _load(self, steps: list[list[list[int]]], epoch: int, steps_done: int) -> list[list[list[Prompt]]]:
        indices = [index for step in steps for batch in step for index in batch]
        encoded = self._encoders.map(partial(self._encode, epoch), indices)
        rng = Random(f"views {self._args.seed} {steps_done}")

        def prepared(index: int) -> Prompt | None:
            prompt = next(encoded)
            prompt = prompt and self._rows.attempt(index, partial(self._method.prepare, prompt, rng))
            self._bad_in_a_row = 0 if prompt else self._bad_in_a_row + 1
            if self._bad_in_a_row >= min(_MOST_BAD_IN_A_ROW, len(self._rows.kept)):
                raise PoliaError(f"the last {self._bad_in_a_row} rows have all gone bad; are the images still there?")
            return prompt

        return [[list(filter(None, map(prepared, batch))) for batch in step] for step in steps]

    def _encode(self, epoch: int, index: int) -> Prompt | None:
        prompt = self._rows.prompt(index, epoch)
        if prompt and self._args.freeze_vision:
            prompt.segment.images.digest  # noqa: B018 - the vision cache's key, computed here and kept
        return prompt
