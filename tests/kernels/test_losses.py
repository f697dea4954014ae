import math

import pytest
import torch

from polia_kernels import PolicyObjective, Spans, count_denominator, linear_logprobs, linear_policy_loss, policy_loss
from tests import reference
from tests.kernels.cases import assert_agree, from_hidden, from_logits, in_float64, make_case

both_losses = pytest.mark.parametrize("run", [from_hidden, from_logits])

OPTIONS = {
    "defaults": {"spans": None, "old_logprobs": None, "ref_logprobs": None, "objective": PolicyObjective()},
    "sequence_mean": {},
    "sequence_sum": {"objective": PolicyObjective(kl_coef=0.1, aggregation="sequence_sum")},
    "token_mean": {"objective": PolicyObjective(kl_coef=0.1, aggregation="token_mean")},
    "constant": {"objective": PolicyObjective(aggregation="constant"), "denominator": 40},
    "denominator": {"denominator": torch.tensor(11)},
    "uneven_clip": {"objective": PolicyObjective(clip_low=0.05, clip_high=0.4)},
    "kl_to_old": {"objective": PolicyObjective(kl_coef=0.3, kl_target="old"), "ref_logprobs": None},
    "temperature": {"temperature": 0.6},
    "excluded_ids": {"excluded_ids": [0, 3, 4]},
    "bias": {"bias": torch.linspace(-1, 1, 157)},
    "per_token_advantages": {"advantages": torch.linspace(-1, 2, 28).view(4, 7)},
    "dual_clip": {"objective": PolicyObjective(dual_clip=1.1)},
    "gspo": {"objective": PolicyObjective(0.05, 0.05, kl_coef=0.1, ratio_level="sequence", kl_times_ratio=True)},
    "cispo": {"objective": PolicyObjective(0.1, 0.15, clipping="weight")},
    "entropy_bonus": {"objective": PolicyObjective(entropy_coef=0.3), "excluded_ids": [1], "temperature": 0.8},
    "entropy_alone": {"objective": PolicyObjective(entropy_coef=1e-3), "advantages": torch.zeros(4), "spans": None},
    "softcap": {"softcap": 4.0, "excluded_ids": [1], "temperature": 0.8},
    "tied_rollouts": {"advantages": torch.tensor([0.0, 0, 1, 0]), "objective": PolicyObjective()},
}


@both_losses
@pytest.mark.parametrize("options", OPTIONS)
def test_fp32_matches_float64(run, options, row_device):
    case = make_case(row_device, **OPTIONS[options])
    assert_agree(run(case, scale=3.0), in_float64(case))


@both_losses
@pytest.mark.parametrize("with_old", [True, False])
def test_truncated_importance_weights_match_float64(run, with_old, row_device):
    case = make_case(row_device, objective=PolicyObjective(kl_coef=0.2, importance_cap=1.3))
    case["sampler_logprobs"] = case["old_logprobs"] + torch.linspace(-1, 1, 7, device=row_device)
    case["sampler_logprobs"][0, 1:3] = torch.tensor([math.nan, -math.inf])
    case["importance_weights"] = torch.rand_like(case["old_logprobs"])
    if not with_old:
        case["old_logprobs"] = None
    assert_agree(run(case), in_float64(case))


@both_losses
def test_importance_weights_of_a_half_halve_the_gradient(run, row_device):
    case = make_case(row_device, objective=PolicyObjective())
    full, half = run(case), run(case | {"importance_weights": torch.full((4,), 0.5, device=row_device)})
    for name in ("loss", "hidden.grad", "weight.grad"):
        torch.testing.assert_close(2 * half[name], full[name])


@both_losses
def test_fp32_matches_float64_at_a_real_vocabulary(run, device):
    case = make_case(device, vocab=151_936, size=64, lengths=(20, 9, 14))
    case["hidden"] *= 3
    case["old_logprobs"] = case["ref_logprobs"] = in_float64(case)["logprobs"].float() + 0.1
    assert_agree(run(case), in_float64(case))


def test_the_kl_of_a_policy_that_has_barely_moved_keeps_its_digits(row_device):
    case = make_case(row_device)
    logprobs = from_hidden(case)["logprobs"]
    moved = logprobs + 1e-4
    k = (moved.double() - logprobs)[case["mask"]]
    assert reference.relative_error(from_hidden(case | {"ref_logprobs": moved})["kl"], (k.expm1() - k).mean()) < 2e-3


@pytest.mark.parametrize("workspace_bytes", [1, 5000])
@pytest.mark.parametrize("options", ["bias", "gspo", "entropy_bonus"])
def test_chunk_size_does_not_matter(options, workspace_bytes, row_device):
    case = make_case(row_device, **OPTIONS[options])
    assert_agree(from_hidden(case, workspace_bytes=workspace_bytes), in_float64(case))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-3), (torch.float16, 1e-3)])
