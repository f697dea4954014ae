from collections import Counter

import pytest
import torch

from polia.models.families import can_pack
from polia.models.loading import frozen_copy
from polia.replay import replay
from polia.replay.attention import MaskedTreeAttention
from polia.replay.layout import Placement
from polia.replay.plain import plain_replay
from tests import tiny
from tests.reference import relative_error
from tests.trees import completions, groups, logprobs_by, one_at_a_time, two_views


def assert_same_values_and_gradients(model, compute, compute_expected):
    results = []
    for function in (compute, compute_expected):
        logprobs = function()
        (logprobs * torch.linspace(-1, 2, len(logprobs), device=model.device)).sum().backward()
        tower = model.get_encoder(modality="image")
        results.append((logprobs, tiny.flat_gradient(tower), tiny.flat_gradient(model)))
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize("family", tiny.PACKED + tiny.PLAIN)
@pytest.mark.parametrize("make_trees", [groups, two_views])
def test_replay_equals_the_models_own_forward(family, make_trees, device):
    model, processor = tiny.patched_model(family, device)
    untouched, _ = tiny.patched_model(family, device)
    trees = make_trees(tiny.make_encoder(model, processor))
    assert can_pack(model.config) == (family in tiny.PACKED)
    assert relative_error(logprobs_by(replay, model, trees), one_at_a_time(untouched, trees)) < 1e-6
    assert_same_values_and_gradients(
        model, lambda: logprobs_by(replay, model, trees), lambda: one_at_a_time(model, trees)
    )


@pytest.mark.parametrize("family", tiny.PACKED)
@pytest.mark.parametrize("reentrant", [False, True])
def test_packed_replay_equals_plain_replay_under_activation_checkpointing(family, reentrant, device):
    model, processor = tiny.patched_model(family, device)
    trees = groups(tiny.make_encoder(model, processor))
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})
    model.train()
    calls = Counter()
    model.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda *_: calls.update(["mlp"]))
    logprobs_by(replay, model, trees).sum().backward()
    model.zero_grad()
    assert calls["mlp"] == 2
    assert_same_values_and_gradients(
        model, lambda: logprobs_by(replay, model, trees), lambda: logprobs_by(plain_replay, model, trees)
    )


@pytest.mark.parametrize("family", tiny.PACKED)
def test_the_image_and_the_prompt_run_once(family):
    model, processor = tiny.patched_model(family)
    segment = tiny.make_encoder(model, processor).encode(tiny.mixed_rows()[0]).segment
    seen = Counter()

    def count_pixels(_, arguments, keywords):
        seen.update(pixels=(arguments[0] if arguments else keywords["pixel_values"]).numel())

    model.get_encoder(modality="image").register_forward_pre_hook(count_pixels, with_kwargs=True)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.update(tokens=ids[0].numel()))
    replay(model, [segment.followed_by(completions(*[5] * 8))])
    assert seen == {"pixels": segment.images["pixel_values"].numel(), "tokens": len(segment.token_ids) + 8 * 4}


def test_attention_work_follows_the_tree():
    lengths, start, placements = [1500] + [30] * 63, 400, [Placement(range(400), ())]
    for length in lengths:
        placements.append(Placement(range(start, start + length), (range(400),)))
        start += length
    buckets = MaskedTreeAttention(placements, torch.device("cpu"))._buckets
    needed = 400 * 400 + sum(length * (400 + length) for length in lengths)
    assert sum(bucket.segments * bucket.queries * bucket.keys for bucket in buckets) < 2.05 * needed


def test_a_sliding_window_gets_plain_replay():
    config = tiny.patched_model()[0].config
    config.text_config.layer_types = ["full_attention", "sliding_attention"]
    assert not can_pack(config)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3", "smolvlm"])
def test_under_bf16_autocast_the_frozen_copy_equals_the_policy(family, device):
    model, processor = tiny.patched_model(family, device)
    trees = groups(tiny.make_encoder(model, processor))
    frozen = frozen_copy(model, torch.bfloat16)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        policy, reference = (logprobs_by(replay, one, trees) for one in (model, frozen))
    assert frozen.lm_head.weight.dtype == torch.bfloat16
    assert torch.equal(policy, reference)
    assert relative_error(policy, one_at_a_time(model, trees)) < 0.01
