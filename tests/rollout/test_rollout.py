"""The contract of a rollout back end, on both of them."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from polia.models.adapters import add_adapters
from polia.models.vocabulary import stop_ids
from polia.replay import replay
from polia.rollout.interface import begin_groups
from tests import tiny
from tests.backends import SAMPLING, Setup, backends, disturb, long_prompt_setup


@backends(tiny.PACKED + tiny.PLAIN, ["qwen2_5_vl", "qwen3_vl", "qwen2_vl", "idefics3"])
def test_sampled_logprobs_are_those_of_a_plain_forward(family, backend, place):
    setup = Setup(family, backend, place)
    groups = setup.generate()
    assert [len(group) for group in groups] == [5, 5, 5]
    assert len({len(one.token_ids) for group in groups for one in group}) > 3
    assert setup.largest_gap(groups) < 1e-4
    for group in groups:
        for one in group:
            assert not SAMPLING.stop_ids & set(one.token_ids[:-1])
            assert one.truncated == (one.token_ids[-1] not in SAMPLING.stop_ids)
            assert len(one.token_ids) == 14 or not one.truncated


@pytest.mark.parametrize("family", tiny.PACKED)
def test_prompts_may_be_prefilled_in_parts(family, device):
    setup = Setup(family, place=device, prefill_tokens=80)
    assert setup.largest_gap(setup.generate()) < 1e-4


@backends(tiny.PACKED, ["qwen2_5_vl", "idefics3"])
def test_partial_rollouts_go_on_under_new_weights(family, backend, place):
    setup = Setup(family, backend, place, prefill_tokens=120)
    groups = begin_groups(setup.prompts, replace(setup.sampling, max_tokens=40))
    groups[1].members[:] = [replace(member, limit=3) for member in groups[1].members]
    setup.sampler.sync_weights()
    setup.sampler.extend(groups, setup.sampling, lambda _: True)
    before = {id(member): list(member.token_ids) for group in groups for member in group.members}
    unfinished = [group for group in groups if not group.is_done]
    assert unfinished and groups[1].is_done
    assert any(member.token_ids and not member.is_done for member in unfinished[0].members)
    setup.sampler.sleep()
    disturb(setup.model)
    setup.sampler.sync_weights()
    setup.sampler.extend(unfinished, setup.sampling, lambda _: False)
    for group in groups:
        for one in group.members:
            old = before[id(one)]
            expected = tiny.plain_logprobs(
                setup.model, [group.prompt.segment], one.token_ids, 0.7, setup.sampling.excluded_ids
            )
            assert one.is_done and one.token_ids[: len(old)] == old
            assert one.logprobs[len(old) :] == pytest.approx(expected[len(old) :].tolist(), abs=1e-3)


@backends(["qwen3_vl", "idefics3", "llava"])
def test_greedy_rollout_equals_generate(family, backend, place):
    setup = Setup(family, backend, place)
    groups = setup.generate(temperature=0, group_size=1, stop_ids=frozenset())
    for prompt, (completion,) in zip(setup.prompts, groups, strict=True):
        inputs = {"input_ids": prompt.segment.token_ids[None], **prompt.segment.images, **prompt.segment.token_type_ids}
        expected = setup.model.generate(
            **{name: value.to(place) for name, value in inputs.items()},
            min_new_tokens=14,
            max_new_tokens=14,
            suppress_tokens=list(setup.sampling.excluded_ids),
        )
        assert completion.token_ids == expected[0, -14:].tolist()


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_each_prompt_is_prefilled_once_and_finished_rollouts_leave(family):
    setup, seen = Setup(family, draft_tokens=0), Counter()
    setup.model.get_decoder().layers[0].mlp.register_forward_pre_hook(
        lambda _, x: seen.update(n=x[0].shape[:2].numel())
    )
    sampled = sum(len(one.token_ids) - 1 for group in setup.generate() for one in group)
    assert seen["n"] == sum(len(prompt.segment.token_ids) for prompt in setup.prompts) + sampled


@backends(["qwen2_5_vl"])
def test_the_seed_alone_decides_the_samples(family, backend, place):
    setup = Setup(family, backend, place)
    setup.prompts = setup.prompts[:1] * 2
    first, again, other = (
        [tuple(one.token_ids) for group in setup.generate(seed=seed, stop_ids=frozenset()) for one in group]
        for seed in (1, 1, 2)
    )
    assert first == again
    assert len({*first, *other}) == 20


@backends(["qwen2_5_vl"])
def test_the_models_own_sampling_settings_are_not_inherited(family, backend, place):
    setup = Setup(family, backend, place)
    setup.fix_logits({40: 0.0, 41: math.log(2)})
    setup.model.generation_config.update(top_k=1, top_p=0.1, repetition_penalty=5.0, temperature=0.1, do_sample=True)
    groups = setup.generate(temperature=0.5, group_size=40)
    drawn = [pair for group in groups for one in group for pair in zip(one.token_ids, one.logprobs, strict=True)]
    assert {(token, round(logprob, 4)) for token, logprob in drawn} == {(40, -1.6094), (41, -0.2231)}
    assert sum(token == 41 for token, _ in drawn) / len(drawn) == pytest.approx(0.8, abs=0.04)


@backends(["qwen2_5_vl", "idefics3"])
def test_placeholders_and_ids_beyond_the_tokenizer_are_never_sampled(family, backend, place):
    setup = Setup(family, backend, place)
    beyond = len(setup.processor.tokenizer)
    setup.fix_logits({setup.model.config.image_token_id: 50.0, beyond: 50.0, beyond + 4: 50.0, 40: 0.0})
    assert {token for group in setup.generate() for one in group for token in one.token_ids} == {40}


@backends(["qwen2_5_vl"])
def test_every_declared_end_token_stops_and_is_kept(family, backend, place):
    setup = Setup(family, backend, place)
    tokenizer = setup.processor.tokenizer
    setup.model.generation_config.eos_token_id = [tokenizer.pad_token_id, 41]
    ends = {tokenizer.eos_token_id, tokenizer.pad_token_id, 41}
    setup.fix_logits(dict.fromkeys(ends, 0.0))
    groups = setup.generate(stop_ids=stop_ids(setup.model, tokenizer), group_size=20)
    assert {(*one.token_ids, one.truncated) for group in groups for one in group} == {(end, False) for end in ends}


@backends(["qwen2_5_vl", "idefics3"], ["qwen2_5_vl", "idefics3"])
@pytest.mark.parametrize("lora", [False, True])
def test_each_waking_brings_the_current_weights(family, backend, place, lora):
    setup = long_prompt_setup(family, backend, place, tied=family == "qwen2_5_vl")
    if lora:
        add_adapters(setup.model, 4, 8, None)
    setup.generate()
    for part in (setup.model.get_encoder(modality="image"), setup.model.get_decoder()):
        disturb(part)
        assert setup.largest_gap(setup.generate()) < 1e-3


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen2_vl"])
def test_earlier_generation_leaves_no_position_offsets_behind(family):
    used, fresh = Setup(family), Setup(family)
    segment = used.prompts[0].segment
    inputs = {"input_ids": segment.token_ids[None], **segment.images, **segment.token_type_ids}
    used.model.generate(**inputs, max_new_tokens=2, do_sample=True, num_return_sequences=4)
    for prompt in reversed(used.prompts):
        trees = [prompt.segment.followed_by([[40, 41, 42]])]
        assert torch.equal(replay(used.model, trees), replay(fresh.model, trees))
    assert used.generate() == fresh.generate()