def test_half_precision_keeps_fp32_logprobs(dtype, tolerance, row_device):
    case = make_case(row_device, dtype, lengths=(20, 16, 12), **OPTIONS["bias"])
    actual, expected = from_hidden(case, workspace_bytes=30_000), in_float64(case)
    assert (actual["logprobs"] - expected["logprobs"]).abs().max() < 1e-4
    assert_agree(actual, expected, tolerance)


def test_autocast_rounds_the_operands_and_returns_fp32_gradients(device):
    rounded = make_case(device, torch.bfloat16)
    case = rounded | {name: rounded[name].float() * (1 + 1e-4) for name in ("hidden", "weight")}
    with torch.autocast(device.type, torch.bfloat16):
        actual = from_hidden(case)
    expected = in_float64(rounded)
    assert reference.relative_error(actual["logprobs"], expected["logprobs"]) < 1e-6
    assert_agree(actual, expected, 5e-3)


def test_fp16_gradients_survive_a_large_step_with_loss_scaling(device):
    """A few tokens out of a step of 16k, at a real vocabulary."""
    options = {"vocab": 152_064, "size": 32, "objective": PolicyObjective(aggregation="token_mean")}
    case = make_case(device, torch.float16, denominator=16_384, **options)
    actual, expected = from_hidden(case, scale=2.0**16), in_float64(case)
    assert_agree(actual, expected, 1e-3)
    never_sampled = ~torch.isin(torch.arange(152_064, device=device), case["token_ids"])
    assert reference.relative_error(*(result["weight.grad"][never_sampled] for result in (actual, expected))) < 1e-3


@both_losses
def test_a_rollout_may_have_more_spans_than_a_kernel_block(run, row_device):
    start = torch.randint(7, (100,))
    spans = Spans(torch.randint(2, (100,)), start, (start + torch.randint(4, (100,))).clamp_max(7), torch.randn(100))
    case = make_case(row_device, spans=Spans(*(part.to(row_device) for part in spans)))
    assert_agree(run(case), in_float64(case))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_logprobs_takes_any_upstream_gradient(dtype, row_device):
    case = make_case(row_device, dtype, bias=torch.randn(157), lengths=(20, 0, 12))
    mask, options = case["mask"], {"temperature": 0.8, "excluded_ids": [1, 2]}
    grad_output = torch.randn(mask.shape, device=row_device)
    ours = [case[name].clone().requires_grad_() for name in ("hidden", "weight", "bias")]
    exact = [leaf.detach().double().requires_grad_() for leaf in ours]
    actual = linear_logprobs(*ours[:2], case["token_ids"], mask, bias=ours[2], workspace_bytes=9000, **options)
    distribution = reference.log_softmax(torch.nn.functional.linear(*exact), **options)
    expected = distribution.gather(-1, case["token_ids"][..., None])[..., 0] * mask
    actual.backward(grad_output.masked_fill(~mask, math.nan))
    expected.backward(grad_output.double())
    assert actual.dtype == torch.float32
    assert reference.relative_error(actual, expected) < 1e-6
    for leaf, truth in zip(ours, exact, strict=True):
        assert reference.relative_error(leaf.grad, truth.grad) < (1e-5 if dtype == torch.float32 else 5e-3)


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=["logprobs", "entropy", "both"])
def test_the_entropy_of_linear_logprobs_is_differentiable(used, softcap, row_device):
    case = make_case(row_device)
    mask, options = case["mask"], {"temperature": 0.8, "excluded_ids": [1, 2], "softcap": softcap}
    grad_outputs = torch.randn(2, *mask.shape, device=row_device) * (
        torch.rand(2, *mask.shape, device=row_device) > 0.3
    )
    ours = [case[name].clone().requires_grad_() for name in ("hidden", "weight")]
    exact = [leaf.detach().double().requires_grad_() for leaf in ours]
    actual = linear_logprobs(*ours, case["token_ids"], mask, with_entropy=True, workspace_bytes=9000, **options)
    distribution = reference.log_softmax(torch.nn.functional.linear(*exact), **options)
    expected = distribution.gather(-1, case["token_ids"][..., None])[..., 0], reference.entropy(distribution)
    expected = [value * mask for value in expected]
    for outputs in (actual, expected):
        sum((outputs[index] * grad_outputs[index]).sum() for index in used).backward()
    for value, truth in zip([*actual, *(x.grad for x in ours)], [*expected, *(x.grad for x in exact)], strict=True):
        assert reference.relative_error(value, truth) < 1e-5


