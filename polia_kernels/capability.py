"""Decides whether a device gets the kernel that fuses the lm_head GEMM with the softmax."""

import warnings
from functools import cache

import torch

from .head import Head
from .tokens import GRAD_SCALE, Scores, Targets, zero_scores

# Tokens, hidden size and vocabulary: no multiple of a tile, and more tiles than a GPU has SMs.
_SELF_TEST_SHAPE = 300, 328, 20_001


@cache
def fuses_softmax(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `projection` runs here. It needs bf16's range, and Hopper's shared memory and TMA."""
    on_nvidia = device.type == "cuda" and torch.version.hip is None
    suited = on_nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] == 9
    return suited and passes_self_test(device, dtype)


def passes_self_test(device: torch.device, dtype: torch.dtype) -> bool:
    """Checks `projection` against plain PyTorch, since it relies on parts of Triton that change with each release."""
    try:
        with torch.autocast(device.type, enabled=False):
            agrees = all(_agrees(device, dtype, with_gradient=with_gradient) for with_gradient in (True, False))
        fault = None if agrees else "gave wrong results"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler raises errors of many types
        fault = f"failed with {error!r}"
    if fault:
        warnings.warn(f"polia's fused projection {fault} on {device}; the losses take a slower route", stacklevel=1)
    return fault is None


def _agrees(device: torch.device, dtype: torch.dtype, *, with_gradient: bool) -> bool:
    from . import projection

    count, hidden_size, vocab = _SELF_TEST_SHAPE
    generator = torch.Generator(device).manual_seed(0)
    # Multiples of 1/8, so that the plain logits are exact even in TF32.
    eighths = torch.randint(-4, 5, (count + vocab, hidden_size), generator=generator, device=device)
    hidden, weight = (eighths.float() / 8).split([count, vocab])
    positions = torch.arange(count, device=device)
    token_ids = positions[None] * (vocab // count)
    targets, scores = Targets(token_ids, token_ids >= 0, None, 1.0, None), zero_scores(token_ids)
    arguments = Head(weight, None, dtype), hidden[None], [positions], targets, scores
    (chunk,) = projection.score_chunks(*arguments, with_gradient=with_gradient)

    expected_logprobs = (hidden @ weight.T).log_softmax(dim=1)
    agrees = torch.allclose(Scores.of(scores).logprob[0], expected_logprobs[positions, token_ids[0]], rtol=0, atol=1e-3)
    if chunk.gradient is None or chunk.token_scales is None:
        return agrees
    expected_gradient = expected_logprobs.exp_().neg_().scatter_add_(1, token_ids.T, torch.ones_like(hidden[:, :1]))
    return agrees and torch.allclose(
        chunk.gradient * (chunk.token_scales[:, None] / GRAD_SCALE), expected_gradient, rtol=0.01, atol=0
    )
