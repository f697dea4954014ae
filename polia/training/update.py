"""An optimiser step's gradient, over any number of ranks, each with any number of micro-batches."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import PreTrainedModel

from polia_kernels import count_denominator

from ..errors import DivergedError, PoliaError
from ..models.sharding import full_tensor, run_gathered
from ..replay import replay
from .batches import Batch
from .method import Method
from .metrics import Meter
from .micro_batches import MicroBatch, dummy_batch

Work = tuple[Batch, MicroBatch] | None  # None is a dummy batch, which keeps a rank in step with the others


class _Forward(nn.Module):
    """Runs replay and the fused loss as one forward, which is where DDP's hooks expect a model's work."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return run_gathered(self.model, work)


class Updater:
    def __init__(
        self, model: PreTrainedModel, method: Method, accelerator: Accelerator, meter: Meter, vllm: bool
    ) -> None:
        self._model, self._method, self._args, self._meter, self._vllm = model, method, method.args, meter, vllm
        self._accelerator = accelerator
        self._forward = _Forward(model) if self._args.shard else accelerator.prepare_model(_Forward(model))
        self.scaler = accelerator.scaler or torch.amp.GradScaler(enabled=False)  # for fp16

    def split(self, batches: list[Batch], *, fresh: bool) -> list[Work]:
        """Begins a step. Its batches are `fresh` if these very weights sampled them."""
        args, aggregation = self._args, self._args.aggregation
        if fresh:
            _keep_one_gradient(batches)
        work: list[Work] = [(batch, micro_batch) for batch in batches for micro_batch in batch.split(self._model)]
        if aggregation == "constant":
            count = sum(len(batch.mask) for batch in batches) * args.max_completion_length
        else:
            count = int(sum(count_denominator(batch.mask, aggregation) for batch in batches))
        lengths, counts = zip(*gather_object([(len(work), count)]), strict=True)
        self._denominator = torch.tensor(max(sum(counts), 1), device=args.device)
        self._fresh, self._sums = fresh, torch.zeros(3, device=args.device)  # the loss, the sampler gap, its tokens
        # Sharded ranks meet at every layer of every micro-batch, and others only in their last backward.
        self._remaining = max(1, *lengths) if args.shard else max(1, len(work))
        return work + [None] * (self._remaining - len(work))

    def backward(self, work: Work) -> None:
        self._remaining -= 1
        with self._accelerator.no_sync(self._forward) if self._remaining else nullcontext():
            with self._args.autocast():
                # Gradients and the logged loss are averaged over the ranks, but these shares must add up.
                loss = self._forward(partial(self._loss, work)) * self._args.world_size
            self.scaler.scale(loss).backward()
        self._sums[0] += loss.detach()

    def _loss(self, work: Work) -> Tensor:
        if work is None:
            return replay(self._model, dummy_batch()).float().sum() * 0
        (batch, micro_batch), method = work, self._method
        arguments = batch.head_arguments(self._model, micro_batch) | {"denominator": self._denominator}
        arguments |= {name: micro_batch.select(values) for name, values in batch.scores.items()}
        sampler_logprobs, tokens = micro_batch.select(batch.sampler_logprobs), arguments["mask"].sum()
        if self._vllm and method.has_ratio and self._args.correct_mismatch:
            arguments["sampler_logprobs"] = sampler_logprobs
        output = method.loss(replay(self._model, micro_batch.trees), arguments)
        if self._fresh:
            self._sums[1:] += torch.stack([(output.logprobs.detach() - sampler_logprobs).abs().sum(), tokens])
        for name, value in output.metrics.items():
            self._meter.add(name, value, tokens)
        return output.loss

    def clip(self, optimizer: Any) -> float:
        """Returns the gradient's norm before clipping."""
        self.scaler.unscale_(optimizer)
        weights = [weight for weight in self._model.parameters() if weight.grad is not None]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        if self._args.max_grad_norm:
            nn.utils.clip_grads_with_norm_(weights, self._args.max_grad_norm, norm)
        return float(full_tensor(norm))

    def check(self, step: int, grad_norm: float) -> float:
        """Raises if this rank's share of the step must not reach the weights. Returns its loss."""
        loss, gap, tokens = self._sums.tolist()
        # fp16's loss scaling overflows now and then by design, and skips that step.
        if not math.isfinite(loss + (0 if self._args.fp16 else grad_norm)):
            raise DivergedError(f"training diverged at step {step}; lower learning_rate")
        if tokens:
            self._meter.add("sampler_gap", gap / tokens, tokens)
        if self._vllm and tokens and gap / tokens > self._args.max_sampler_gap:
            raise PoliaError(
                f"the weight sync to vLLM has failed: at step {step} its log-probs differ from the trainer's by "
                f"{gap / tokens:.3g} a token, more than max_sampler_gap ({self._args.max_sampler_gap}). That step was "
                "not applied. Set rollout to transformers to go on"
            )
        return loss

    def apply(self, optimizer: Any, schedule: Any) -> None:
        scale = self.scaler.get_scale()
        self.scaler.step(optimizer)
        self.scaler.update()
        if self.scaler.get_scale() >= scale:  # or the step was skipped
            schedule.step()
        self._method.after_step(self._model)


def _keep_one_gradient(batches: list[Batch]) -> None:
    """A broken sampler earns equal rewards. If all its rollouts were skipped, its log-probs would go unchecked."""
    if batches and all(batch.has_gradient is not None and not any(batch.has_gradient) for batch in batches):
        lengths = batches[0].mask.sum(dim=1)
        batches[0].has_gradient = (torch.arange(len(lengths)) == int(lengths.argmax())).tolist()
