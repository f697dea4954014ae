"""The losses have first derivatives only, and say so."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from polia_kernels import linear_distill_loss, linear_logprobs, linear_policy_loss, linear_reverse_kl, policy_loss
from tests.kernels.cases import make_case


@pytest.fixture(params=["logprobs", "policy", "logits", "distill", "reverse_kl"])
def loss_and_hidden(request, device):
    case = make_case(device)
    hidden, weight = case.pop("hidden"), case.pop("weight")
    tokens, gate = (case["token_ids"], case["mask"]), case["advantages"].abs()
    losses = {
        "logprobs": lambda h: linear_logprobs(h, weight, *tokens).sum(),
        "policy": lambda h: linear_policy_loss(h, weight, **case).loss,
        "logits": lambda h: policy_loss(h @ weight.T, **case).loss,
        "distill": lambda h: linear_distill_loss(h, weight, *tokens, case["ref_logprobs"], gate).loss,
        "reverse_kl": lambda h: linear_reverse_kl(h, weight, hidden.flip(1), weight, *tokens, gate).loss,
    }
    return losses[request.param], hidden.clone().requires_grad_()


def test_create_graph_is_refused(loss_and_hidden):
    loss, hidden = loss_and_hidden
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(loss(hidden) + hidden.square().sum(), hidden, create_graph=True)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradient(loss_and_hidden, use_reentrant):
    loss, hidden = loss_and_hidden
    checkpoint(loss, hidden, use_reentrant=use_reentrant).backward()
    torch.testing.assert_close(hidden.grad, torch.autograd.grad(loss(hidden), hidden)[0])
