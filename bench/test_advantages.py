"""`object_advantages` for groups of 16 rollouts, each with 4 boxes, on prompts with 4 objects."""

import pytest
import torch

from bench.conftest import DEVICE
from polia_kernels import object_advantages


@pytest.mark.parametrize("rollouts", [32, 4096, 100_000])
def test_object_advantages(rollouts, measure):
    torch.manual_seed(0)
    prompts = rollouts // 16
    with DEVICE:
        objects = torch.tensor([[0.0, 0, 40, 40], [50, 0, 90, 40], [0, 50, 40, 90], [50, 50, 90, 90]])
        arguments = (
            objects[torch.randint(4, (4 * rollouts,))] + 3 * torch.randn(4 * rollouts, 4),
            torch.arange(rollouts).repeat_interleave(4),
            objects.repeat(prompts, 1),
            torch.arange(prompts).repeat_interleave(4),
            torch.full((prompts, 2), 100),
            torch.rand(rollouts),
            torch.arange(prompts).repeat_interleave(16),
        )
    result = measure(f"object_advantages, {rollouts} rollouts", lambda: object_advantages(*arguments), 50)
    # Four draws from four objects hit 68% of them.
    assert (result.object >= 0).float().mean().item() == pytest.approx(0.68, abs=0.1)