@pytest.mark.parametrize("garbage", [math.nan, -math.inf, 200.0])
def test_nothing_under_a_false_mask_has_any_effect(garbage, row_device):
    clean = make_case(row_device, **OPTIONS["per_token_advantages"])
    masked = ~clean["mask"]
    dirty = clean | {
        name: clean[name].masked_fill(masked, garbage) for name in ("advantages", "old_logprobs", "ref_logprobs")
    }
    dirty["token_ids"] = clean["token_ids"].masked_fill(masked, -100)
    dirty["hidden"] = clean["hidden"].masked_fill(masked[..., None], garbage)
    torch.testing.assert_close(from_hidden(dirty), from_hidden(clean), rtol=0, atol=0)
    # There the lm_head is the caller's, and so is what garbage does to its weight gradient.
    actual, expected = (from_logits(case) | {"weight.grad": 0} for case in (dirty, clean))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@both_losses
@pytest.mark.parametrize("length", [7, 0])
@pytest.mark.parametrize("aggregation", ["sequence_mean", "token_mean"])
def test_with_everything_masked_all_is_zero(run, length, aggregation, row_device):
    case = make_case(row_device, lengths=(length, 0), spans=None, objective=PolicyObjective(aggregation=aggregation))
    case["mask"][:] = False
    assert not any(value.any() for value in run(case).values())


@pytest.mark.parametrize("aggregation", ["sequence_mean", "sequence_sum", "token_mean"])
def test_micro_batches_add_up_to_the_whole_step(aggregation, device):
    options = OPTIONS["defaults"] | {"objective": PolicyObjective(aggregation=aggregation)}
    case = make_case(device, lengths=(1, 3), advantages=torch.tensor([1.0, -1.0]), **options)
    full = from_hidden(case)
    expected = {"sequence_mean": 0.0, "sequence_sum": 1.0, "token_mean": 0.5}[aggregation]
    assert full["loss"].item() == pytest.approx(expected, abs=torch.finfo(torch.float32).eps)
    split = [
        {name: case[name][rollout : rollout + 1] for name in ("hidden", "token_ids", "mask", "advantages")}
        for rollout in (0, 1)
    ]
    denominator = sum(count_denominator(part["mask"], aggregation) for part in split)
    parts = [from_hidden(case | part, denominator=denominator) for part in split]
    torch.testing.assert_close(sum(part["loss"] for part in parts), full["loss"])
    assert reference.relative_error(sum(part["weight.grad"] for part in parts), full["weight.grad"]) < 1e-6


def test_temperature_and_minus_infinity_in_logits(row_device):
    logits = torch.tensor([[[0, math.log(2), -math.inf]]], device=row_device, requires_grad=True)
    ones = torch.ones((1, 1), dtype=torch.int64, device=row_device)
    output = policy_loss(logits, ones, ones, ones, temperature=0.5)
    output.loss.backward()
    assert output.logprobs.item() == pytest.approx(-0.2231, abs=1e-4)
    assert output.metrics["entropy"].item() == pytest.approx(0.5004, abs=1e-4)
    assert logits.grad.flatten().tolist() == pytest.approx([0.4, -0.4, 0], abs=1e-6)


@both_losses
def test_an_excluded_id_with_a_huge_logit_gets_no_probability_and_no_gradient(run, row_device):
    case = make_case(row_device, bias=torch.zeros(157).index_fill(0, torch.tensor([3]), 500), excluded_ids=[3])
    actual = run(case)
    assert_agree(actual, in_float64(case))
    assert actual["bias.grad"][3] == 0


@both_losses
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_an_overflowing_ratio_or_kl_with_no_weight_is_harmless(run, row_device):
    case = make_case(row_device, advantages=torch.tensor([1.0, 0, 0, 0]), spans=None, objective=PolicyObjective())
    case["old_logprobs"][:], case["ref_logprobs"][:] = -200, 200
    actual = run(case)
    assert actual["loss"].item() == pytest.approx(-1.2 / 3)
    assert not actual["weight.grad"].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_policy_loss_reads_sliced_logits_and_leaves_them_unchanged(dtype, row_device):
    case = make_case(row_device)
    logits = torch.nn.functional.pad(case.pop("hidden") @ case.pop("weight").T, (0, 3, 0, 1)).to(dtype)
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    policy_loss(ours[:, :-1, :-3], **case).loss.backward()
    reference.policy_loss(exact[:, :-1, :-3], **case)[0].backward()
    assert torch.equal(ours, logits)
    assert reference.relative_error(ours.grad, exact.grad) < (1e-5 if dtype == torch.float32 else 5e-3)


def test_strided_hidden_states_and_weight(device):
    case = make_case(device)
    strided = {name: case[name].transpose(0, -1).contiguous().transpose(0, -1) for name in ("hidden", "weight", "mask")}
    assert_agree(from_hidden(case | strided), in_float64(case))


