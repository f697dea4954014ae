"""Lets a loss take an lm_head that FSDP2 still holds in shards."""

from typing import Any


def unsharded(parameter: Any) -> Any:
    """A DTensor's full tensor, or anything else as it is. Every rank must call it, and run its backward.

    The gradient goes back to the shards as the mean over ranks, as FSDP2's own gradients do.
    """
    if not hasattr(parameter, "full_tensor"):
        return parameter
    from torch.distributed.tensor import Partial

    return parameter.full_tensor(grad_placements=[Partial("avg")] * parameter.device_mesh.ndim)
