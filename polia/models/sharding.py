"""A model whose weights are spread over the ranks with FSDP2. Each function here also takes an ordinary model."""

import copy
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel


def shard(model: PreTrainedModel, device: torch.device, compute_dtype: torch.dtype) -> None:
    """Each decoder layer is gathered when it runs, and all other weights together.

    So the vision tower has no collectives of its own, and a rank with no image stays in step with the others.
    """
    trains = any(weight.requires_grad for weight in model.parameters())
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (distributed.get_world_size(),)),
        "mp_policy": MixedPrecisionPolicy(compute_dtype, torch.float32, cast_forward_inputs=False),
    }
    for layer in model.get_decoder().layers:
        fully_shard(layer, **options)
    fully_shard(model, **options)
    if trains:
        # The first layer reduces its gradients at another moment when its input needs none. With frozen
        # embeddings, that would depend on whether the rank has an image.
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: output.requires_grad_())
    model.polia_run = MethodType(lambda _, work: work(), model)
    register_fsdp_forward_method(model, "polia_run")


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule)


def run_gathered[Result](model: PreTrainedModel, work: Callable[[], Result]) -> Result:
    """Runs `work`, which may use any part of the model. Every rank must run its layers equally often."""
    if not is_sharded(model):
        return work()
    if torch.is_grad_enabled():
        return model.polia_run(lambda: work() + _zero_from_outer_weights(model))
    result = model.polia_run(work)
    model.reshard()  # no backward follows that would do it
    return result


def _zero_from_outer_weights(model: PreTrainedModel) -> Any:
    """Only weights that got a gradient are reduced, so all ranks must give one to the same weights."""
    gathered = (weight for weight in model.parameters() if weight.requires_grad and not isinstance(weight, DTensor))
    return sum(weight.sum(dtype=torch.float32) for weight in gathered) * 0


@torch.no_grad()
def run_in_lockstep(model: PreTrainedModel, jobs: Sequence[Callable[[], object]], idle: Callable[[], object]) -> None:
    """Runs work that has no gradient. A rank with fewer jobs than another then runs `idle`."""
    count = max(gather_object([len(jobs)])) if is_sharded(model) else len(jobs)
    for job in [*jobs, *[idle] * (count - len(jobs))]:
        run_gathered(model, job)


def full_tensor(tensor: Tensor) -> Tensor:
    """Detached. Every rank must ask for the same tensors in the same order."""
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def placed_like(own: Tensor, full: Tensor) -> Tensor:
    """This rank's part of `full`, if `own` is sharded."""
    if not isinstance(own, DTensor) or full.shape != own.shape:
        return full
    return distribute_tensor(full, own.device_mesh, own.placements, src_data_rank=None)


class UnshardedCopy:
    """An unsharded copy that holds weights only while it is in use. Make it before the model is sharded."""

    def __init__(self, model: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        self._source, self._dtype = model, dtype
        hollow = {id(weight): nn.Parameter(torch.empty(0), requires_grad=False) for weight in model.parameters()}
        self.model = copy.deepcopy(model, hollow).to(device)

    def fill(self) -> None:
        for own, theirs in zip(self.model.parameters(), self._source.parameters(), strict=True):
            own.data = full_tensor(theirs.detach().to(self._dtype))

    def release(self) -> None:
        for own in self.model.parameters():
            own.data = own.new_empty(0)
