"""The CUDA branches of real-size models, on fake tensors: shapes, dtypes and operators, with no GPU and no values."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForImageTextToText

from polia.models import gpu_layers
from polia.models.loading import patch_model
from polia.replay import attention
from polia.replay.layout import Placement
from polia.replay.packed import text_positions
from polia.replay.recurrence import RecurrentState, continue_from
from polia.rollout.layers import FusedLayers
from polia_kernels import decode_attention, rms_norm
from polia_kernels.fast_paths import FastPath
from tests.published import published_config

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the real tests run")

CUDA = torch.device("cuda:0")
MODELS = ["Qwen/Qwen2.5-VL-3B-Instruct", "Qwen/Qwen2.5-VL-7B-Instruct", "Qwen/Qwen3.5-4B"]


class Launches(TorchDispatchMode):
    """Counts the operators that would launch a kernel, and stands in for the launch of a Triton one."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or name in ("_unsafe_view", "device")):
            self.counts[name] += 1
        return operator(*arguments, **(options or {}))

    def __getitem__(self, grid):
        return lambda *_, **__: self.counts.update(["triton"])


@pytest.fixture
def launches(monkeypatch):
    """On a fake GPU, under autocast, where every self-check has passed."""
    launches = Launches()
    monkeypatch.setattr(FastPath, "fault", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "device_of", nullcontext)
    for module, name in ((rms_norm, "_forward"), (decode_attention, "_attend")):
        monkeypatch.setattr(module, name, launches)
    for module in (attention, gpu_layers):
        monkeypatch.setattr(module, "can_flash", lambda query, *_: query.dtype == torch.bfloat16)
    dtype = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield launches
    torch.set_autocast_enabled("cuda", False)
    torch.set_autocast_dtype("cuda", dtype)


def fake_model(name):
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(published_config(name))
    for layer in model.modules():
        for key, weight in layer.named_parameters(recurse=False):
            setattr(layer, key, torch.nn.Parameter(torch.empty(weight.shape, device=CUDA), requires_grad=False))
        for key, buffer in layer.named_buffers(recurse=False):
            setattr(layer, key, torch.empty(buffer.shape, device=CUDA))
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would refuse, for want of a GPU
    return patch_model(model).eval()


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype, device=CUDA)


def recur_from_nothing(sequences):
    def recur(layer, *inputs):
        conv_inputs = zeros(sequences, layer.conv_kernel_size - 1, layer.conv_dim, dtype=torch.bfloat16)
        state = zeros(sequences, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, dtype=torch.float32)
        inputs = (x.unflatten(0, (sequences, -1)) for x in inputs)
        return continue_from(RecurrentState(conv_inputs, state), layer, *inputs)[0].flatten(0, 1)

    return recur


@pytest.mark.parametrize("name", MODELS)
def test_replay_takes_the_triton_norm_and_flash_attention(name, launches):
    model, prompt = fake_model(name), range(40)
    tree = attention.TreeAttention([Placement(prompt, ()), Placement(range(40, 64), (prompt,))], CUDA)
    inputs = {"input_ids": zeros(1, 64), "position_ids": text_positions(model, zeros(1, 64))}
    with launches:
        states = attention.forward_with(model, tree, recur_from_nothing(1), **inputs)
    config = model.config.text_config
    assert (states.shape, states.dtype) == ((1, 64, config.hidden_size), torch.float32)
    assert launches.counts["_flash_attention_forward"] == config.layer_types.count("full_attention")
    assert launches.counts["triton"] >= 2 * config.num_hidden_layers


@pytest.mark.parametrize(("name", "tokens", "most"), [(MODELS[0], 1, 449), (MODELS[1], 8, 449), (MODELS[2], 1, None)])
def test_a_decode_step_launches_few_kernels(name, tokens, most, launches):
    model = fake_model(name)
    config, layers = model.config.text_config, FusedLayers(model)

    def attend(layer, *operands):
        return decode_attention.attend_and_append(*operands, layer.scaling, **caches)

    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    kv_cache = zeros(32, 256, 2, config.num_key_value_heads, head_dim, dtype=torch.bfloat16)
    caches = dict.fromkeys(("prompt_kv_cache", "rollout_kv_cache"), kv_cache)
    caches |= dict.fromkeys(("prompt_lengths", "prompt_of_sequence", "rollout_lengths"), zeros(32))
    token_ids = zeros(32, tokens)
    with launches:
        states = layers(token_ids, token_ids, attend, recur_from_nothing(32))
    assert states.shape == (32, tokens, config.hidden_size)
    assert most is None or launches.counts.total() <= most, launches.counts
