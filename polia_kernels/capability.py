"""The self-checks of the losses' kernels, and which devices can have them."""

from typing import Any

import torch
from torch import Tensor

from .fast_paths import FastPath, noise, with_gradients
from .tokens import GRAD_SCALE, Scores, Targets, zero_scores

# Tokens, hidden size and vocabulary: no multiple of a tile, and more tiles than a GPU has SMs.
_SELF_TEST_SHAPE = 300, 328, 20_001


def _row_kernels_agree(device: torch.device) -> bool:
    from . import PolicyObjective, Spans, linear_policy_loss, linear_reverse_kl, policy_loss

    # The vocabulary takes two blocks.
    hidden, weight, teacher, logprobs = noise(device, torch.float32, (2, 3, 8), (4112, 8), (2, 3, 8), (2, 2, 3))
    token_ids = torch.tensor([[1, 4100, 7], [4111, 2, 2]], device=device)
    tokens, advantages = (token_ids, token_ids != 7), torch.tensor([1.0, -0.5], device=device)
    old, reference = logprobs.detach() - 12
    spans = Spans(*(torch.tensor([value], device=device) for value in (1, 0, 2, 0.7)))
    options: dict[str, Any] = {
        "old_logprobs": old,
        "ref_logprobs": reference,
        "objective": PolicyObjective(kl_coef=0.1),
    }

    def compute() -> list[Tensor]:
        outputs = [
            linear_policy_loss(hidden, weight, *tokens, advantages, spans=spans, gradient_tolerance=0.01, **options),
            policy_loss(hidden @ weight.T, *tokens, advantages, excluded_ids=[0], **options),
            linear_reverse_kl(hidden, weight, teacher.detach(), weight.detach(), *tokens, advantages.abs()),
        ]
        return [x for own in outputs for x in (own.logprobs, *with_gradients(own.loss.expand(2), [hidden, weight]))]

    return ROW_KERNELS.matches_twin(compute)


def _projection_agrees(device: torch.device, dtype: torch.dtype) -> bool:
    return all(_agrees(device, dtype, with_gradient=with_gradient) for with_gradient in (True, False))


ROW_KERNELS = FastPath("the losses' Triton kernels", _row_kernels_agree)
FUSED_PROJECTION = FastPath("the fused projection", _projection_agrees)


def fuses_softmax(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `projection` runs here. It needs bf16's range, and Hopper's shared memory and TMA."""
    on_nvidia = device.type == "cuda" and torch.version.hip is None
    suited = on_nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] == 9
    return suited and FUSED_PROJECTION.is_on(device, dtype)


def _agrees(device: torch.device, dtype: torch.dtype, *, with_gradient: bool) -> bool:
    from . import projection
    from .head import Head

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
