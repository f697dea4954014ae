"""The losses inside someone else's training loop."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from polia_kernels import PolicyObjective, linear_policy_loss
from tests import reference
from tests.kernels.commands import ROOT, run


def test_the_example_learns():
    example = ROOT / "examples" / "own_loop.py"
    assert len(example.read_text().splitlines()) < 40
    assert runpy.run_path(str(example))["rewards"].mean() > 0.8  # chance is 1 in 12


def test_importing_it_loads_nothing_that_torch_and_triton_do_not():
    program = (
        "import sys, torch, triton; packages = lambda: {name.split('.')[0] for name in sys.modules};"
        "before = packages(); import polia_kernels; print(*packages() - before - sys.stdlib_module_names)"
    )
    assert run(sys.executable, "-c", program).split() == ["polia_kernels"]


class Policy(nn.Module):
    def __init__(self, tied):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.body, self.lm_head = nn.Embedding(41, 16), nn.Linear(16, 16), nn.Linear(16, 41)
        if tied:
            self.lm_head.weight = self.embedding.weight

    def forward(self, inputs):
        return self.body(self.embedding(inputs)).tanh()


def rollouts(device="cpu"):
    """Inputs, sampled ids, mask and advantages."""
    generator = torch.Generator().manual_seed(1)
    inputs, sampled = torch.randint(41, (2, 4, 6), generator=generator)
    parts = inputs, sampled, torch.arange(6) < torch.tensor([[6], [2], [4], [5]]), torch.tensor([1.0, -2, 0.5, 0.3])
    return [part.to(device) for part in parts]


def plain_gradients(tied):
    policy, (inputs, *rest) = Policy(tied).double(), rollouts()
    reference.policy_loss(policy.lm_head(policy(inputs)), *rest, objective=PolicyObjective())[0].backward()
    return [parameter.grad for parameter in policy.parameters()]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 2e-2)])
def test_tied_embeddings_under_autocast_and_a_gradient_scaler(dtype, tolerance, device):
    """The tolerances are those of the body's own half-precision GEMMs. Unscaled, fp16 would lose these gradients."""
    policy, (inputs, *rest) = Policy(tied=True).to(device), rollouts(device)
    scaler, optimizer = torch.amp.GradScaler(device.type, 2.0**24), torch.optim.SGD(policy.parameters())
    with torch.autocast(device.type, dtype):
        output = linear_policy_loss(
            policy(inputs), policy.lm_head.weight, *rest, bias=policy.lm_head.bias, denominator=4e6
        )
    scaler.scale(output.loss).backward()
    scaler.unscale_(optimizer)
    for parameter, expected in zip(policy.parameters(), plain_gradients(tied=True), strict=True):
        assert reference.relative_error(parameter.grad * 1e6, expected) < tolerance


def _train_sharded(rank, folder):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh, gradients = dist.init_device_mesh("cpu", (2,)), {}
    for layout in ("in the root", "tied in the root", "its own unit"):
        policy, (inputs, *rest) = Policy(tied="tied" in layout), [part.chunk(2)[rank] for part in rollouts()]
        for module in [policy.lm_head] * (layout == "its own unit") + [policy.body, policy]:
            fully_shard(module, mesh=mesh)
        hidden = policy(inputs)
        assert hasattr(policy.lm_head.weight, "full_tensor") == (layout == "its own unit")
        linear_policy_loss(hidden, policy.lm_head.weight, *rest, bias=policy.lm_head.bias).loss.backward()
        gradients[layout] = [parameter.grad.full_tensor() for parameter in policy.parameters()]
    torch.save(gradients, Path(folder) / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_fsdp2_ranks_give_the_gradients_of_one_process(tmp_path):
    torch.multiprocessing.spawn(_train_sharded, (str(tmp_path),), nprocs=2)
    for layout, gradients in torch.load(tmp_path / "0.pt").items():
        for actual, expected in zip(gradients, plain_gradients("tied" in layout), strict=True):
            assert reference.relative_error(actual, expected) < 1e-5, layout
