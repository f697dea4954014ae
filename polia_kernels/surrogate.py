"""Turns the arguments of a policy loss into the record that a row step reads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import check_tensor
from .objective import PolicyObjective, Spans
from .tokens import Surrogate, raise_first

# A custom op takes no records, so a surrogate crosses into one as its tensors and its numbers.
FlatSurrogate = tuple[list[Tensor | None], list[float]]


def flatten_surrogate(
    mask: Tensor,
    advantages: Tensor,
    spans: Spans | None,
    old_logprobs: Tensor | None,
    ref_logprobs: Tensor | None,
    objective: PolicyObjective,
) -> FlatSurrogate:
    """Checks all that can be checked without reading a tensor. The tensors are constants of the loss."""
    shape, device = (mask.shape[0], mask.shape[1]), mask.device
    per_rollout = isinstance(advantages, Tensor) and advantages.dim() == 1
    check_tensor("advantages", advantages, "number", shape[:1] if per_rollout else shape, device)
    for name, logprobs in (("old_logprobs", old_logprobs), ("ref_logprobs", ref_logprobs)):
        if logprobs is not None:
            check_tensor(name, logprobs, "number", shape, device)

    kl_to_old = objective.kl_target == "old"
    if kl_to_old and old_logprobs is None:
        raise ValueError('kl_target "old" needs old_logprobs: against the current policy its gradient is zero')
    if kl_to_old and ref_logprobs is not None:
        raise ValueError('ref_logprobs would have no effect with kl_target "old"')
    if not kl_to_old and objective.kl_coef != 0 and ref_logprobs is None:
        raise ValueError(f"kl_coef is {objective.kl_coef}, which needs ref_logprobs")

    per_token = (advantages[:, None].expand(shape) if per_rollout else advantages, old_logprobs, ref_logprobs)
    tensors = [None if values is None else values.detach().float().contiguous() for values in per_token]
    if spans is not None:
        row, start, stop, value = spans
        check_tensor("spans.row", row, "integer", ("S",), device)
        check_tensor("spans.start", start, "integer", (row.shape[0],), device)
        check_tensor("spans.stop", stop, "integer", (row.shape[0],), device)
        check_tensor("spans.value", value, "number", (row.shape[0],), device)
        tensors += [row.long(), start.long(), stop.long(), value.detach().float()]
    numbers = (objective.clip_low, objective.clip_high, objective.kl_coef, kl_to_old)
    return tensors, [float(number) for number in numbers]


def build_surrogate(tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> Surrogate:
    advantages, old_logprobs, ref_logprobs = tensors[:3]
    assert advantages is not None
    spans = [tensor for tensor in tensors[3:] if tensor is not None and len(tensor) > 0]
    offsets, bounds, values = _index_spans(Spans(*spans), *advantages.shape) if spans else (None, None, None)
    clip_low, clip_high, kl_coef, kl_to_old = numbers
    return Surrogate(
        advantages, old_logprobs, ref_logprobs, offsets, bounds, values, clip_low, clip_high, kl_coef, bool(kl_to_old)
    )


def _index_spans(spans: Spans, rollouts: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    row, start, stop, value = spans
    raise_first(
        {
            f"spans.row holds a row outside [0, {rollouts})": (row < 0) | (row >= rollouts),
            f"spans must have 0 <= start <= stop <= {length}": (start < 0) | (start > stop) | (stop > length),
        }
    )
    rows, order = row.sort(stable=True)
    offsets = torch.searchsorted(rows, torch.arange(rollouts + 1, device=row.device))
    return offsets, torch.stack([start, stop], dim=1)[order], value[order]


def may_have_gradient(surrogate: Surrogate, mask: Tensor) -> Tensor:
    """[B, T] bool: false where the slope is known to be zero before any logit is computed."""
    if surrogate.kl_coef != 0:
        return mask
    moving = surrogate.advantages != 0
    if surrogate.span_offsets is not None and surrogate.span_values is not None:
        counted = torch.nn.functional.pad((surrogate.span_values != 0).cumsum(0), (1, 0))
        moving |= counted[surrogate.span_offsets].diff()[:, None] > 0
    return mask & moving
