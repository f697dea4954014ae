"""V-Zero's teacher pass for one group of 8: one fused forward, against 16 separate ones."""

import random
from pathlib import Path

import pytest
import torch

from bench import shapes
from bench.conftest import DEVICE
from polia import load_rows
from polia.models.loading import config_and_processor, load_model
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.segments import leaf_paths
from tests import tiny
from vzero import VZeroConfig
from vzero.teacher import Teacher
from vzero.views import make_views

GROUP_SIZE = 8
ON_GPU = DEVICE.type == "cuda"


def smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    config, processor = config_and_processor(name)
    encoder = PromptEncoder(processor, config, PromptSettings(), VZeroConfig.method_prompt)
    return load_model(name), encoder, load_rows(Path(__file__).parents[1] / "examples" / "details.jsonl")[0], 48


def qwen3_5_shaped():
    shape = shapes.Shape(shapes.QWEN3_5_4B) if ON_GPU else shapes.Shape(shapes.QWEN3_5_4B, narrower=8, shallower=4)
    processor = shapes.make_processor(shape)
    # The crop and the words around it bring the prompt to about 2,000 tokens.
    row = shapes.make_row(shape, processor, prompt_tokens=1840, image_tokens=1024)
    return (
        load_model(shapes.make_model(shape, processor, DEVICE)),
        shapes.make_encoder(shape, processor, 1024),
        row,
        200,
    )


@pytest.fixture(scope="module", params=[pytest.param(smolvlm, marks=pytest.mark.download), qwen3_5_shaped])
def setup(request):
    model, encoder, row, length = request.param()
    teacher = Teacher(model.to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32).eval(), encoder, ())
    torch.manual_seed(0)
    completions = torch.randint(100, 250, (GROUP_SIZE, length)).tolist()
    return (
        teacher,
        teacher.prompt(teacher.encoder.encode(row), make_views(row, "downsampled", random.Random(0))).followed_by(
            completions
        ),
        {},
    )


@pytest.mark.parametrize("name", ["fused", "separate"])
def test_teacher(setup, name, measure, benchmark):
    teacher, tree, results = setup
    paths = list(leaf_paths([tree]))

    # As in the trainer.
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU)

    @autocast
    def fused():
        return teacher.score([tree]).logprobs.flatten(0, 1)

    @autocast
    @torch.no_grad()
    def separate():
        return torch.stack([tiny.plain_logprobs(teacher.model, path[:-1], path[-1].token_ids) for path in paths])

    *prompt, length = (len(segment.token_ids) for segment in paths[0])
    group = f"teacher, {teacher.model.config.model_type}, {sum(prompt)} + {length} tokens"
    logprobs = measure(group, fused if name == "fused" else separate, 5 if ON_GPU else 1).float()
    benchmark.extra_info["largest_gap"] = gap = float((logprobs - results.setdefault("first", logprobs)).abs().max())
    assert gap < (0.5 if ON_GPU else 1e-3)
