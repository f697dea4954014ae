"""Box matching and group statistics, for groups of 16 rollouts with 4 boxes each, on prompts with 4 objects."""

import pytest
import torch
from torch.nn.functional import one_hot

from bench.conftest import DEVICE
from polia_kernels import group_normalize, object_advantages

GROUP, BOXES, OBJECTS, EPS = 16, 4, 4, 1e-4

sizes = pytest.mark.parametrize("rollouts", [32, 4096, 100_000])
rows = pytest.mark.parametrize("row", ["polia", "vectorised PyTorch"])


def z_scores(values, keys, count):
    """`values` [N, K] normalised within equal `keys` [N], which are below `count`."""

    def totals(addends):
        return addends.new_zeros(count, addends.shape[1]).index_add_(0, keys, addends)[keys]

    members = totals(torch.ones_like(values[:, :1]))
    deviations = values - totals(values) / members
    return deviations / ((totals(deviations.square()) / (members - 1).clamp_min(1)).sqrt() + EPS)


def vectorised_advantages(boxes, _box_rollout, true_boxes, _true_group, image_sizes, rewards, group_ids):
    """It has the easier job: fp32, no checks, and the same counts everywhere, so that nothing is ragged."""
    prompts = len(image_sizes)
    own, true = boxes.view(prompts, -1, 1, 4), true_boxes.view(prompts, 1, OBJECTS, 4)
    shared = (own[..., 2:].minimum(true[..., 2:]) - own[..., :2].maximum(true[..., :2])).clamp_min(0).prod(-1)
    own_area, true_area = ((box[..., 2:] - box[..., :2]).clamp_min(0).prod(-1) for box in (own, true))
    overlap, best = (shared / (own_area + true_area - shared)).max(dim=-1)  # [prompts, GROUP * BOXES]
    offset = own[:, :, 0] - true[:, 0].gather(1, best[..., None].expand(-1, -1, 4))
    distance = (offset[..., :2] + offset[..., 2:]).abs().sum(-1) / 2 / image_sizes.float().norm(dim=1, keepdim=True)
    confidence = ((0.7 * overlap + 0.3 * (1 - distance)).clamp(0, 1) * (overlap > 0.5)).view(-1, BOXES)

    strongest, box = (one_hot(best.view(-1, BOXES), OBJECTS) * confidence[..., None]).max(dim=1)  # [B, OBJECTS]
    found = strongest > 0
    evidence = (found << torch.arange(OBJECTS, device=boxes.device)).sum(dim=1) + (group_ids << OBJECTS)
    floors = rewards.view(prompts, GROUP).amin(dim=1).clamp_max(0)[group_ids]
    scores = z_scores((rewards - floors)[:, None] * strongest, evidence, prompts << OBJECTS)
    return torch.zeros_like(confidence).scatter_add_(1, box, scores * found).flatten()


@rows
@sizes
def test_object_advantages(rollouts, row, measure):
    torch.manual_seed(0)
    prompts = rollouts // GROUP
    with DEVICE:
        objects = torch.tensor([[0.0, 0, 40, 40], [50, 0, 90, 40], [0, 50, 40, 90], [50, 50, 90, 90]])
        arguments = (
            objects[torch.randint(OBJECTS, (BOXES * rollouts,))] + 3 * torch.randn(BOXES * rollouts, 4),
            torch.arange(rollouts).repeat_interleave(BOXES),
            objects.repeat(prompts, 1),
            torch.arange(prompts).repeat_interleave(OBJECTS),
            torch.full((prompts, 2), 100),
            torch.rand(rollouts),
            torch.arange(prompts).repeat_interleave(GROUP),
        )
    work = {"polia": lambda: object_advantages(*arguments).advantage}.get(
        row, lambda: vectorised_advantages(*arguments)
    )
    actual = measure(f"object_advantages: {rollouts:,} rollouts", work, 100 if rollouts < 10_000 else 10, row=row)
    expected = vectorised_advantages(*(x.double() if x.is_floating_point() else x for x in arguments))
    # In fp32, a few near ties go the other way.
    assert (actual - expected).norm() / expected.norm() < (1e-5 if row == "polia" else 1e-2)


@rows
@sizes
def test_group_normalize(rollouts, row, measure):
    torch.manual_seed(0)
    with DEVICE:
        rewards, group_ids = torch.rand(rollouts), torch.arange(rollouts // GROUP).repeat_interleave(GROUP)

    def vectorised():
        distinct, keys = group_ids.unique(return_inverse=True)
        return z_scores(rewards[:, None], keys, len(distinct)).squeeze(1)

    work = (lambda: group_normalize(rewards, group_ids)) if row == "polia" else vectorised
    actual = measure(f"group_normalize: {rollouts:,} rollouts", work, 100, row=row)
    spread, mean = torch.std_mean(rewards.view(-1, GROUP), dim=1, keepdim=True)
    torch.testing.assert_close(actual, ((rewards.view(-1, GROUP) - mean) / (spread + EPS)).flatten())
