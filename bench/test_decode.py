"""Decoding at Qwen2.5-VL-3B's size, with its draws: without drafts, and with."""

import pytest
import torch

from bench import shapes
from bench.conftest import DEVICE
from polia.models.loading import patch_model
from polia.rollout.interface import Sampling
from polia.rollout.transformers_backend import TransformersRollout

ON_GPU = DEVICE.type == "cuda"
TOKENS = 200 if ON_GPU else 8
SHAPE = shapes.Shape(shapes.QWEN2_5_3B, *(1, 1) if ON_GPU else (8, 12))


@pytest.fixture(scope="module")
def problem():
    processor = shapes.make_processor(SHAPE)
    model = patch_model(shapes.make_model(SHAPE, processor, DEVICE))
    return model, shapes.make_encoder(SHAPE, processor, 256).encode(shapes.make_row(SHAPE, processor, 400, 256))


@pytest.mark.parametrize("rollouts", [16, 64])
@pytest.mark.parametrize("draft_tokens", [0, 3, 7])
def test_decode(rollouts, draft_tokens, problem, measure, benchmark):
    """A random model accepts no draft, so every row takes as many steps, and this is what drafts cost."""
    model, prompt = problem
    backend = TransformersRollout(model, draft_tokens=draft_tokens)

    def decode():
        backend.history = ()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU, cache_enabled=False):
            return backend.generate([prompt] * 2, Sampling(rollouts // 2, TOKENS, 1.0, frozenset(), ()))

    group = f"Decoding, {SHAPE.name}: {rollouts} x {TOKENS} tokens"
    groups = measure(group, decode, 1, row=f"{draft_tokens} drafts" if draft_tokens else "polia")
    assert {len(completion.token_ids) for group in groups for completion in group} == {TOKENS}
