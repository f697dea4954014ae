"""The kernels that replay uses on a GPU under autocast."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from polia.models import gpu_layers
from polia.replay import replay
from polia.replay.attention import TreeAttention
from polia.replay.layout import Placement
from polia.replay.plain import plain_replay
from polia_kernels import rms_norm
from polia_kernels.flash_attention import can_flash
from tests import tiny
from tests.backends import on_either_device
from tests.reference import relative_error
from tests.trees import groups, logprobs_by, one_at_a_time, two_views

FAMILIES = ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3"]  # SmolVLM has the layers of the last


def result_and_gradients(function, inputs, parameters=()):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    weights = torch.linspace(-1, 2, result.numel(), device=result.device).mul(1000).sin().view(result.shape)
    return result, *torch.autograd.grad((result * weights).sum(), [*inputs, *parameters])


@on_either_device
@pytest.mark.parametrize("family", FAMILIES)
def test_norms_and_patch_embeddings_equal_their_own_forward(family, device, monkeypatch):
    monkeypatch.setattr(gpu_layers, "_applies_to", lambda _: True)
    monkeypatch.setattr(gpu_layers.TRITON_NORM, "is_on", lambda *_: True)
    # Several tiles for each program, and a last one that is not full.
    monkeypatch.setattr(rms_norm, "_TILE", 64)
    monkeypatch.setattr(rms_norm, "_BACKWARD_PROGRAMS", 2)
    model, _ = tiny.patched_model(family, device)
    gpu_layers.speed_up_layers(model)
    replaced = {
        type(layer): layer for layer in model.modules() if "forward" in vars(layer) and hasattr(layer, "weight")
    }
    assert any("RMSNorm" in kind.__name__ for kind in replaced)
    for kind, layer in replaced.items():
        layer.weight.data = torch.randn(layer.weight.shape if kind is nn.Conv3d else (24,), device=device)
        inputs = [torch.randn((11, *layer.weight.shape[kind is nn.Conv3d :]), device=device)]
        inputs += [torch.randn_like(inputs[0])] * kind.__name__.endswith("Gated")
        expected = result_and_gradients(kind.forward.__get__(layer), inputs, [layer.weight])
        with torch.autocast(device.type, torch.float16):
            actual = result_and_gradients(layer, inputs, [layer.weight])
        assert actual[0].dtype == torch.float16
        assert all(relative_error(*pair) < 1e-3 for pair in zip(actual, expected, strict=True))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5"])
def test_a_sped_up_model_computes_the_same_in_fp32_and_can_be_copied_and_saved(family, tmp_path):
    model, processor = tiny.patched_model(family)
    trees = two_views(tiny.make_encoder(model, processor))
    expected = one_at_a_time(model, trees)
    gpu_layers.speed_up_layers(model)
    assert relative_error(logprobs_by(replay, model, trees), expected) < 1e-6
    model.save_pretrained(tmp_path)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), type(model).from_pretrained(tmp_path)]
    for parameter in model.parameters():
        parameter.data.zero_()
    for one in copies:
        assert relative_error(one_at_a_time(one, trees), expected) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "key_heads", "size"), [(16, 2, 128), (16, 4, 256), (9, 3, 64), (8, 8, 24)])
def test_flash_attention_over_a_forest_equals_a_dense_mask(heads, key_heads, size):
    placements = []

    def place(length, *above):
        start = placements[-1].own.stop if placements else 0
        placements.append(Placement(range(start, start + length), above))
        return (*above, placements[-1].own)

    root = place(300)
    for view_length in (70, 1):
        view = place(view_length, *root)
        for length in (150, 0, 1, 260):
            place(length, *view)
    place(9)
    place(40, *place(129))
    total = placements[-1].own.stop
    visible = torch.zeros((total, total), dtype=torch.bool, device="cuda")
    for own, ancestors in placements:
        for part in (*ancestors, own):
            visible[own.start : own.stop, part.start : part.stop] = True

    def dense(*operands):
        return scaled_dot_product_attention(*operands, visible.tril(), scale=0.1, enable_gqa=True).transpose(1, 2)

    inputs = [
        torch.randn((1, total, n, size), device="cuda").bfloat16().transpose(1, 2)
        for n in (heads, key_heads, key_heads)
    ]
    assert can_flash(*inputs)
    attention = TreeAttention(placements, visible.device)
    actual = result_and_gradients(lambda *operands: attention(None, *operands, 0.1), inputs)
    expected = result_and_gradients(dense, [tensor.double() for tensor in inputs])
    for pair in zip(actual, expected, strict=True):
        assert relative_error(*pair) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("make_trees", "checkpointing"), [(groups, True), (two_views, False)])
def test_under_autocast_replay_is_as_close_to_fp32_as_the_models_own_layers(family, make_trees, checkpointing):
    def values_and_gradient(run, autocast):
        model, processor = tiny.patched_model(family, "cuda")
        if checkpointing:
            (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        trees = make_trees(tiny.make_encoder(model, processor))
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            logprobs = logprobs_by(run, model.train(), trees)
        (logprobs * torch.linspace(-1, 2, len(logprobs), device="cuda")).sum().backward()
        return logprobs, tiny.flat_gradient(model.get_encoder(modality="image")), tiny.flat_gradient(model)

    exact = values_and_gradient(plain_replay, False)
    ours, theirs = (values_and_gradient(run, True) for run in (replay, plain_replay))
    for actual, rounded, expected in zip(ours, theirs, exact, strict=True):
        assert relative_error(actual, expected) < 2 * relative_error(rounded, expected)
