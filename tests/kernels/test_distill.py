import json
import math
from pathlib import Path

import pytest
import torch
from torch.nn.functional import linear
from torch.nn.utils.rnn import pad_sequence

from polia_kernels import DistillObjective, evidence_gate, evidence_scores, linear_distill_loss, linear_reverse_kl
from tests import reference
from tests.kernels.cases import assert_agree, make_case, run_loss

# Outputs of the V-Zero authors' implementation; the file names its source.
AUTHORS_CASES = json.loads((Path(__file__).parent / "vzero_cases.json").read_text())["cases"]


def padded(sequences, device, fill=math.nan):
    return pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True, padding_value=fill).to(
        device
    )


@pytest.mark.parametrize("case", AUTHORS_CASES, ids=lambda case: case["name"])
@pytest.mark.parametrize(("theirs", "ours"), [("token-mean", "token_mean"), ("seq-mean-token-mean", "sequence_mean")])
def test_the_authors_numbers(case, theirs, ours, row_device):
    inputs, expected = case["inputs"], case["outputs"]
    names = "teacher_pos_logprobs", "teacher_neg_logprobs", "student_logprobs", "old_logprobs"
    positive, negative, student, old = (padded(inputs[name], row_device) for name in names)
    mask, group_ids = ~student.isnan(), torch.tensor(inputs["group_ids"], device=row_device)
    alpha, gamma = case["params"]["alpha"], case["params"]["gamma"]
    gate = evidence_gate(positive, negative, mask, group_ids, alpha=alpha, gamma=gamma)
    assert evidence_scores(positive, negative, mask, gamma=gamma).tolist() == pytest.approx(
        expected["scores"], abs=1e-5
    )
    assert gate.tolist() == pytest.approx(expected["weights"], abs=1e-5)

    # A vocabulary of two, in which token 0 has the case's log-prob.
    logprobs = student.nan_to_num(-1).requires_grad_()
    hidden = torch.stack([logprobs, torch.log(-torch.expm1(logprobs))], dim=-1)
    lm_head, token_ids = torch.eye(2, device=row_device), torch.zeros_like(mask, dtype=torch.int64)
    objective = DistillObjective(aggregation=ours)
    loss = linear_distill_loss(
        hidden, lm_head, token_ids, mask, positive, gate, old_logprobs=old, objective=objective
    ).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected[theirs]["loss"], abs=1e-5)
    gradient = padded(expected[theirs]["grad_student_logprobs"], row_device, 0.0)
    torch.testing.assert_close(logprobs.grad, gradient, rtol=0, atol=1e-5)


@pytest.mark.parametrize("per_token", [False, True])
def test_the_gate_matches_plain_python(per_token, device):
    lengths, group_ids = [4, 0, 6, 3, 1, 5, 2], [9, 9, -2, 9, -2, -2, 5]
    positive, negative = ([(-3 * torch.rand(length)).tolist() for length in lengths] for _ in range(2))
    options = {"alpha": 0.8, "gamma": 2.5, "per_token": per_token}
    views = padded(positive, device).requires_grad_(), padded(negative, device)
    gate = evidence_gate(*views, ~views[0].isnan(), torch.tensor(group_ids, device=device), **options)
    assert not gate.requires_grad
    for actual, expected in zip(gate, reference.evidence_gate(positive, negative, group_ids, **options), strict=True):
        assert actual.flatten()[: len(expected)].tolist() == pytest.approx(expected, abs=1e-5)


def student_case(device, dtype=torch.float32, **options):
    case = make_case(device, dtype, **options)
    kept = "hidden", "weight", "token_ids", "mask", *options.keys() - {"lengths", "vocab", "size"}
    return {name: case[name] for name in kept} | {"gate": 2 * torch.rand(len(case["mask"]), device=device)}, case


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "excluded_ids": [1, 2], "denominator": 9, "bias": torch.linspace(-1, 1, 157)},
        {"sampler_logprobs": torch.linspace(-9, -4, 90).view(3, 30), "importance_weights": torch.tensor([0.5, 1, 2])},
        {"objective": DistillObjective(0.1, 0.3, dual_clip=1.5, gap_clip=0.4, aggregation="token_mean")},
    ],
)
def test_the_distillation_loss_matches_float64(options, row_device):
    case, policy_case = student_case(row_device, lengths=(30, 0, 20), **{"objective": DistillObjective()} | options)
    case["gate"] = 2 * torch.rand_like(policy_case["old_logprobs"])
    case["teacher_logprobs"] = policy_case["ref_logprobs"] + 15 * torch.randn_like(case["gate"]).trunc()
    case["old_logprobs"] = policy_case["old_logprobs"] + torch.randn_like(case["gate"])
    case["old_logprobs"][0, :6] += torch.tensor([25.0, -25] * 3, device=row_device)
    actual = run_loss(lambda leaves, rest: linear_distill_loss(**leaves, **rest), case, None, 2.0)
    expected = run_loss(
        lambda leaves, rest: reference.distill_loss(linear(*leaves.values()), **rest), case, torch.float64, 1
    )
    assert_agree(actual, expected)


