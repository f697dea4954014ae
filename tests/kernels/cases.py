"""Inputs for the losses, and one way to call each of them."""

import torch

from polia_kernels import PolicyObjective, Spans, linear_policy_loss, policy_loss
from tests import reference

LEAVES = ("hidden", "weight", "bias")


def make_case(device, dtype=torch.float32, *, lengths=(7, 3, 0, 5), size=24, vocab=157, **options):
    """A ragged batch with overlapping spans, and old log-probs far enough off to clip on both sides."""
    shape = len(lengths), max(lengths)
    hidden, weight = torch.randn(*shape, size).to(dtype), (torch.randn(vocab, size) * 2 / size**0.5).to(dtype)
    token_ids = torch.randint(5, vocab, shape)
    distribution = reference.log_softmax(hidden.float() @ weight.float().T, options.get("temperature", 1.0))
    logprobs = distribution.gather(-1, token_ids[..., None])[..., 0]
    spans = [(len(lengths) - 1, 1, 3, 0.7), (0, 2, 6, -1.5), (0, 4, 7, 0.4), (1, 2, 2, 9.0)]
    case = {
        "hidden": hidden,
        "weight": weight,
        "token_ids": token_ids,
        "mask": torch.arange(shape[1]) < torch.tensor(lengths)[:, None],
        "advantages": torch.randn(shape[0]),
        "spans": Spans(*(torch.tensor(column, device=device) for column in zip(*spans, strict=True))),
        "old_logprobs": logprobs + 0.3 * torch.randn(shape),
        "ref_logprobs": logprobs + 0.5 * torch.randn(shape),
        "objective": PolicyObjective(kl_coef=0.05),
    } | options
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in case.items()}


def _logits(leaves):
    return torch.nn.functional.linear(leaves["hidden"], leaves["weight"], leaves.get("bias"))


def run_loss(function, case, dtype, scale):
    leaves = {
        name: case[name].detach().to(dtype or case[name].dtype).requires_grad_() for name in LEAVES if name in case
    }
    loss, logprobs, metrics = function(leaves, {name: value for name, value in case.items() if name not in LEAVES})
    (loss * scale).backward()
    gradients = {f"{name}.grad": leaf.grad.double() / scale for name, leaf in leaves.items()}
    return {"loss": loss.detach(), "logprobs": logprobs.detach()} | metrics | gradients


def from_hidden(case, scale=1.0, **options):
    return run_loss(lambda leaves, rest: linear_policy_loss(**leaves, **rest, **options), case, None, scale)


def from_logits(case, scale=1.0):
    def loss(leaves, rest):
        # A model that holds its logits has capped them itself.
        logits, cap = _logits(leaves), rest.pop("softcap", None)
        return policy_loss(logits if cap is None else cap * (logits / cap).tanh(), **rest)

    return run_loss(loss, case, None, scale)


def in_float64(case):
    return run_loss(lambda leaves, rest: reference.policy_loss(_logits(leaves), **rest), case, torch.float64, 1.0)


def assert_agree(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if value.any():
            assert reference.relative_error(actual[name], value) < tolerance, name
        else:
            assert not actual[name].any(), name
