"""The contract of a rollout back end."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from polia.models.vocabulary import excluded_ids, stop_ids
from polia.replay import replay
from polia.rollout.interface import Sampling
from polia.rollout.transformers_backend import TransformersRollout
from tests import tiny

# One token in eight ends a completion, so that rollouts finish at different times.
SAMPLING = Sampling(group_size=5, max_tokens=14, temperature=0.7, stop_ids=frozenset(range(32)), excluded_ids=())


class Setup:
    def __init__(self, family="qwen2_5_vl", device="cpu"):
        self.model, self.processor = tiny.make_model(family, device)
        self.prompts = tiny.make_encoder(self.model, self.processor).encode_all(tiny.mixed_rows())
        self.sampling = replace(SAMPLING, excluded_ids=excluded_ids(self.model, self.processor))

    def generate(self, **changes):
        return TransformersRollout(self.model).generate(self.prompts, replace(self.sampling, **changes))

    def fix_logits(self, logits):
        """Whatever the input, the given tokens get these logits, and all others -100."""
        head = self.model.lm_head
        head.weight.data.zero_()
        head.bias = torch.nn.Parameter(torch.full((head.out_features,), -100.0))
        head.bias.data[list(logits)] = torch.tensor(list(logits.values()))


@pytest.mark.parametrize("family", tiny.PACKED + tiny.PLAIN)
@pytest.mark.parametrize("prefill_tokens", [80, 10_000])
def test_sampled_logprobs_are_those_of_a_plain_forward(family, prefill_tokens, device, monkeypatch):
    monkeypatch.setattr("polia.rollout.decoders._PREFILL_TOKENS", prefill_tokens)
    setup = Setup(family, device)
    groups = setup.generate()
    assert [len(group) for group in groups] == [5, 5, 5]
    assert len({len(one.token_ids) for group in groups for one in group}) > 3
    for prompt, group in zip(setup.prompts, groups, strict=True):
        for one in group:
            expected = tiny.plain_logprobs(
                setup.model, [prompt.segment], one.token_ids, 0.7, setup.sampling.excluded_ids
            )
            assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert not SAMPLING.stop_ids & set(one.token_ids[:-1])
            assert one.truncated == (one.token_ids[-1] not in SAMPLING.stop_ids)
            assert len(one.token_ids) == 14 or not one.truncated


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "llava"])
def test_greedy_rollout_equals_generate(family, device):
    setup = Setup(family, device)
    groups = setup.generate(temperature=0, group_size=1, stop_ids=frozenset())
    for prompt, (completion,) in zip(setup.prompts, groups, strict=True):
        inputs = {"input_ids": prompt.segment.token_ids[None], **prompt.segment.images, **prompt.segment.marks}
        expected = setup.model.generate(
            **{name: value.to(device) for name, value in inputs.items()},
            min_new_tokens=14,
            max_new_tokens=14,
            suppress_tokens=list(setup.sampling.excluded_ids),
        )
        assert completion.token_ids == expected[0, -14:].tolist()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_each_prompt_is_prefilled_once_and_finished_rollouts_leave(family):
    setup, seen = Setup(family), Counter()
    setup.model.get_decoder().layers[0].mlp.register_forward_pre_hook(
        lambda _, x: seen.update(n=x[0].shape[:2].numel())
    )
    sampled = sum(len(one.token_ids) - 1 for group in setup.generate() for one in group)
    assert seen["n"] == sum(len(prompt.segment.token_ids) for prompt in setup.prompts) + sampled


def test_the_seed_alone_decides_the_samples(device):
    setup = Setup(device=device)
    assert setup.generate(seed=1) == setup.generate(seed=1) != setup.generate(seed=2)


def test_the_models_own_sampling_settings_are_not_inherited():
    setup = Setup()
    setup.fix_logits({40: 0.0, 41: math.log(2)})
    setup.model.generation_config.update(top_k=1, top_p=0.1, repetition_penalty=5.0, temperature=0.1, do_sample=True)
    groups = setup.generate(temperature=0.5, group_size=40)
    drawn = [pair for group in groups for one in group for pair in zip(one.token_ids, one.logprobs, strict=True)]
    assert {(token, round(logprob, 4)) for token, logprob in drawn} == {(40, -1.6094), (41, -0.2231)}
    assert sum(token == 41 for token, _ in drawn) / len(drawn) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_placeholders_and_ids_beyond_the_tokenizer_are_never_sampled(family):
    setup = Setup(family)
    beyond = len(setup.processor.tokenizer)
    setup.fix_logits({setup.model.config.image_token_id: 50.0, beyond: 50.0, beyond + 4: 50.0, 40: 0.0})
    assert {token for group in setup.generate() for one in group for token in one.token_ids} == {40}


def test_every_declared_end_token_stops_and_is_kept():
    setup = Setup()
    tokenizer = setup.processor.tokenizer
    setup.model.generation_config.eos_token_id = [tokenizer.pad_token_id, 41]
    ends = {tokenizer.eos_token_id, tokenizer.pad_token_id, 41}
    setup.fix_logits(dict.fromkeys(ends, 0.0))
    groups = setup.generate(stop_ids=stop_ids(setup.model, tokenizer), group_size=20)
    assert {(*one.token_ids, one.truncated) for group in groups for one in group} == {(end, False) for end in ends}


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen2_vl"])
def test_earlier_generation_leaves_no_position_offsets_behind(family):
    used, fresh = Setup(family), Setup(family)
    segment = used.prompts[0].segment
    inputs = {"input_ids": segment.token_ids[None], **segment.images, **segment.marks}
    used.model.generate(**inputs, max_new_tokens=2, do_sample=True, num_return_sequences=4)
    for prompt in reversed(used.prompts):
        trees = [prompt.segment.followed_by([[40, 41, 42]])]
        assert torch.equal(replay(used.model, trees), replay(fresh.model, trees))
    assert used.generate() == fresh.generate()
