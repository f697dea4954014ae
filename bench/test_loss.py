"""Forward and backward of the policy loss with a KL term, on a dense batch with a trained head."""

from functools import cache, lru_cache

import pytest
import torch

from bench.conftest import DEVICE
from polia_kernels import PolicyObjective, linear_policy_loss, policy_loss
from tests.reference import relative_error

ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
# tokens, hidden size, vocabulary
SHAPES = (
    [(512, 2048, 151_936), (4096, 2048, 151_936), (16_384, 3584, 152_064)]
    if ON_GPU
    else [(512, 576, 49_280), (4096, 576, 49_280), (512, 2048, 151_936)]
)
LENGTH = 128
KL_COEF = 0.05


@lru_cache(maxsize=1)
def inputs(tokens, size, vocab):
    """The arguments, and the first rollout's hidden gradient in fp32."""
    torch.manual_seed(0)
    with DEVICE:
        hidden = torch.randn(tokens // LENGTH, LENGTH, size).to(DTYPE).requires_grad_()
        weight = (torch.randn(vocab, size) * 2 / size**0.5).to(DTYPE).requires_grad_()
        token_ids, advantages = torch.randint(vocab, hidden.shape[:2]), torch.randn(len(hidden))
        ref_logprobs = torch.randn(token_ids.shape) - 13
    first = hidden[:1].detach().float().requires_grad_()
    plain_loss(first, weight.detach().float(), token_ids[:1], advantages[:1], ref_logprobs[:1]).backward()
    return (hidden, weight, token_ids, advantages, ref_logprobs), first.grad / len(hidden)


def plain_loss(hidden, weight, token_ids, advantages, ref_logprobs):
    logits = (hidden @ weight.T).flatten(0, 1).float()
    logprobs = -torch.nn.functional.cross_entropy(logits, token_ids.flatten(), reduction="none").view_as(token_ids)
    ratio, k = (logprobs - logprobs.detach()).exp(), ref_logprobs - logprobs
    surrogate = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None])
    return (-surrogate + KL_COEF * (k.exp() - k - 1)).mean()


@cache
def _compiled():
    return torch.compile(plain_loss, dynamic=False)


def fused(hidden, weight, token_ids, advantages, ref_logprobs, *, from_logits=False):
    function, states = (policy_loss, [hidden @ weight.T]) if from_logits else (linear_policy_loss, [hidden, weight])
    options = {"ref_logprobs": ref_logprobs, "objective": PolicyObjective(kl_coef=KL_COEF)}
    return function(*states, token_ids, torch.ones_like(token_ids, dtype=torch.bool), advantages, **options).loss


LOSSES = {
    "linear_policy_loss": fused,
    "policy_loss": lambda *arguments: fused(*arguments, from_logits=True),
    "eager": plain_loss,
    "compiled": lambda *arguments: _compiled()(*arguments),
}


@pytest.mark.parametrize("name", [*LOSSES, "bare_products"])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)), scope="module")
def test_loss(shape, name, measure):
    arguments, expected = inputs(*shape)
    hidden, weight = arguments[:2]
    group, rounds = f"loss {shape} {DTYPE}", 20 if ON_GPU else 3
    try:
        if name == "bare_products":
            states, head = hidden.detach().flatten(0, 1), weight.detach()
            outputs = states.new_empty(len(states), len(head)), torch.empty_like(states), torch.empty_like(head)
            logits, *gradients = outputs

            def products():
                torch.mm(states, head.T, out=logits)
                torch.mm(logits, head, out=gradients[0])
                torch.mm(logits.T, states, out=gradients[1])

            measure(group, products, rounds)
            assert gradients[1].isfinite().all()
            return
        gradient, _ = measure(group, lambda: torch.autograd.grad(LOSSES[name](*arguments), (hidden, weight)), rounds)
    except torch.OutOfMemoryError:
        pytest.skip(f"{name} does not fit in this device's memory")
    # The rows that round their logits to bf16 need the wider bound.
    assert relative_error(gradient[:1], expected) < (0.03 if ON_GPU else 1e-4)