def test_a_kept_graph_gives_the_same_gradient_again(device):
    case = make_case(device)
    leaves = case["hidden"].requires_grad_(), case["weight"].requires_grad_()
    loss = 3 * linear_policy_loss(**case).loss
    first = [gradient.clone() for gradient in torch.autograd.grad(loss, leaves, retain_graph=True)]
    torch.testing.assert_close(list(torch.autograd.grad(loss, leaves)), first)


@pytest.mark.parametrize("name", ["linear_logprobs", "linear_policy_loss", "policy_loss"])
def test_each_runs_under_compile_in_one_graph(name, device):
    objective = PolicyObjective(kl_coef=0.05, entropy_coef=0.1, ratio_level="sequence")
    case = make_case(device, excluded_ids=[0, 1], objective=objective)
    leaves = case.pop("hidden").requires_grad_(), case.pop("weight").requires_grad_()
    tokens = case["token_ids"], case["mask"]
    function = {
        "linear_logprobs": lambda h, w: (
            linear_logprobs(h, w, *tokens).square().sum() + linear_logprobs(h, w, *tokens, with_entropy=True)[1].sum()
        ),
        "linear_policy_loss": lambda h, w: 2 * linear_policy_loss(h, w, **case).loss,
        "policy_loss": lambda h, w: 2 * policy_loss(h @ w.T, **case).loss,
    }[name]
    losses = function(*leaves), torch.compile(function, fullgraph=True)(*leaves)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, leaves)) for loss in losses))


BAD_ARGUMENTS = [
    ("token_ids holds", {"token_ids": torch.full((4, 7), 157)}),
    ("token_ids holds", {"token_ids": torch.full((4, 7), -100)}),
    ("token_ids must be an integer", {"token_ids": torch.zeros(4, 7)}),
    ("is in excluded_ids", {"token_ids": torch.full((4, 7), 9), "excluded_ids": [9]}),
    ("excluded_ids holds", {"excluded_ids": [-1]}),
    ("mask must have shape", {"mask": torch.ones(4, 6)}),
    ("advantages must have shape", {"advantages": torch.ones(3)}),
    ("weight must have shape", {"weight": torch.ones(157, 5)}),
    ("weight is torch.bfloat16", {"weight": torch.ones(157, 24, dtype=torch.bfloat16)}),
    ("sampler_logprobs must have shape", {"sampler_logprobs": torch.ones(4)}),
    ("importance_weights must have shape", {"importance_weights": torch.ones(4, 6)}),
    ("softcap must be above 0", {"softcap": 0.0}),
    ("gradient_tolerance must lie", {"gradient_tolerance": 1.0}),
    ("softcap's do not", {"gradient_tolerance": 0.01, "softcap": 30.0}),
    ("temperature", {"temperature": 0.0}),
    ("needs ref_logprobs", {"ref_logprobs": None}),
    ("needs old_logprobs", {"old_logprobs": None, "objective": PolicyObjective(kl_target="old")}),
    ("pass it as denominator", {"objective": PolicyObjective(aggregation="constant")}),
    ("denominator must be above 0", {"denominator": 0}),
    ("spans.row", {"spans": Spans(*torch.tensor([[4], [0], [1], [1]]))}),
    ("start <= stop <= 7", {"spans": Spans(*torch.tensor([[0], [0], [8], [1]]))}),
]


@pytest.mark.parametrize(("message", "change"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named(message, change):
    with pytest.raises((ValueError, TypeError), match=message):
        linear_policy_loss(**make_case("cpu") | change)


@pytest.mark.gpu
@pytest.mark.parametrize("run", [from_hidden, from_logits])
def test_token_offsets_do_not_wrap_past_two_billion_logits(run):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    tokens, vocab = 14_200, 151_936
    case = {
        "hidden": torch.randn(1, tokens, 64, dtype=torch.bfloat16, device="cuda"),
        "weight": torch.randn(vocab, 64, dtype=torch.bfloat16, device="cuda") / 4,
        "token_ids": torch.randint(vocab, (1, tokens), device="cuda"),
        "mask": torch.ones(1, tokens, dtype=torch.bool, device="cuda"),
        "advantages": torch.ones(1, device="cuda"),
        "objective": PolicyObjective(aggregation="sequence_sum"),
    }
    one_chunk = {"workspace_bytes": 1 << 40} if run is from_hidden else {}
    full = run(case, **one_chunk)
    alone = run(case | {name: case[name][:, -1:] for name in ("hidden", "token_ids", "mask")})
    for name in ("logprobs", "hidden.grad"):
        assert reference.relative_error(full[name][:, -1:], alone[name]) < 5e-3
