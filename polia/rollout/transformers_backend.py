"""Samples from the trainer's own model, so there are no weights to copy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from polia_kernels.head import compute_dtype

from ..models.families import can_pack
from ..models.patches import has_linear_attention
from ..models.sharding import UnshardedCopy
from ..planning.peaks import PREFILL_TOKENS
from .decoders import CopyingDecoder, Decoder, SharedPrefixDecoder
from .drafts import Drafter, newest
from .draws import Draws, uniforms
from .interface import OnFinished, Partial, PartialGroup, RolloutBackend, Sampling
from .linears import prepacked_linears
from .prefill import Start, prefill

# Reading tokens makes the host wait for the GPU, and then the GPU for the host. So it reads several at once.
_STEPS_PER_READ = {"cuda": 8, "cpu": 1}


def takes_drafts(config: PreTrainedConfig) -> bool:
    """A recurrent state, or transformers' own cache, cannot give a rejected token back."""
    return can_pack(config) and not has_linear_attention(config)


class TransformersRollout(RolloutBackend):
    """A sharded model is sampled from an unsharded copy, so that ranks need not keep step."""

    def __init__(
        self,
        model: PreTrainedModel,
        copy_to: tuple[torch.device, torch.dtype] | None = None,
        draft_tokens: int | None = None,
        prefill_tokens: int = PREFILL_TOKENS,
    ) -> None:
        self._copy = UnshardedCopy(model, *copy_to) if copy_to else None
        self._model = self._copy.model if self._copy else model
        self._draft_tokens, self._prefill_tokens = draft_tokens if takes_drafts(model.config) else 0, prefill_tokens
        # Evaluation has its own, so that it cannot change how training rounds.
        self._greedy_history: tuple[list[int], ...] = ()

    def sync_weights(self) -> None:
        if self._copy:
            self._copy.fill()

    def sleep(self) -> None:
        if self._copy:
            self._copy.release()

    @torch.no_grad()
    def extend(self, groups: Sequence[PartialGroup], sampling: Sampling, on_finished: OnFinished) -> None:
        model, was_training = self._model, self._model.training
        history = self.history if sampling.temperature else self._greedy_history
        model.eval()
        try:
            draws = Draws(model.get_output_embeddings(), sampling)
            drafter = Drafter(groups, history, sampling.excluded_ids, self._draft_tokens, model.device)
            with self._decoders(groups, sampling.max_tokens) as decoders:
                any(self._decode(*pair, draws, drafter, sampling, on_finished) for pair in decoders)
        finally:
            model.train(was_training)
        if self._draft_tokens != 0:
            setattr(self, "history" if sampling.temperature else "_greedy_history", newest(history, groups))

    @contextmanager
    def _decoders(
        self, groups: Sequence[PartialGroup], max_tokens: int
    ) -> Iterator[Iterator[tuple[Decoder, Sequence[PartialGroup]]]]:
        """Each with the groups that it decodes."""
        model = self._model
        starts = [Start(x.prompt.segment, [own.token_ids for own in _running([x])]) for x in groups]
        if can_pack(model.config) and (record := _static_route(model)) is not None:
            from .static_decoder import StaticDecoder

            with prepacked_linears(*(x.linear_attn for x in model.get_decoder().layers if hasattr(x, "linear_attn"))):
                prefilled = prefill(model, starts, self._prefill_tokens)
                yield iter([(StaticDecoder(model, prefilled, max_tokens, record=record), groups)])
            return
        # A cached tower seldom runs, and must round alike wherever it does.
        with prepacked_linears(model.get_decoder() if getattr(model, "vision_cache", None) else model.base_model):
            if can_pack(model.config):
                yield iter([(SharedPrefixDecoder(model, prefill(model, starts, self._prefill_tokens)), groups)])
                return
            for rollout in _running(groups):  # only another back end can have left one partial
                rollout.token_ids, rollout.logprobs, rollout.carried = [], [], 0
            yield ((CopyingDecoder(model, x.prompt.segment, len(_running([x]))), [x]) for x in groups)

    def _decode(
        self,
        decoder: Decoder,
        groups: Sequence[PartialGroup],
        draws: Draws,
        drafter: Drafter,
        sampling: Sampling,
        on_finished: OnFinished,
    ) -> bool:
        """Returns whether `on_finished` has ended the sampling."""
        running, device, drafts = _running(groups), self._model.device, None
        drawn = [draws(decoder.first_states[:, None], uniforms(running, 1).to(device))]
        while True:
            self.decode_steps += len(drawn)
            tokens, logprobs = (torch.cat(part, dim=1).tolist() for part in zip(*drawn, strict=True))
            outcomes = zip(running, tokens, logprobs, drafts or tokens, strict=True)
            rejected = [_accept(*outcome, sampling.stop_ids) for outcome in outcomes]
            kept = [index for index, rollout in enumerate(running) if not rollout.is_done]
            if len(kept) < len(running):
                done, groups = [x for x in groups if x.is_done], [x for x in groups if not x.is_done]
                if (is_enough := any(list(map(on_finished, done)))) or not kept:
                    return is_enough
            if len(kept) < len(running) or any(rejected):
                decoder.keep(torch.tensor(kept), torch.tensor([rejected[index] for index in kept]))
                running = [running[index] for index in kept]
            if drafts := drafter.guess(running):
                inputs = torch.tensor([[x.token_ids[-1], *own] for x, own in zip(running, drafts, strict=True)])
                shares = uniforms(running, inputs.shape[1]).to(device)
                drawn = [draws(decoder.advance(inputs.to(device)), shares)]
                continue
            steps = min(_STEPS_PER_READ[device.type], max(x.limit - len(x.token_ids) for x in running))
            last, drawn = torch.tensor([x.token_ids[-1:] for x in running], device=device), []
            for shares in uniforms(running, steps).to(device).split(1, dim=1):
                drawn.append(draws(decoder.advance(drawn[-1][0] if drawn else last), shares))


def _running(groups: Sequence[PartialGroup]) -> list[Partial]:
    return [member for group in groups for member in group.members if not member.is_done]


def _accept(rollout: Partial, tokens: list[int], logprobs: list[float], fed: list[int], stops: frozenset[int]) -> int:
    """Each token was drawn as if those `fed` had come before it. Returns how many were drawn in vain."""
    for index, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True)):
        rollout.append(token, logprob, stops)
        if rollout.is_done or fed[index : index + 1] != [token]:
            return len(tokens) - index - 1
    return 0


def _static_route(model: PreTrainedModel) -> bool | None:
    """None where the static decoder cannot be used, and otherwise whether it gets CUDA graphs."""
    if model.device.type != "cuda":
        return None
    from .static_decoder import CUDA_GRAPHS, DECODE_ATTENTION, can_record  # needs Triton

    case = model.device, model, model.num_parameters(), compute_dtype(model.get_input_embeddings().weight)
    return can_record(model) and CUDA_GRAPHS.is_on(*case) if DECODE_ATTENTION.is_on(*case) else None
