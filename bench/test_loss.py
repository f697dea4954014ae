"""Forward and backward of the losses, from hidden states to the gradients of hidden and weight."""

from functools import lru_cache, partial

import pytest
import torch

from bench.conftest import DEVICE
from bench.loss_inputs import Case, exact_gradients, gradient_error, make_batch, token_losses
from bench.loss_peers import IMPLEMENTATIONS, ON_GPU, SPARSE_TOLERANCE, TRL_COLUMNS
from polia_kernels import linear_reverse_kl

GEMM_FLOOR = "GEMM floor"
LEADERS = ["polia", GEMM_FLOOR, "polia, sparse", "TRL", "Liger on logits", "torch.compile"]
EVERYONE = LEADERS + [name for name in IMPLEMENTATIONS if name not in LEADERS and "filtered" not in name]
FILTERABLE = ["polia", "TRL", "Liger on logits", "torch.compile"]
RAGGED = [name + suffix for suffix in ("", ", filtered") for name in FILTERABLE]
LM_HEADS = [(2048, 151_936), (2560, 248_320), (3584, 152_064)] if ON_GPU else [(576, 49_152)]
DRY_RUN = Case(48, 128, 4096)

if ON_GPU:
    PLAN = {Case(512, *LM_HEADS[0]): EVERYONE, Case(4096, *LM_HEADS[0]): LEADERS, Case(16_384, *LM_HEADS[0]): EVERYONE}
    PLAN |= {Case(65_536, *LM_HEADS[0]): LEADERS} | {Case(16_384, *lm_head): LEADERS for lm_head in LM_HEADS[1:]}
    PLAN |= {Case(16_384, *LM_HEADS[0], "frozen"): LEADERS, Case(16_384, *LM_HEADS[0], "ragged"): RAGGED}
else:
    PLAN = {Case(512, *LM_HEADS[0]): EVERYONE, Case(4096, *LM_HEADS[0], "real"): LEADERS}
    PLAN |= {Case(16_384, *LM_HEADS[0]): [*LEADERS, "torch.compile, chunked"]}
    PLAN |= {Case(2048, *LM_HEADS[0], "frozen"): LEADERS, Case(4096, *LM_HEADS[0], "ragged"): RAGGED}


def pytest_generate_tests(metafunc):
    """Implementations of one case run side by side, and share its inputs."""
    dry_run = metafunc.config.getoption("--dry-run")
    if metafunc.function is test_reverse_kl:
        cases = [DRY_RUN] if dry_run else [Case(16_384 if ON_GPU else 1024, *lm_head) for lm_head in LM_HEADS]
        plan = {case: ["polia", GEMM_FLOOR, "TRL"] for case in cases}
    else:
        plan = {DRY_RUN: EVERYONE, DRY_RUN._replace(kind="ragged"): RAGGED} if dry_run else PLAN
    parameters = [pytest.param(case, name, id=f"{case}-{name}") for case, names in plan.items() for name in names]
    metafunc.parametrize(("case", "implementation"), parameters)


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

    def policy_losses(distribution, tokens):
        logprobs = distribution.gather(1, batch.token_ids.flatten()[tokens, None]).squeeze(1)
        return token_losses(logprobs, *(values[tokens] for values in per_token), batch.kl_coef)

    def divergences(distribution, tokens):
        target = (teacher.flatten(0, 1)[tokens].float() @ batch.weight.detach().float().T).log_softmax(dim=1)
        return (distribution.exp() * (distribution - target)).sum(dim=1)

    return batch, teacher, exact_gradients(batch, divergences if distill else policy_losses)


def time_gemm_floor(measure, group, case, batch, projections):
    """The GEMMs alone, in the inputs' dtype, into memory that is already there."""
    states, lm_head = batch.hidden.detach().flatten(0, 1), batch.weight.detach()
    logits, gradients = states.new_empty(len(states), len(lm_head)), [torch.empty_like(x) for x in (states, lm_head)]

    def gemms():
        for _ in range(projections):
            torch.mm(states, lm_head.T, out=logits)
        torch.mm(logits, lm_head, out=gradients[0])
        if batch.weight.requires_grad:
            torch.mm(logits.T, states, out=gradients[1])

    measure(group, gemms, rounds(case), row=GEMM_FLOOR)
    assert gradient_error([gradients[0][:8].float()], [logits[:8].float() @ lm_head.float()]) < 0.01


def time_and_check(measure, benchmark, group, case, implementation, work, expected):
    try:
        gradients = measure(group, work, rounds(case), row=implementation, memory=True)
    except torch.OutOfMemoryError:
        pytest.skip(f"{implementation} does not fit in the memory of this {DEVICE.type} device at {case.title}")
    error = benchmark.extra_info["gradient_error"] = gradient_error(gradients, expected)
    if implementation == "polia, sparse":
        if len(gradients) > 1:
            benchmark.extra_info["columns_kept"] = float(gradients[1].any(dim=1).float().mean())
        assert error < SPARSE_TOLERANCE
    elif not ON_GPU:
        assert error < 1e-4
    else:
        # All others round their logits to bf16, which moves a sharp softmax by several percent.
        assert error < (5e-3 if implementation in ("polia", "polia, filtered") else 0.1)


def test_policy_loss(case, implementation, measure, benchmark):
    batch, _, expected = problem(case, distill=False)
    group = f"{'Ragged' if case.kind == 'ragged' else 'Policy'} loss: {case.title.removesuffix(', ragged')}"
    if implementation == GEMM_FLOOR:
        time_gemm_floor(measure, group, case, batch, projections=1)
    else:
        time_and_check(
            measure, benchmark, group, case, implementation, partial(IMPLEMENTATIONS[implementation], batch), expected
        )


def test_reverse_kl(case, implementation, measure, benchmark, monkeypatch):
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

    if implementation == GEMM_FLOOR:
        time_gemm_floor(measure, group, case, batch, projections=2)
    else:
        loss = polia if implementation == "polia" else trl
        time_and_check(
            measure, benchmark, group, case, implementation, lambda: torch.autograd.grad(loss(), batch.leaves), expected
        )
