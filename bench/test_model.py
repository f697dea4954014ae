"""Replay and rollout of one group on SmolVLM-256M-Instruct, with one 512 x 512 image."""

from pathlib import Path

import pytest
import torch

from bench.conftest import DEVICE
from polia import load_rows
from polia.models.loading import config_and_processor, load_model
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.replay.packed import packed_replay
from polia.replay.plain import plain_replay
from polia.rollout.interface import Sampling
from polia.rollout.transformers_backend import TransformersRollout
from polia.segments import completion_tokens
from polia_kernels import linear_policy_loss
from tests.reference import relative_error
from tests.tiny import flat_gradient

pytestmark = pytest.mark.download

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP_SIZE, LENGTH = 8, 48


@pytest.fixture(scope="module")
def setup():
    model = load_model(MODEL).to(DEVICE)
    encoder = PromptEncoder(config_and_processor(model)[1], model.config, PromptSettings())
    return model, encoder.encode(load_rows(Path(__file__).parents[1] / "examples" / "photos.jsonl")[12]), {}


@pytest.mark.parametrize("replay", [packed_replay, plain_replay])
def test_replay(setup, replay, measure, benchmark):
    model, prompt, gradients = setup
    torch.manual_seed(0)
    trees = [prompt.segment.followed_by(torch.randint(100, 40_000, (GROUP_SIZE, LENGTH)).tolist())]
    token_ids, mask = (tensor.to(DEVICE) for tensor in completion_tokens(trees))
    advantages = torch.randn(GROUP_SIZE, device=DEVICE)

    def update():
        model.zero_grad()
        linear_policy_loss(replay(model, trees), model.lm_head.weight, token_ids, mask, advantages).loss.backward()

    measure(f"forward and backward, {len(prompt.segment.token_ids)} + {GROUP_SIZE} x {LENGTH} tokens", update, 2)
    gradient = flat_gradient(model)
    benchmark.extra_info["gradient_gap"] = gap = relative_error(gradient, gradients.setdefault("first", gradient))
    assert gap < 1e-3


@pytest.mark.parametrize("name", ["polia", "generate"])
def test_rollout(setup, name, measure):
    model, prompt, _ = setup

    def ours():
        (group,) = TransformersRollout(model).generate([prompt], Sampling(GROUP_SIZE, LENGTH, 1.0, frozenset(), ()))
        return [len(completion.token_ids) for completion in group]

    def theirs():
        inputs = {"input_ids": prompt.segment.token_ids[None], **prompt.segment.images}
        sequences = model.generate(
            **{name: value.to(DEVICE) for name, value in inputs.items()},
            **{"do_sample": True, "top_k": 0, "num_return_sequences": GROUP_SIZE},
            **{"min_new_tokens": LENGTH, "max_new_tokens": LENGTH},
        )
        return [len(sequence) - len(prompt.segment.token_ids) for sequence in sequences]

    lengths = measure(f"SmolVLM rollout: {GROUP_SIZE} x {LENGTH} tokens", ours if name == "polia" else theirs, 2)
    assert lengths == [LENGTH] * GROUP_SIZE
