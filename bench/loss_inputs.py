"""Batches for the loss benchmarks, and their gradients in fp32."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from bench.conftest import DEVICE

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A logit is NOISE * N(0, 1) - DECAY * log(rank). The two are fitted to REAL_MODEL's entropy on its own samples,
# and to the share of its vocabulary that carries 99% of a batch's logit gradient.
NOISE, DECAY = 5.25, 1.92
QUESTIONS = [
    "Describe a photograph of a busy harbour in detail.",
    "A shelf holds 17 red and 26 blue books. Nine are lent out. How many remain? Reason step by step.",
    "Explain how to read a bar chart.",
    "How can one tell a cat from a fox in a blurry picture?",
    "List the objects on a kitchen table as JSON, each with a bounding box.",
    "Explain why the sky is blue.",
    "Find the area of a triangle with sides 5, 12 and 13, step by step.",
    "Write a Python function that crops an image, and explain it.",
]
_TOKENS_AT_ONCE = 4096 if DEVICE.type == "cuda" else 512


class Case(NamedTuple):
    tokens: int  # padding included
    hidden_size: int
    vocab: int
    kind: str = "dense"  # or "frozen", "ragged", "real"

    def __str__(self):
        return f"{self.tokens}x{self.hidden_size}x{self.vocab}-{self.kind}"

    @property
    def title(self):
        shape = f"{self.tokens:,} x {self.hidden_size:,} x {self.vocab:,}"
        return shape if self.kind == "dense" else f"{shape}, {self.kind}"


@dataclass
class Batch:
    hidden: Tensor  # [B, T, H]
    weight: Tensor  # [V, H]
    token_ids: Tensor  # [B, T]
    mask: Tensor  # [B, T]
    advantages: Tensor  # [B]
    ref_logprobs: Tensor  # [B, T]
    kl_coef: float
    denominator: int  # the loss is a mean over tokens
    is_dense: bool

    @property
    def leaves(self):
        return [leaf for leaf in (self.hidden, self.weight) if leaf.requires_grad]

    def unmasked(self, values):
        """[B, T, ...] -> [N, ...], for the peers that take a flat list of tokens."""
        return values.flatten(0, 1) if self.is_dense else values[self.mask]

    def without_tied_rollouts(self):
        kept = self.advantages.nonzero().squeeze(1)
        names = "hidden", "token_ids", "mask", "advantages", "ref_logprobs"
        return replace(self, **{name: getattr(self, name)[kept] for name in names})


def token_losses(logprobs, advantages, ref_logprobs, kl_coef):
    ratio, k = (logprobs - logprobs.detach()).exp(), ref_logprobs - logprobs
    losses = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return losses + kl_coef * (k.exp() - k - 1) if kl_coef else losses


@contextmanager
def _fast_fp32():
    """TF32 holds bf16 inputs exactly, and rounds a logit gradient 8 times less than bf16 does."""
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def _fitted_lm_head(case, length):
    hidden = NOISE * torch.randn(case.tokens // length, length, case.hidden_size)
    weight = torch.randn(case.vocab, case.hidden_size) / case.hidden_size**0.5
    # One feature is constant, and carries the words' frequencies. Their order is random: the worst for a gather.
    hidden[..., 0] = constant = NOISE * case.hidden_size**0.5 / 2
    weight[:, 0] = (20 - DECAY * torch.randperm(case.vocab).add(1).log()) / constant
    return hidden.to(DTYPE), weight.to(DTYPE)


def _real_lm_head(case, length):
    """The model's last hidden states while it samples answers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=DTYPE).to(DEVICE)
    chats = [[{"role": "user", "content": QUESTIONS[i % len(QUESTIONS)]}] for i in range(case.tokens // length)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    lengths = {"min_new_tokens": length, "max_new_tokens": length}
    output = model.generate(**prompts, **sampling, **lengths, return_dict_in_generate=True, output_hidden_states=True)
    return torch.stack([layers[-1][:, -1] for layers in output.hidden_states], dim=1), model.lm_head.weight.detach()


def make_batch(case):
    """Tokens are sampled from the lm_head's own softmax. A ragged batch has no KL term, and a third of it is tied."""
    torch.manual_seed(0)
    length = min(512 if DEVICE.type == "cuda" else 128, case.tokens // 4)
    with DEVICE, _fast_fp32():
        hidden, weight = (_real_lm_head if case.kind == "real" else _fitted_lm_head)(case, length)
        lm_head, token_ids, logprobs = weight.float(), [], []
        for states in hidden.flatten(0, 1).split(_TOKENS_AT_ONCE):
            distribution = (states.float() @ lm_head.T).log_softmax(dim=1)
            token_ids.append(distribution.exp().div_(torch.empty_like(distribution).exponential_()).argmax(dim=1))
            logprobs.append(distribution.gather(1, token_ids[-1][:, None]))
        shape = hidden.shape[:2]
        mask, advantages = torch.ones(shape, dtype=torch.bool), torch.randn(len(hidden))
        if case.kind == "ragged":
            mask = torch.arange(length) < torch.linspace(length / 4, length, len(hidden))[:, None]
            advantages[1::3] = 0
        return Batch(
            hidden.requires_grad_(),
            weight.requires_grad_(case.kind != "frozen"),
            torch.cat(token_ids).view(shape),
            mask,
            advantages,
            ref_logprobs=torch.cat(logprobs).view(shape) + 0.3 * torch.randn(shape),
            kl_coef=0.0 if case.kind == "ragged" else 0.05,
            denominator=int(mask.sum()),
            is_dense=case.kind != "ragged",
        )


def exact_gradients(batch, losses_of):
    """`losses_of(log_softmax [n, V], tokens)` gives the losses of a slice of the flattened tokens."""
    hidden, weight = (x.detach().float().requires_grad_(x.requires_grad) for x in (batch.hidden, batch.weight))
    with _fast_fp32():
        for start in range(0, batch.mask.numel(), _TOKENS_AT_ONCE):
            tokens = slice(start, start + _TOKENS_AT_ONCE)
            losses = losses_of((hidden.flatten(0, 1)[tokens] @ weight.T).log_softmax(dim=1), tokens)
            ((losses * batch.mask.flatten()[tokens]).sum() / batch.denominator).backward()
    return [leaf.grad for leaf in (hidden, weight) if leaf.requires_grad]


def gradient_error(actual, expected):
    """The larger of the hidden and the weight gradient's relative error."""
    errors = [
        (truth - gradient).norm(dim=-1).norm() / truth.norm(dim=-1).norm()
        for gradient, truth in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())
