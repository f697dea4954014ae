"""Group statistics and POLIA's per-object advantage, computed by the C++/CUDA extension."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import polia_kernels._native as _native

from .checks import check_tensor


class ObjectAdvantages(NamedTuple):
    object: Tensor  # [P] int64: index into true_boxes, or -1
    confidence: Tensor  # [P] fp32, 0 where unmatched
    advantage: Tensor  # [P] fp32, 0 where unmatched
    object_groups: Tensor  # [groups] int64: distinct evidence sets per prompt, the empty set included


def group_normalize(values: Tensor, group_ids: Tensor, *, correction: int = 1, eps: float = 1e-4) -> Tensor:
    """`(value - group mean) / (group std + eps)` as fp32 [B], detached. `group_ids` [B] are any integers.

    `correction` is 1 for the sample std and 0 for the population std. A group of one, or of equal values,
    gives exactly 0. NaN stays out of the statistics and gets 0.
    """
    check_tensor("values", values, "number", ("B",))
    check_tensor("group_ids", group_ids, "integer", (values.shape[0],), values.device)
    if correction not in (0, 1):
        raise ValueError(f"correction must be 0 or 1, not {correction}")
    _check_eps(eps)
    return _group_normalize(values.detach().double(), group_ids.long(), correction, eps)


def object_advantages(
    boxes: Tensor,
    box_rollout: Tensor,
    true_boxes: Tensor,
    true_group: Tensor,
    image_sizes: Tensor,
    rewards: Tensor,
    group_ids: Tensor,
    *,
    eps: float = 1e-4,
    match_iou: float = 0.5,
) -> ObjectAdvantages:
    """Matches predicted boxes to their prompt's true boxes, and gives each its intrinsic advantage.

    Args:
        boxes: [P, 4] as (x_min, y_min, x_max, y_max), in pixels of the original image.
        box_rollout: [P], the rollout that wrote each box.
        true_boxes: [K, 4].
        true_group: [K], the prompt that each true box belongs to.
        image_sizes: [groups, 2] as (width, height).
        rewards: [B], NaN where a reward is missing.
        group_ids: [B], each rollout's prompt, as an index into `image_sizes`.
        match_iou: a match needs an IoU above this.
    """
    check_tensor("boxes", boxes, "number", ("P", 4))
    device = boxes.device
    check_tensor("box_rollout", box_rollout, "integer", (boxes.shape[0],), device)
    check_tensor("true_boxes", true_boxes, "number", ("K", 4), device)
    check_tensor("true_group", true_group, "integer", (true_boxes.shape[0],), device)
    check_tensor("image_sizes", image_sizes, "number", ("groups", 2), device)
    check_tensor("rewards", rewards, "number", ("B",), device)
    check_tensor("group_ids", group_ids, "integer", (rewards.shape[0],), device)
    _check_eps(eps)
    if not 0 <= match_iou < 1:
        raise ValueError(f"match_iou must be at least 0 and below 1, not {match_iou}")
    objects, confidence, advantage, object_groups = _object_advantages(
        boxes.detach().double(),
        box_rollout.long(),
        true_boxes.detach().double(),
        true_group.long(),
        image_sizes.detach().double(),
        rewards.detach().double(),
        group_ids.long(),
        eps,
        match_iou,
    )
    return ObjectAdvantages(objects, confidence.float(), advantage, object_groups)


def _check_eps(eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"eps must be 0 or more, not {eps}")


def _call(function: Callable[..., None], inputs: list[Tensor], outputs: list[Tensor], *scalars: float) -> None:
    """Runs an extension function on the tensors' device, or on the CPU if it has no usable CUDA kernels."""
    device = inputs[0].device
    if device.type == "cuda" and not _native.cuda_is_usable():
        on_host = [torch.empty_like(output, device="cpu") for output in outputs]
        _call(function, [tensor.cpu() for tensor in inputs], on_host, *scalars)
        for output, result in zip(outputs, on_host, strict=True):
            output.copy_(result)
        return

    keep_alive = [tensor.contiguous() for tensor in inputs] + outputs
    addresses = [tensor.data_ptr() for tensor in keep_alive]
    if device.type == "cpu":
        function(None, addresses, *scalars)
        return

    def allocate(size: int) -> int:
        keep_alive.append(torch.empty(size, dtype=torch.uint8, device=device))
        return keep_alive[-1].data_ptr()

    with torch.cuda.device(device):
        context = _native.CudaContext(device.index, torch.cuda.current_stream().cuda_stream, allocate)
        function(context, addresses, *scalars)


@torch.library.custom_op("polia::group_normalize", mutates_args=())
def _group_normalize(values: Tensor, group_ids: Tensor, correction: int, eps: float) -> Tensor:
    normalized = _empty_normalized(values)
    _call(_native.group_normalize, [values, group_ids], [normalized], len(values), correction, eps)
    return normalized


def _empty_normalized(values: Tensor, *_: object) -> Tensor:
    return values.new_empty(values.shape, dtype=torch.float32)


@torch.library.custom_op("polia::object_advantages", mutates_args=())
def _object_advantages(
    boxes: Tensor,
    box_rollout: Tensor,
    true_boxes: Tensor,
    true_group: Tensor,
    image_sizes: Tensor,
    rewards: Tensor,
    group_ids: Tensor,
    eps: float,
    match_iou: float,
) -> list[Tensor]:
    inputs = [boxes, box_rollout, true_boxes, true_group, image_sizes, rewards, group_ids]
    outputs = _empty_matches(*inputs)
    counts = len(boxes), len(true_boxes), len(rewards), len(image_sizes)
    _call(_native.object_advantages, inputs, outputs, *counts, eps, match_iou)
    return outputs


def _empty_matches(*arguments: Tensor) -> list[Tensor]:
    boxes, image_sizes = arguments[0], arguments[4]
    per_box = [boxes.new_empty(boxes.shape[0], dtype=t) for t in (torch.int64, torch.float64, torch.float32)]
    return [*per_box, boxes.new_empty(image_sizes.shape[0], dtype=torch.int64)]


_group_normalize.register_fake(_empty_normalized)
_object_advantages.register_fake(_empty_matches)
