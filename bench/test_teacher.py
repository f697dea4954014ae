"""V-Zero's teacher pass for one group of 8: one fused forward, against 16 separate ones."""

import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText

from bench.conftest import DEVICE
from polia import Row, load_rows
from polia.models.loading import config_and_processor, load_model
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.replay.tree import leaf_paths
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
    """Random weights. On a CPU it has an eighth of a 4B model's width, a quarter of its depth, and the same share
    of its parameters in the head."""
    small, processor = tiny.make_model("qwen3_5")
    config, width, depth = small.config, (8 if ON_GPU else 1), (4 if ON_GPU else 1)
    text = {
        "hidden_size": 320 * width,
        "intermediate_size": 1152 * width,
        "num_hidden_layers": 8 * depth,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2 * depth,
        "num_attention_heads": 2 * width,
        "num_key_value_heads": depth,
        "head_dim": 256,
        "linear_num_key_heads": 2 * width,
        "linear_num_value_heads": 4 * width,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "vocab_size": 7760 * width * depth,
        "initializer_range": 0.02,
    }
    config.text_config.update(text)
    config.text_config.rope_parameters.update(partial_rotary_factor=0.25, mrope_section=[11, 11, 10])
    vision = {"depth": 6 * depth, "hidden_size": 128 * width, "intermediate_size": 512 * width, "num_heads": 2 * width}
    config.vision_config.update(vision | {"out_hidden_size": 320 * width})
    with DEVICE:
        model = AutoModelForImageTextToText.from_config(config)
    # 1,024 image tokens, 64 for the crop, and text up to 2,000.
    row = Row("x" * 805, (tiny.noise(1024, 1024),), boxes=((100, 100, 356, 356),))
    return model, tiny.make_encoder(model, processor, instruction="", max_pixels=1024 * 1024), row, 200


@pytest.fixture(scope="module", params=[pytest.param(smolvlm, marks=pytest.mark.download), qwen3_5_shaped])
def setup(request):
    model, encoder, row, length = request.param()
    teacher = Teacher(model.to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32).eval(), encoder, ())
    torch.manual_seed(0)
    completions = torch.randint(100, 250, (GROUP_SIZE, length)).tolist()
    return teacher, teacher.tree(row, make_views(row, "downsampled", random.Random(0)), completions), {}


@pytest.mark.parametrize("name", ["fused", "separate"])
def test_teacher(setup, name, measure, benchmark):
    teacher, tree, results = setup
    paths = list(leaf_paths([tree]))

    def fused():
        return teacher.score([tree]).logprobs.flatten(0, 1)

    @torch.no_grad()
    def separate():
        return torch.stack([tiny.plain_logprobs(teacher.model, path[:-1], path[-1].token_ids) for path in paths])

    *prompt, length = (len(segment.token_ids) for segment in paths[0])
    group = f"teacher, {teacher.model.config.model_type}, {sum(prompt)} + {length} tokens"
    logprobs = measure(group, fused if name == "fused" else separate, 5 if ON_GPU else 1).float()
    benchmark.extra_info["largest_gap"] = gap = float((logprobs - results.setdefault("first", logprobs)).abs().max())
    assert gap < (0.5 if ON_GPU else 1e-3)
