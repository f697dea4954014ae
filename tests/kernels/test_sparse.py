"""`gradient_tolerance`: the loss stays exact, and the gradients cost less and stay within it."""

import pytest
import torch

from polia_kernels import PolicyObjective, linear_distill_loss, linear_policy_loss, linear_reverse_kl
from tests import reference
from tests.kernels.cases import LEAVES, assert_agree, from_hidden, in_float64, make_case, run_loss
from tests.kernels.gemms import count_gemms

VOCAB = 1500


def peaked_case(device, dtype=torch.float32):
    """Word frequencies follow a power law, as in text. The rare words' rows of the lm_head share a direction."""
    case = make_case("cpu", vocab=VOCAB, lengths=(12, 9, 10), old_logprobs=None, ref_logprobs=None)
    case["hidden"][..., 0] = 4
    case["weight"][:, 0] = -0.6 * torch.randperm(VOCAB).add(1).log()
    case["weight"][:, 0] -= case["weight"][:, 0].topk(20).values.mean()
    logits = case["hidden"] @ case["weight"].T
    case |= {"token_ids": torch.distributions.Categorical(logits=logits).sample(), "bias": torch.zeros(VOCAB)}
    case |= {"objective": PolicyObjective(), "spans": None}
    case |= {name: case[name].to(dtype) for name in LEAVES}
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in case.items()}


def assert_within(actual, expected, tolerance):
    assert_agree(actual, expected, tolerance)
    assert reference.relative_error(actual["logprobs"], expected["logprobs"]) < 1e-5
    assert not actual["weight.grad"].any(dim=1).all(), "no column was left out"


@pytest.mark.parametrize(("tolerance", "workspace_bytes"), [(1e-2, None), (1e-3, 100_000)])
def test_the_gradients_are_within_the_tolerance(tolerance, workspace_bytes, row_device):
    case = peaked_case(row_device)
    actual = from_hidden(case, scale=2.0, gradient_tolerance=tolerance, workspace_bytes=workspace_bytes)
    expected = in_float64(case)
    assert_within(actual, expected, tolerance)
    for name in ("loss", "bias.grad"):
        assert reference.relative_error(actual[name], expected[name]) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_half_precision(dtype, device):
    case = peaked_case(device, dtype)
    assert_within(from_hidden(case, gradient_tolerance=1e-2), in_float64(case), 1e-2)


@pytest.mark.parametrize("exact_kl", [False, True])
def test_the_distillation_losses_take_it(exact_kl, device):
    case = peaked_case(device)
    tokens, gate = (case["token_ids"], case["mask"]), torch.ones(3, device=device)
    teacher = case["hidden"] + 0.3 * torch.randn_like(case["hidden"]), case["weight"]
    teacher_logprobs = -torch.rand(case["mask"].shape, device=device)

    def run(**options):
        def loss(leaves, _):
            lm_head, keywords = (leaves["hidden"], leaves["weight"]), {"bias": leaves["bias"]} | options
            if exact_kl:
                return linear_reverse_kl(*lm_head, *teacher, *tokens, gate, **keywords)
            return linear_distill_loss(*lm_head, *tokens, teacher_logprobs, gate, **keywords)

        return run_loss(loss, case, None, 1.0)

    assert_within(run(gradient_tolerance=1e-2), run(), 1e-2)


def test_it_saves_most_of_two_gemms():
    case = peaked_case("cpu")
    del case["bias"]
    case["hidden"].requires_grad_(), case["weight"].requires_grad_()
    assert count_gemms(lambda: linear_policy_loss(**case, gradient_tolerance=1e-2).loss.backward(), case) < 1.5


def test_a_flat_softmax_gets_the_exact_gradients(device):
    case = make_case(device, vocab=VOCAB)
    case["weight"] /= 4
    torch.testing.assert_close(from_hidden(case, gradient_tolerance=1e-2), from_hidden(case), rtol=0, atol=0)


def test_nan_is_not_hidden(device):
    case = peaked_case(device)
    case["hidden"][0, 0, 1] = torch.nan
    assert from_hidden(case, gradient_tolerance=1e-2)["weight.grad"].isnan().any()
