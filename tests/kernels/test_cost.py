"""How much work and memory the losses take, counted rather than timed."""

import pytest
import torch

from polia_kernels import PolicyObjective, linear_distill_loss, linear_logprobs, linear_policy_loss, linear_reverse_kl
from tests.kernels.cases import make_case
from tests.kernels.gemms import count_gemms
from tests.kernels.memory import peak_bytes


@pytest.mark.parametrize(("trained", "gemms"), [(("hidden", "weight"), 3), (("hidden",), 2), ((), 1)])
def test_policy_loss_gemms(trained, gemms):
    case = make_case("cpu", workspace_bytes=5000)
    for name in trained:
        case[name].requires_grad_()

    def work():
        loss = linear_policy_loss(**case).loss
        if trained:
            loss.backward()

    assert count_gemms(work, case) == gemms
    assert count_gemms(torch.no_grad()(lambda: linear_policy_loss(**case)), case) == 1


def test_tied_rollouts_take_one_gemm_when_there_is_no_kl_term():
    case = make_case("cpu", lengths=(6, 6), advantages=torch.tensor([1.0, 0]), spans=None, objective=PolicyObjective())
    case["hidden"].requires_grad_(), case["weight"].requires_grad_()
    assert count_gemms(lambda: linear_policy_loss(**case).loss.backward(), case) == (3 + 1) / 2


def test_distillation_takes_three_gemms_and_the_exact_kl_four():
    case = make_case("cpu")
    lm_head, tokens = (
        (case["hidden"].requires_grad_(), case["weight"].requires_grad_()),
        (case["token_ids"], case["mask"]),
    )
    gate = torch.ones(4)
    assert (
        count_gemms(lambda: linear_distill_loss(*lm_head, *tokens, case["ref_logprobs"], gate).loss.backward(), case)
        == 3
    )
    assert count_gemms(lambda: linear_reverse_kl(*lm_head, *lm_head, *tokens, gate).loss.backward(), case) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", ["linear_policy_loss", "linear_logprobs", "linear_reverse_kl"])
def test_workspace_does_not_grow_from_4k_to_40k_tokens(function, dtype, device):
    hidden_size, vocab, budget = 256, 1024, 4 << 20

    def workspace(tokens):
        hidden = torch.randn(tokens // 100, 100, hidden_size, dtype=dtype, device=device, requires_grad=True)
        weight = torch.randn(vocab, hidden_size, dtype=dtype, device=device).div(16).requires_grad_()
        token_ids = torch.randint(vocab, hidden.shape[:2], device=device)
        inputs = hidden, weight, token_ids, torch.ones_like(token_ids, dtype=torch.bool)
        advantages = torch.randn(len(hidden), device=device)

        def work():
            if function == "linear_logprobs":
                linear_logprobs(*inputs, workspace_bytes=budget).sum().backward()
            elif function == "linear_reverse_kl":
                linear_reverse_kl(hidden, weight, *inputs, advantages, workspace_bytes=budget).loss.backward()
            else:
                linear_policy_loss(*inputs, advantages, workspace_bytes=budget).loss.backward()

        return peak_bytes(work, device) - hidden.grad.nbytes - weight.grad.nbytes

    workspace(4000)  # libraries allocate on first use
    small, large = workspace(4000), workspace(40_000)
    assert small < 3 * budget
    # Log-probs and a few other scalars per token are all that may grow. One token's logits are 4,096 bytes.
    assert (large - small) / 36_000 < 64
