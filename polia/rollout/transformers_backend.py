"""Samples from the trainer's own model, so there are no weights to copy."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from polia_kernels.head import Head, compute_dtype

from ..errors import DivergedError
from ..models.families import can_pack
from ..models.prompts import Prompt
from ..models.sharding import UnshardedCopy
from ..segments import Segment
from .decoders import CopyingDecoder, Decoder, SharedPrefixDecoder
from .interface import Completion, Sampling
from .linears import prepack_linear, prepacked_linears

# Reading tokens makes the host wait for the GPU, and then the GPU for the host. So it reads several at once.
_GPU_TOKENS_PER_READ = 8
# On a CPU `multinomial` draws a number for every token, which for a large vocabulary costs more than the lm_head.
_LARGEST_CPU_MULTINOMIAL = 4096

_Unfinished = tuple[list[int], list[float]]  # a rollout's tokens so far, and their log-probs


class TransformersRollout:
    """A sharded model is sampled from an unsharded copy, so that ranks need not keep step."""

    def __init__(self, model: PreTrainedModel, copy_to: tuple[torch.device, torch.dtype] | None = None) -> None:
        self._copy = UnshardedCopy(model, *copy_to) if copy_to else None
        self._model = self._copy.model if self._copy else model

    def sync_weights(self) -> None:
        if self._copy:
            self._copy.fill()

    def sleep(self) -> None:
        if self._copy:
            self._copy.release()

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        model = self._model
        was_training = model.training
        model.eval()
        try:
            sampler = _TokenSampler(model, sampling)
            # A cached tower seldom runs, and must round alike wherever it does.
            with prepacked_linears(model.get_decoder() if getattr(model, "vision_cache", None) else model.base_model):
                decoders = _decoders(model, [prompt.segment for prompt in prompts], sampling.max_tokens)
                return [group for groups in map(sampler.complete, decoders) for group in groups]
        finally:
            model.train(was_training)


def _decoders(model: PreTrainedModel, prompts: Sequence[Segment], max_tokens: int) -> Iterator[Decoder]:
    if not can_pack(model.config):
        yield from (CopyingDecoder(model, prompt) for prompt in prompts)
    elif model.device.type == "cuda":
        from .static_decoder import StaticDecoder  # needs Triton

        yield StaticDecoder(model, prompts, max_tokens)
    else:
        yield SharedPrefixDecoder(model, prompts)


def _projection(head: nn.Linear) -> Callable[[Tensor], Tensor]:
    """States [N, H] -> fp32 logits [N, V], the same that the loss will see."""
    dtype = compute_dtype(head.weight)
    prepacked = prepack_linear(head) if dtype == torch.float32 else None
    return prepacked or Head(head.weight, head.bias, dtype).logits


class _TokenSampler:
    def __init__(self, model: PreTrainedModel, sampling: Sampling) -> None:
        self._project = _projection(model.get_output_embeddings())
        self._sampling = sampling
        self._excluded = torch.tensor(sampling.excluded_ids, dtype=torch.int64, device=model.device)
        self._generator = torch.Generator(model.device).manual_seed(sampling.seed)
        self._tokens_per_read = _GPU_TOKENS_PER_READ if model.device.type == "cuda" else 1

    def complete(self, decoder: Decoder) -> list[list[Completion]]:
        size, stop_ids = self._sampling.group_size, self._sampling.stop_ids
        decoder.select(torch.arange(len(decoder.states)).repeat_interleave(size))
        sequences: list[_Unfinished] = [([], []) for _ in range(len(decoder.states))]
        running, unread = sequences, []
        for remaining in reversed(range(self._sampling.max_tokens)):
            tokens, logprobs = self._draw(decoder.states)
            unread.append((tokens, logprobs))
            if len(unread) == self._tokens_per_read or not remaining:
                self._extend(running, unread)
                unread.clear()
                unfinished = [index for index, (token_ids, _) in enumerate(running) if token_ids[-1] not in stop_ids]
                if not unfinished or not remaining:
                    break
                if len(unfinished) < len(running):
                    decoder.select(torch.tensor(unfinished))
                    running, tokens = [running[index] for index in unfinished], tokens[unfinished]
            decoder.advance(tokens)
        completions = [Completion(ids, logprobs, truncated=ids[-1] not in stop_ids) for ids, logprobs in sequences]
        return [completions[start : start + size] for start in range(0, len(completions), size)]

    def _extend(self, sequences: list[_Unfinished], steps: list[tuple[Tensor, Tensor]]) -> None:
        """Adds each step's tokens and log-probs to the sequences, up to a sequence's end token."""
        tokens, logprobs = (torch.stack(part, dim=1).tolist() for part in zip(*steps, strict=True))
        for sequence, own_tokens, own_logprobs in zip(sequences, tokens, logprobs, strict=True):
            for token, logprob in zip(own_tokens, own_logprobs, strict=True):
                if not math.isfinite(logprob):
                    raise DivergedError("the model's logits are not finite; if training diverged, lower learning_rate")
                sequence[0].append(token)
                sequence[1].append(logprob)
                if token in self._sampling.stop_ids:
                    break

    def _draw(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """States [N, H] -> tokens [N] and their log-probs [N]."""
        temperature = self._sampling.temperature
        logits = self._project(states).index_fill_(1, self._excluded, -torch.inf)
        logprobs = logits.div_(temperature or 1.0).log_softmax(dim=1)
        if temperature == 0:
            tokens = logprobs.argmax(dim=1, keepdim=True)
        else:
            # NaN is cleared because multinomial would answer it by disabling the GPU. The caller reports it.
            tokens = self._choose(logprobs.exp().nan_to_num_(nan=1.0))
        return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]

    def _choose(self, probabilities: Tensor) -> Tensor:
        """[N, V] -> [N, 1]."""
        if probabilities.is_cuda or probabilities.shape[1] <= _LARGEST_CPU_MULTINOMIAL:
            return torch.multinomial(probabilities, 1, generator=self._generator)
        cumulative = probabilities.cumsum(dim=1, dtype=torch.float64)
        shares = torch.rand((len(cumulative), 1), dtype=torch.float64, generator=self._generator)
        return torch.searchsorted(cumulative, shares * cumulative[:, -1:], right=True)