def exact_kl(case, teacher, **options):
    named = dict(zip(("teacher_hidden", "teacher_weight", "teacher_bias"), teacher, strict=False))
    return run_loss(lambda leaves, rest: linear_reverse_kl(**leaves, **named, **rest, **options), case, None, 4.0)


def exact_kl_in_float64(case, teacher):
    logits = linear(*(part.double() for part in teacher))
    return run_loss(
        lambda leaves, rest: reference.reverse_kl(linear(*leaves.values()), logits, **rest), case, torch.float64, 1
    )


def other_teacher(case, vocab, scale=1.0):
    hidden = case["hidden"]
    parts = torch.randn(*hidden.shape[:2], 40) * scale, torch.randn(vocab, 40) / 3, torch.randn(vocab) + 20
    return [part.to(hidden) for part in parts]


@pytest.mark.parametrize(("teacher_vocab", "scale"), [(157, 1), (150, 1), (200, 1), (157, 40)])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.6, "excluded_ids": [0, 3], "bias": torch.linspace(-1, 1, 157), "aggregation": "token_mean"}],
)
@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
def test_the_exact_kl_matches_float64(teacher_vocab, scale, options, row_device):
    case, _ = student_case(row_device, **options)
    case["token_ids"].clamp_(max=149)
    case["gate"][1] = 0
    teacher = other_teacher(case, teacher_vocab, scale)
    assert_agree(exact_kl(case, teacher, workspace_bytes=8000), exact_kl_in_float64(case, teacher))


@pytest.mark.parametrize("distance", [2.0**-3, 2.0**-7, 2.0**-11])
@pytest.mark.parametrize("sharpness", [1, 8])
def test_the_exact_kl_keeps_its_digits_when_the_models_nearly_agree(distance, sharpness, row_device):
    """The inputs lie on a grid on which fp32 logits are exact, so all error is the loss's own."""
    case, _ = student_case(row_device)
    case["hidden"], case["weight"] = (case["hidden"] * sharpness).round(), (case["weight"] * 8).round() / 8
    teacher = case["hidden"] + distance * torch.randn_like(case["hidden"]).round(), case["weight"]
    expected = exact_kl_in_float64(case, teacher)
    assert expected["kl"] < 4 * distance**2
    assert_agree(exact_kl(case, teacher), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 5e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize("near", [False, True])
def test_the_exact_kl_in_half_precision(dtype, tolerance, near, device):
    case, _ = student_case(device, dtype, lengths=(20, 16, 12))
    close = case["hidden"] + 0.02 * torch.randn_like(case["hidden"]), case["weight"]
    teacher = close if near else other_teacher(case, 160)
    assert_agree(exact_kl(case, teacher), exact_kl_in_float64(case, teacher), tolerance)


@pytest.mark.parametrize("vocabs", [(151_936, 152_064), (152_064, 151_936)])
def test_a_teacher_equal_to_the_student_but_for_padding_gives_zero(vocabs, device):
    case, _ = student_case(device, vocab=152_064, size=16)
    case["token_ids"].clamp_(max=151_000)
    case["hidden"], weight = case["hidden"].round(), (case["weight"] * 8).round() / 8
    actual = exact_kl(case | {"weight": weight[: vocabs[0]]}, (case["hidden"], weight[: vocabs[1]]))
    assert actual["loss"] == 0
    assert not actual["hidden.grad"].any() and not actual["weight.grad"].any()


def test_the_teachers_states_under_a_false_mask_have_no_effect(device):
    case, _ = student_case(device)
    hidden, *lm_head = other_teacher(case, 157)
    dirty = hidden.masked_fill(~case["mask"][..., None], math.nan)
    torch.testing.assert_close(exact_kl(case, (dirty, *lm_head)), exact_kl(case, (hidden, *lm_head)), rtol=0, atol=0)


def test_all_three_run_under_compile_in_one_graph(device):
    case, policy_case = student_case(device)
    teacher, tokens = other_teacher(case, 200)[:2], (case["token_ids"], case["mask"])
    views = policy_case["old_logprobs"], policy_case["ref_logprobs"]

    def total_loss(hidden, weight):
        gate = evidence_gate(*views, case["mask"], torch.zeros(4, dtype=torch.int64, device=device), per_token=True)
        sampled = linear_distill_loss(hidden, weight, *tokens, views[0], gate).loss
        return sampled + linear_reverse_kl(hidden, weight, *teacher, *tokens, gate).loss

    leaves = case["hidden"].requires_grad_(), case["weight"].requires_grad_()
    losses = total_loss(*leaves), torch.compile(total_loss, fullgraph=True, backend="aot_eager")(*leaves)
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, leaves)) for loss in losses))
