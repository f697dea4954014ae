"""The row step on a GPU. `rows_torch` is its twin and states the contract."""

import torch
import triton
from torch import Tensor

from .row_kernels import divergence_kernel, gradient_kernel, score_kernel
from .tokens import Surrogate, Targets, excluded_columns

_BLOCK = 4096
_WARPS = 16


def score_rows(
    logits: Tensor,
    positions: Tensor,
    targets: Targets,
    surrogate: Surrogate | None,
    scores: Tensor,
    gradient: Tensor | None,
) -> None:
    objective = surrogate or (None,) * len(Surrogate._fields)
    _launch(score_kernel, logits, positions, targets, scores, gradient, *objective)


def gradient_rows(
    logits: Tensor, positions: Tensor, targets: Targets, logprobs: Tensor, factors: Tensor, gradient: Tensor
) -> None:
    _launch(gradient_kernel, logits, positions, targets, logprobs, factors, gradient)


def divergence_rows(
    logits: Tensor,
    teacher_logits: Tensor,
    positions: Tensor,
    targets: Targets,
    gates: Tensor,
    scores: Tensor,
    gradient: Tensor | None,
) -> None:
    teacher_vocab = teacher_logits.shape[1]
    _launch(divergence_kernel, logits, positions, targets, teacher_logits, teacher_vocab, gates, scores, gradient)


def _launch(kernel: triton.JITFunction, logits: Tensor, positions: Tensor, targets: Targets, *rest: object) -> None:
    if len(positions) == 0:
        return
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    vocab = logits.shape[-1]
    excluded = None if targets.excluded_ids is None else excluded_columns(targets.excluded_ids, vocab)
    # Split, so that Triton sees the stride's alignment without compiling again when T changes.
    rollout_stride = divmod(logits.stride(0), vocab)
    # Triton launches on the current device, wherever its arguments live.
    with torch.cuda.device_of(logits):
        kernel[(len(positions),)](
            *(logits, *rollout_stride, logits.stride(-2), positions, targets.token_ids, excluded),
            *(vocab, targets.token_ids.shape[1], 1 / targets.temperature),
            *rest,
            CHUNK=logits.dim() == 2,
            BLOCK=_BLOCK,
            num_warps=_WARPS,
        )
