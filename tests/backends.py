"""A small model behind either rollout back end."""

from dataclasses import replace

import pytest
import torch

from polia import Row
from polia.models.vocabulary import excluded_ids
from polia.rollout.interface import Sampling
from polia.rollout.transformers_backend import TransformersRollout
from polia.rollout.vllm_backend import EngineMemory, EngineSettings, VllmRollout
from tests import tiny

# One token in eight ends a completion, so that rollouts finish at different times.
SAMPLING = Sampling(group_size=5, max_tokens=14, temperature=0.7, stop_ids=frozenset(range(32)), excluded_ids=())


# A GPU where there is one. Otherwise Triton's interpreter runs the kernel, and there are no graphs.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
on_either_device = pytest.mark.parametrize(
    "device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * (DEVICE.type == "cuda"))], ids=str
)


def backends(families, in_vllm=("qwen2_5_vl",)):
    """The transformers back end on each device for `families`, and vLLM for `in_vllm`."""
    cases = [pytest.param(family, "transformers", "cpu") for family in families]
    cases += [pytest.param(family, "transformers", "cuda", marks=pytest.mark.gpu) for family in families]
    cases += [pytest.param(family, "vllm", DEVICE.type, marks=pytest.mark.vllm) for family in in_vllm]
    return pytest.mark.parametrize(("family", "backend", "place"), cases)


class Setup:
    def __init__(
        self, family="qwen2_5_vl", backend="transformers", place="cpu", dtype=torch.float32, tied=False, **options
    ):
        self.model, self.processor = tiny.patched_model(family, place, wide=backend == "vllm", tied=tied)
        self.encoder = tiny.make_encoder(self.model, self.processor)
        self.prompts = tiny.encode_all(self.encoder, tiny.mixed_rows())
        self.sampling = replace(SAMPLING, excluded_ids=excluded_ids(self.model, self.processor))
        self.sampler = TransformersRollout(self.model, **options)
        if backend == "vllm":
            settings = EngineSettings(torch.device(place), dtype, 1024, EngineMemory(0.1), leaves_partial=True)
            self.sampler = VllmRollout(self.model, self.encoder, settings)

    def generate(self, **changes):
        self.sampler.sync_weights()
        groups = self.sampler.generate(self.prompts, replace(self.sampling, **changes))
        self.sampler.sleep()
        return groups

    def largest_gap(self, groups):
        """Between the sampled log-probs and those of a plain forward."""
        options = self.sampling.temperature, self.sampling.excluded_ids
        return max(
            abs(own - expected)
            for prompt, group in zip(self.prompts, groups, strict=True)
            for one in group
            for own, expected in zip(
                one.logprobs,
                tiny.plain_logprobs(self.model, [prompt.segment], one.token_ids, *options).tolist(),
                strict=True,
            )
        )

    @torch.no_grad()
    def fix_logits(self, logits):
        """Whatever the input, the given tokens get these logits, and all others -100."""
        for weight in self.model.get_decoder().layers.parameters():
            weight.zero_()
        self.model.get_input_embeddings().weight.fill_(1)
        state = self.model.base_model(input_ids=torch.zeros((1, 1), device=self.model.device).long())[0][0, 0]
        wanted = state.new_full((self.model.lm_head.out_features,), -100.0)
        wanted[list(logits)] = state.new_tensor(list(logits.values()))
        self.model.lm_head.weight.copy_(wanted[:, None] * state / state.square().sum())


def long_prompt_setup(*arguments, **options):
    """Longer than a block of vLLM's prefix cache, which only then is used."""
    setup = Setup(*arguments, **options)
    setup.prompts = [setup.encoder.encode(Row("Why is that? " * 25, (tiny.noise(120, 70),)))]
    assert len(setup.prompts[0].segment.token_ids) > 300
    return setup


def disturb(module):
    for weight in module.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
