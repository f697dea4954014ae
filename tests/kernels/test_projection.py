"""The lm_head GEMM fused with the softmax. The interpreter runs it in fp32, since its bf16 GEMM is broken."""

import math
import os

import pytest
import torch
import triton

from polia_kernels import PolicyObjective, capability, linear_logprobs, linear_policy_loss, projection, scorer
from tests import reference
from tests.kernels.cases import assert_agree, from_hidden, in_float64, make_case, run_loss


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def route(request, monkeypatch):
    """The device and dtype on which the projection runs, and the tolerance for its gradients."""
    if request.param == "cuda":
        if torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("needs a Hopper GPU")
        assert capability.fuses_softmax(torch.device("cuda", torch.cuda.current_device()), torch.bfloat16)
        return "cuda", torch.bfloat16, 5e-3
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the kernels run compiled on this machine")
    if triton.__version__.startswith("3.6."):
        pytest.skip("this interpreter cannot run a loop whose bounds are not constants")
    monkeypatch.setattr(scorer, "fuses_softmax", lambda *_: True)
    # Small enough for several tiles and groups in every direction.
    monkeypatch.setattr(
        projection, "_TILING", projection._TILING._replace(block_m=8, block_n=64, block_k=16, group_m=2)
    )
    monkeypatch.setattr(capability, "_SELF_TEST_SHAPE", (10, 24, 70))
    return "cpu", torch.float32, 1e-5


def assert_right(case, tolerance, **options):
    actual, expected = from_hidden(case, scale=3.0, **options), in_float64(case)
    assert reference.relative_error(actual["logprobs"], expected["logprobs"]) < 1e-5
    assert reference.relative_error(actual["entropy"], expected["entropy"]) < 1e-5
    assert_agree(actual, expected, tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "excluded_ids": [0, 3], "bias": torch.linspace(-1, 1, 157)},
        {"advantages": torch.tensor([0.0, 1, 0]), "spans": None, "objective": PolicyObjective(ratio_level="sequence")},
    ],
)
@pytest.mark.parametrize("workspace_bytes", [None, 12_000])
def test_it_matches_float64(options, workspace_bytes, route):
    device, dtype, tolerance = route
    assert_right(make_case(device, dtype, lengths=(11, 14, 2), **options), tolerance, workspace_bytes=workspace_bytes)


def test_logits_far_beyond_the_range_of_exp(route):
    """Some tokens are all but certain, and others have log-probs below -200."""
    device, dtype, tolerance = route
    options = {"old_logprobs": None, "ref_logprobs": None, "objective": PolicyObjective()}
    case = make_case(device, dtype, lengths=(12, 9), vocab=600, **options)
    case["hidden"][:, ::2] *= 32
    case["token_ids"][:, ::4] = (case["hidden"].float() @ case["weight"].float().T).argmax(-1)[:, ::4]
    assert in_float64(case)["logprobs"].min() < -200
    assert_right(case, tolerance)


def test_an_id_that_is_excluded_or_has_a_bias_of_minus_infinity_gets_no_gradient(route):
    device, dtype, tolerance = route
    bias = torch.zeros(157).index_put((torch.tensor([2, 3]),), torch.tensor([-math.inf, 500]))
    case = make_case(device, dtype, bias=bias, excluded_ids=[3])
    assert_right(case, tolerance)
    assert not from_hidden(case)["weight.grad"][2:4].any()


def test_strided_states_and_garbage_under_the_mask(route):
    device, dtype, _ = route
    case = make_case(device, dtype)
    dirty = case["hidden"].masked_fill(~case["mask"][..., None], math.nan).permute(2, 1, 0).contiguous()
    changed = {"hidden": dirty.permute(2, 1, 0), "token_ids": case["token_ids"].masked_fill(~case["mask"], -100)}
    torch.testing.assert_close(from_hidden(case | changed), from_hidden(case), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_in_an_unmasked_state_reaches_the_loss(route):
    case = make_case(*route[:2])
    case["hidden"][0, 0, 0] = math.nan
    assert linear_policy_loss(**case).loss.isnan()


def test_linear_logprobs_takes_it_in_both_directions(route):
    device, dtype, tolerance = route
    case = make_case(device, dtype)
    tokens, grad_output = (case["token_ids"], case["mask"]), torch.randn_like(case["old_logprobs"])

    def ours(leaves, _):
        logprobs = linear_logprobs(*leaves.values(), *tokens)
        return (logprobs * grad_output).sum(), logprobs, {}

    def plain(leaves, _):
        distribution = reference.log_softmax(leaves["hidden"] @ leaves["weight"].T)
        logprobs = distribution.gather(-1, tokens[0][..., None])[..., 0] * tokens[1]
        return (logprobs * grad_output).sum(), logprobs, {}

    assert_agree(run_loss(ours, case, None, 1.0), run_loss(plain, case, torch.float64, 1.0), tolerance)


def test_the_self_test_passes_without_touching_the_random_state(route):
    before = torch.get_rng_state()
    assert capability.FUSED_PROJECTION.fault(torch.device(route[0]), route[1]) is None
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [("MIN_LOGIT", 0.0, "gave wrong results"), ("_MERGE_TOKENS", 3, "failed with")],
    ids=["padding counts as vocabulary", "does not compile"],
)
def test_the_self_test_turns_down_a_faulty_projection(name, fault, message, route, monkeypatch):
    monkeypatch.setattr(projection, name, fault)
    monkeypatch.setattr(capability.FUSED_PROJECTION, "_faults", {})
    with pytest.warns(UserWarning, match=message):
        assert capability.FUSED_PROJECTION.fault(torch.device(route[0]), route[1])


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_many_tiles_and_several_chunks_at_a_real_vocabulary(autocast):
    case = make_case("cuda", torch.bfloat16, lengths=(1500, 700, 301), size=200, vocab=151_937, excluded_ids=[4])
    if autocast:
        case |= {name: case[name].float() for name in ("hidden", "weight")}
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        actual = from_hidden(case, workspace_bytes=1 << 28)
    expected = in_float64(case)
    assert (actual["logprobs"] - expected["logprobs"]).abs().max() < 1e-4
    assert_agree(actual, expected, 5e-3)
