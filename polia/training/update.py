"""An optimiser step's gradient, over any number of ranks, each with any number of micro-batches."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, distributed, nn
from transformers import PreTrainedModel

from polia_kernels import count_denominator

from ..errors import DivergedError, PoliaError
from ..models.sharding import full_tensor, run_gathered
from ..replay import replay
from .batches import Batch
from .method import Method
from .metrics import Meter
from .micro_batches import MicroBatch, dummy_batch
from .offload import step_in_parts

Work = tuple[Batch, MicroBatch] | None  # None is a dummy batch, which keeps a rank in step with the others

# By whether vLLM sampled.
_GAP_ADVICE = {
    True: ("the weight sync to vLLM has failed", "Set rollout to transformers to go on"),
    False: ("the decoder is faulty here", "Please report it, with the output of `polia info --check`"),
}


class Updater:
    def __init__(self, model: PreTrainedModel, method: Method, scaler: Any, meter: Meter, vllm: bool) -> None:
        self._model, self._method, self._args, self._meter, self._vllm = model, method, method.args, meter, vllm
        self.scaler = scaler or torch.amp.GradScaler(enabled=False)  # for fp16
        self._replicated = self._args.world_size > 1 and not self._args.shard
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in self._trained if self._replicated else ():
            distributed.broadcast(weight.data, 0)

    def split(self, batches: list[Batch], *, fresh: bool) -> list[Work]:
        """Begins a step. Its batches are `fresh` if these very weights sampled them."""
        args, aggregation = self._args, self._args.aggregation
        if fresh:
            _keep_one_gradient(batches)
        work: list[Work] = [(batch, micro_batch) for batch in batches for micro_batch in batch.split(self._model)]
        if aggregation == "constant":
            count = sum(batch.counted for batch in batches) * args.max_completion_length
        else:
            count = int(sum(count_denominator(batch.mask, aggregation) for batch in batches))
        lengths, counts = zip(*gather_object([(len(work), count)]), strict=True)
        self._denominator = torch.tensor(max(sum(counts), 1), device=args.device)
        self._fresh, self._sums = fresh, torch.zeros(3, device=args.device)  # the loss, the sampler gap, its tokens
        # Sharded ranks meet at every layer of every micro-batch.
        return work + [None] * (max([1, *lengths * bool(args.shard)]) - len(work))

    def backward(self, work: Work) -> None:
        with self._args.autocast(cache=self._args.checkpointing_options is None):
            # Gradients and the logged loss are averaged over the ranks, but these shares must add up.
            loss = run_gathered(self._model, partial(self._loss, work)) * self._args.world_size
        self.scaler.scale(loss).backward()
        self._sums[0] += loss.detach()

    def average_gradients(self) -> None:
        """In place. DDP's buckets would be a second copy, and would stay while the next rollout needs the room."""
        if not self._replicated:
            return
        has_gradient = torch.tensor([x.grad is not None for x in self._trained], device=self._args.device).int()
        distributed.all_reduce(has_gradient)
        for weight in compress(self._trained, has_gradient.tolist()):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.div_(self._args.world_size)
        gradients = [weight.grad for weight in self._trained if weight.grad is not None]
        for reduction in [distributed.all_reduce(gradient, async_op=True) for gradient in gradients]:
            reduction.wait()

    def _loss(self, work: Work) -> Tensor:
        if work is None:
            return replay(self._model, dummy_batch()).float().sum() * 0
        (batch, micro_batch), method = work, self._method
        arguments = batch.head_arguments(self._model, micro_batch) | {"denominator": self._denominator}
        arguments |= {name: micro_batch.select(values) for name, values in batch.scores.items()}
        sampler_logprobs, tokens = micro_batch.select(batch.sampler_logprobs), arguments["mask"].sum()
        if (self._vllm or batch.has_carried) and method.has_ratio and self._args.correct_mismatch:
            arguments["sampler_logprobs"] = sampler_logprobs
        output = method.loss(replay(self._model, micro_batch.trees), arguments)
        if self._fresh:
            is_fresh, gaps = micro_batch.select(batch.is_fresh), (output.logprobs.detach() - sampler_logprobs).abs()
            self._sums[1:] += torch.stack([(gaps * is_fresh).sum(), is_fresh.sum()])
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
        if tokens and gap / tokens > self._args.max_sampler_gap:
            cause, cure = _GAP_ADVICE[self._vllm]
            raise PoliaError(
                f"{cause}: at step {step} its log-probs differ from the trainer's by {gap / tokens:.3g} a token, more "
                f"than max_sampler_gap ({self._args.max_sampler_gap}). That step was not applied. {cure}"
            )
        return loss

    def apply(self, optimizer: Any, schedule: Any, step: int) -> None:
        args, scale = self._args, self.scaler.get_scale()
        with _rounding_alike(args.device, args.seed + step) if args.rounds_stochastically else nullcontext():
            step_in_parts(optimizer, args.device) if args.offload_optimizer else self.scaler.step(optimizer)
        self.scaler.update()
        if self.scaler.get_scale() >= scale:  # or the step was skipped
            schedule.step()
        self._method.after_step(self._model)


@contextmanager
def _rounding_alike(device: torch.device, seed: int) -> Iterator[None]:
    """Ranks that drew other numbers for their stochastic rounding would drift apart."""
    on_gpu = device.type == "cuda"
    # On a CPU, torchao's compiled step would need a C++ compiler, and takes long to repay it.
    with torch.random.fork_rng([device] * on_gpu), torch.compiler.set_stance("default" if on_gpu else "force_eager"):
        (torch.cuda if on_gpu else torch.default_generator).manual_seed(seed)
        yield


def _keep_one_gradient(batches: list[Batch]) -> None:
    """A broken sampler earns equal rewards. If all its rollouts were skipped, its log-probs would go unchecked."""
    if batches and all(batch.has_gradient is not None and not any(batch.has_gradient) for batch in batches):
        lengths = batches[0].mask.sum(dim=1)
        batches[0].has_gradient = (torch.arange(len(lengths)) == int(lengths.argmax())).tolist()
