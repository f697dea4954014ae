"""Samples from the trainer's own model, so there are no weights to copy."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from polia_kernels.head import Head, compute_dtype

from ..errors import PoliaError
from ..models.families import can_pack
from ..models.prompts import Prompt
from .decoders import CopyingDecoder, Decoder, SharedPrefixDecoder
from .interface import Completion, Sampling


class TransformersRollout:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[list[Completion]]:
        model, segments = self._model, [prompt.segment for prompt in prompts]
        was_training = model.training
        model.eval()
        try:
            sampler = _Sampler(model, sampling)
            if can_pack(model.config):
                return sampler.complete(SharedPrefixDecoder(model, segments))
            return [group for segment in segments for group in sampler.complete(CopyingDecoder(model, segment))]
        finally:
            model.train(was_training)


class _Sampler:
    def __init__(self, model: PreTrainedModel, sampling: Sampling) -> None:
        layer = model.get_output_embeddings()
        # The loss's own projection, so that both see the same logits.
        self._head = Head(layer.weight, layer.bias, compute_dtype(layer.weight))
        self._sampling = sampling
        self._excluded = torch.tensor(sampling.excluded_ids, dtype=torch.int64, device=model.device)
        self._generator = torch.Generator(model.device).manual_seed(sampling.seed)

    def complete(self, decoder: Decoder) -> list[list[Completion]]:
        size, stop_ids = self._sampling.group_size, self._sampling.stop_ids
        decoder.select(torch.arange(len(decoder.states)).repeat_interleave(size))
        drafts: list[tuple[list[int], list[float]]] = [([], []) for _ in range(len(decoder.states))]
        running = drafts
        for remaining in reversed(range(self._sampling.max_tokens)):
            tokens, logprobs = self._draw(decoder.states)
            for draft, token, logprob in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
                if not math.isfinite(logprob):
                    raise PoliaError("the model's logits are not finite; if training diverged, lower learning_rate")
                draft[0].append(token)
                draft[1].append(logprob)
            unfinished = [row for row, (token_ids, _) in enumerate(running) if token_ids[-1] not in stop_ids]
            if not unfinished or not remaining:
                break
            if len(unfinished) < len(running):
                decoder.select(torch.tensor(unfinished))
                running, tokens = [running[row] for row in unfinished], tokens[unfinished]
            decoder.advance(tokens)
        completions = [Completion(ids, logprobs, truncated=ids[-1] not in stop_ids) for ids, logprobs in drafts]
        return [completions[start : start + size] for start in range(0, len(completions), size)]

    def _draw(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """States [N, H] -> tokens [N] and their log-probs [N]."""
        temperature = self._sampling.temperature
        logits = self._head.logits(states).index_fill_(1, self._excluded, -torch.inf)
        logprobs = logits.div_(temperature or 1.0).log_softmax(dim=1)
        if temperature == 0:
            tokens = logprobs.argmax(dim=1, keepdim=True)
        else:
            # NaN is cleared because multinomial would answer it by disabling the GPU. The caller reports it.
            tokens = torch.multinomial(logprobs.exp().nan_to_num_(nan=1.0), 1, generator=self._generator)
        return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]
