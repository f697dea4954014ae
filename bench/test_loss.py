"""Forward and backward of the losses, from hidden states to the gradients of hidden and weight."""

from functools import lru_cache, partial

import pytest
import torch

from bench.conftest import DEVICE
from bench.loss_inputs import Case, exact_gradients, gradient_error, make_batch, token_losses
from bench.loss_peers import ON_GPU, ROWS, SPARSE_TOLERANCE, TRL_COLUMNS
from polia_kernels import linear_reverse_kl

BARE = "bare products"
LEADERS = ["polia", BARE, "polia, sparse", "TRL", "Liger on logits", "torch.compile"]
EVERYONE = LEADERS + [row for row in ROWS if row not in LEADERS and "filtered" not in row]
RAGGED = [row + suffix for suffix in ("", ", filtered") for row in ("polia", "TRL", "Liger on logits", "torch.compile")]
HEADS = [(2048, 151_936), (2560, 248_320), (3584, 152_064)] if ON_GPU else [(576, 49_152)]
DRY_RUN = Case(48, 128, 4096)

if ON_GPU:
    PLAN = {Case(512, *HEADS[0]): EVERYONE, Case(4096, *HEADS[0]): LEADERS, Case(16_384, *HEADS[0]): EVERYONE}
    PLAN |= {Case(65_536, *HEADS[0]): LEADERS} | {Case(16_384, *head): LEADERS for head in HEADS[1:]}
    PLAN |= {Case(16_384, *HEADS[0], "frozen"): LEADERS, Case(16_384, *HEADS[0], "ragged"): RAGGED}
else:
    PLAN = {Case(512, *HEADS[0]): EVERYONE, Case(4096, *HEADS[0], "real"): LEADERS}
    PLAN |= {Case(16_384, *HEADS[0]): [*LEADERS, "torch.compile, chunked"]}
    PLAN |= {Case(2048, *HEADS[0], "frozen"): LEADERS, Case(4096, *HEADS[0], "ragged"): RAGGED}


def pytest_generate_tests(metafunc):
    """Rows of one case run side by side, and share its inputs."""
    dry_run = metafunc.config.getoption("--dry-run")
    if metafunc.function is test_reverse_kl:
        cases = [DRY_RUN] if dry_run else [Case(16_384 if ON_GPU else 1024, *head) for head in HEADS]
        plan = {case: ["polia", BARE, "TRL"] for case in cases}
    else:
        plan = {DRY_RUN: EVERYONE, DRY_RUN._replace(kind="ragged"): RAGGED} if dry_run else PLAN
    pairs = [pytest.param(case, row, id=f"{case}-{row}") for case, rows in plan.items() for row in rows]
    metafunc.parametrize(("case", "row"), pairs)


def rounds(case):
    if ON_GPU:
        return min(30, max(3, 80_000 // case.tokens))
    return 5 if case.tokens <= 512 else 2 if case.tokens <= 4096 else 1


@lru_cache(maxsize=1)
def problem(case, *, distill):
    """A batch, the teacher's hidden states if any, and the gradients in fp32."""
    batch = make_batch(case)
    per_token = [x.flatten() for x in (batch.advantages[:, None].expand_as(batch.mask), batch.ref_logprobs)]
    teacher = batch.hidden.detach() + torch.randn_like(batch.hidden) if distill else None

    def policy_losses(distribution, rows):
        logprobs = distribution.gather(1, batch.token_ids.flatten()[rows, None]).squeeze(1)
        return token_losses(logprobs, *(values[rows] for values in per_token), batch.kl_coef)

    def divergences(distribution, rows):
        target = (teacher.flatten(0, 1)[rows].float() @ batch.weight.detach().float().T).log_softmax(dim=1)
        return (distribution.exp() * (distribution - target)).sum(dim=1)

    return batch, teacher, exact_gradients(batch, divergences if distill else policy_losses)


def time_bare_products(measure, group, case, batch, projections):
    """The matrix products alone, in the inputs' dtype, into memory that is already there."""
    states, head = batch.hidden.detach().flatten(0, 1), batch.weight.detach()
    logits, gradients = states.new_empty(len(states), len(head)), [torch.empty_like(x) for x in (states, head)]

    def products():
        for _ in range(projections):
            torch.mm(states, head.T, out=logits)
        torch.mm(logits, head, out=gradients[0])
        if batch.weight.requires_grad:
            torch.mm(logits.T, states, out=gradients[1])

    measure(group, products, rounds(case), row=BARE)
    assert gradient_error([gradients[0][:8].float()], [logits[:8].float() @ head.float()]) < 0.01


def time_and_check(measure, benchmark, group, case, row, work, expected):
    try:
        gradients = measure(group, work, rounds(case), row=row, memory=True)
    except torch.OutOfMemoryError:
        pytest.skip(f"{row} does not fit in the memory of this {DEVICE.type} device at {case.title}")
    error = benchmark.extra_info["gradient_error"] = gradient_error(gradients, expected)
    if row == "polia, sparse":
        if len(gradients) > 1:
            benchmark.extra_info["columns_kept"] = float(gradients[1].any(dim=1).float().mean())
        assert error < SPARSE_TOLERANCE
    elif not ON_GPU:
        assert error < 1e-4
    else:
        # All others round their logits to bf16, which moves a sharp softmax by several percent.
        assert error < (5e-3 if row in ("polia", "polia, filtered") else 0.1)


def test_policy_loss(case, row, measure, benchmark):
    batch, _, expected = problem(case, distill=False)
    group = f"{'Ragged' if case.kind == 'ragged' else 'Policy'} loss: {case.title.removesuffix(', ragged')}"
    if row == BARE:
        time_bare_products(measure, group, case, batch, projections=1)
    else:
        time_and_check(measure, benchmark, group, case, row, partial(ROWS[row], batch), expected)


def test_reverse_kl(case, row, measure, benchmark, monkeypatch):
    batch, teacher, expected = problem(case, distill=True)
    group, hidden, weight = f"Reverse KL: {case.title}", batch.hidden, batch.weight
    gate = torch.ones_like(batch.advantages)

    def polia():
        arguments = hidden, weight, teacher, weight.detach(), batch.token_ids, batch.mask, gate
        return linear_reverse_kl(*arguments, aggregation="token_mean").loss

    def trl():
        kernels = pytest.importorskip("trl.kernels.chunked_divergence", reason="TRL is not installed")
        monkeypatch.setattr(kernels, "VOCAB_CHUNK_SIZE", TRL_COLUMNS)
        heads = hidden.flatten(0, 1), weight, None, teacher.flatten(0, 1), weight.detach(), None
        return kernels.ChunkedDivergenceFunction.apply(*heads, 1.0)[0].mean()

    if row == BARE:
        time_bare_products(measure, group, case, batch, projections=2)
    else:
        loss = polia if row == "polia" else trl
        time_and_check(
            measure, benchmark, group, case, row, lambda: torch.autograd.grad(loss(), batch.leaves), expected
        )
