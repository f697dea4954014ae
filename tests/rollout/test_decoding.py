"""What makes the transformers rollout fast: the static decoder, its kernel and graphs, and prepacked linear layers."""

import math
from dataclasses import replace

import pytest
import torch
import triton
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from polia.rollout import linears, static_decoder, transformers_backend
from polia.rollout.interface import Sampling
from polia.rollout.transformers_backend import TransformersRollout
from polia_kernels.decode_attention import attend_and_append
from tests import tiny
from tests.backends import DEVICE, on_either_device
from tests.reference import relative_error

needs_loops = pytest.mark.skipif(
    DEVICE.type == "cpu" and triton.__version__.startswith("3.6."),
    reason="this Triton's interpreter cannot loop to a tensor's value under recent NumPy",
)
SAMPLING = Sampling(group_size=4, max_tokens=40, temperature=0.7, stop_ids=frozenset(range(16)), excluded_ids=())


def sampled_and_plain_logprobs(model, processor, sampling=SAMPLING, autocast=False):
    """Of all sampled tokens. The plain ones are from the model's own forward in fp32."""
    prompts = tiny.encode_all(tiny.make_encoder(model, processor), tiny.mixed_rows())
    excluded = tuple(range(256, model.lm_head.out_features))
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        groups = TransformersRollout(model).generate(prompts, replace(sampling, excluded_ids=excluded))
    sampled, plain = [], []
    for prompt, group in zip(prompts, groups, strict=True):
        for one in group:
            assert not sampling.stop_ids & set(one.token_ids[:-1])
            assert one.token_ids[-1] in sampling.stop_ids or len(one.token_ids) == sampling.max_tokens
            sampled += one.logprobs
            with torch.no_grad():
                plain += tiny.plain_logprobs(model, [prompt.segment], one.token_ids, 0.7, excluded).tolist()
    return torch.tensor(sampled), torch.tensor(plain)


def with_lora(model):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    return peft.inject_adapter_in_model(settings, model)


@needs_loops
@on_either_device
@pytest.mark.parametrize(("key_heads", "sharing", "size"), [(2, 3, 24), (2, 8, 128), (1, 1, 256)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3)])
def test_a_step_reads_its_prompt_and_its_own_tokens_only(key_heads, sharing, size, dtype, tolerance, device):
    def draw(*shape):
        return torch.randn((*shape, size), device=device).to(dtype)

    prompt_lengths, prompt_of_sequence, length = [70, 3], [1, 0, 0], 33
    prompt_kv_cache, rollout_kv_cache = draw(2, 70, 2, key_heads), draw(3, 40, 2, key_heads)
    prompt_kv_cache[1, 3:] = rollout_kv_cache[:, length:] = torch.nan
    query, new_pair = draw(3, key_heads * sharing), draw(3, 2, key_heads)
    outputs = attend_and_append(
        query,
        *new_pair.unbind(1),
        None,
        prompt_kv_cache=prompt_kv_cache,
        prompt_lengths=torch.tensor(prompt_lengths, dtype=torch.int32, device=device),
        prompt_of_sequence=torch.tensor(prompt_of_sequence, device=device),
        rollout_kv_cache=rollout_kv_cache,
        rollout_length=torch.tensor(length, dtype=torch.int32, device=device),
    )
    assert torch.equal(rollout_kv_cache[:, length], new_pair)
    assert rollout_kv_cache[:, length + 1 :].isnan().all()
    for row, prompt in enumerate(prompt_of_sequence):
        pairs = torch.cat([prompt_kv_cache[prompt, : prompt_lengths[prompt]], rollout_kv_cache[row, : length + 1]])
        keys, values = pairs.double().repeat_interleave(sharing, dim=2).unbind(1)
        weights = (torch.einsum("hd,lhd->hl", query[row].double(), keys) / math.sqrt(size)).softmax(1)
        assert relative_error(outputs[row], torch.einsum("hl,lhd->hd", weights, values)) < tolerance


@needs_loops
@on_either_device
@pytest.mark.parametrize("family", tiny.PACKED if DEVICE.type == "cuda" else ["qwen3_5"])
def test_the_static_decoder_stays_right_as_its_cache_grows_and_its_batch_shrinks(family, device, monkeypatch):
    shapes = set()

    class Watched(static_decoder.StaticDecoder):
        def advance(self, token_ids):
            super().advance(token_ids)
            shapes.add((len(self._prompt_of_slot), self._capacity))

    monkeypatch.setattr(static_decoder, "_FIRST_CAPACITY", 3)
    monkeypatch.setattr(static_decoder, "_FREE_SEQUENCES", 1)
    monkeypatch.setattr(transformers_backend, "_decoders", lambda *arguments: [Watched(*arguments)])
    sampled, plain = sampled_and_plain_logprobs(*tiny.patched_model(family, device), replace(SAMPLING, max_tokens=20))
    assert (sampled - plain).abs().max() < 1e-4
    assert all(len(set(values)) > 1 for values in zip(*shapes, strict=True))


@pytest.mark.parametrize("family", tiny.PACKED)
@torch.no_grad()
def test_a_step_moves_nothing_between_host_and_device(family, monkeypatch):
    """A graph could not record that."""
    operators = set()

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            operators.add(operator.overloadpacket.__name__)
            return operator(*arguments, **(options or {}))

    # The interpreter itself works on the host.
    monkeypatch.setattr(static_decoder, "attend_and_append", lambda query, *_, **__: query)
    model, processor = tiny.patched_model(family)
    prompt = tiny.make_encoder(model, processor).encode(tiny.mixed_rows()[0])
    decoder = static_decoder.StaticDecoder(model.eval(), [prompt.segment], 8)
    decoder.advance(torch.tensor([40]))
    with Listing():
        decoder._step()
    assert "mm" in operators
    assert not operators & {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "equal", "is_nonzero"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", tiny.PACKED)
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])
def test_under_autocast_graphs_sample_from_the_current_weights(family, adapt):
    model, processor = tiny.patched_model(family, "cuda")
    adapt(model)
    for _ in range(2):
        assert relative_error(*sampled_and_plain_logprobs(model, processor, autocast=True)) < 0.01
        for parameter in model.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)


@pytest.mark.gpu
def test_later_graphs_survive_an_emptied_cache(monkeypatch):
    """At a width where cuBLAS uses its workspace."""
    small, processor = tiny.patched_model("idefics3")
    small.config.text_config.update({"hidden_size": 1024, "intermediate_size": 8192, "initializer_range": 0.02})
    model = type(small)(small.config).cuda()
    advance = static_decoder.StaticDecoder.advance
    monkeypatch.setattr(
        static_decoder.StaticDecoder, "advance", lambda *arguments: (advance(*arguments), torch.cuda.empty_cache())
    )
    for _ in range(3):
        assert relative_error(*sampled_and_plain_logprobs(model, processor, autocast=True)) < 0.01


@pytest.mark.gpu
def test_steps_are_replayed_and_leave_no_memory_behind():
    model, processor = tiny.patched_model("qwen2_5_vl", "cuda")
    prompts, calls, held = tiny.encode_all(tiny.make_encoder(model, processor), tiny.mixed_rows()), [], []
    model.get_decoder().layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(4):
        TransformersRollout(model).generate(prompts, replace(SAMPLING, stop_ids=frozenset()))
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert len(calls) == 4 * 3  # the prefill, the first step and its recording
    assert held[-1] <= held[1]


@pytest.mark.parametrize("autocast", [False, True])
def test_prepacked_linear_layers_follow_lora_and_are_put_back(autocast, monkeypatch):
    monkeypatch.setattr(linears, "_SMALLEST_PACKED", 0)
    model, processor = tiny.patched_model()
    with_lora(model)
    sampled, plain = sampled_and_plain_logprobs(model, processor, replace(SAMPLING, max_tokens=8), autocast=autocast)
    assert relative_error(sampled, plain) < (0.01 if autocast else 1e-5)
    assert not any("forward" in vars(layer) for layer in model.modules() if isinstance(layer, nn.Linear))


def test_tokens_read_several_at_a_time_still_end_at_their_end_token(monkeypatch):
    class ReadsSeldom(transformers_backend._TokenSampler):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._tokens_per_read = 6

    monkeypatch.setattr(transformers_backend, "_TokenSampler", ReadsSeldom)
    sampled, plain = sampled_and_plain_logprobs(*tiny.patched_model(), replace(SAMPLING, max_tokens=20))
    assert (sampled - plain).abs().max() < 1e-4


def test_a_large_vocabulary_is_sampled_in_proportion():
    model, processor = tiny.patched_model(padding=5000)
    shares = {0: 0.1, 41: 0.6, model.lm_head.out_features - 1: 0.3}
    model.lm_head.weight.data.zero_()
    model.lm_head.bias = nn.Parameter(torch.full((model.lm_head.out_features,), -torch.inf))
    model.lm_head.bias.data[list(shares)] = torch.tensor(list(shares.values())).log()
    prompts = tiny.encode_all(tiny.make_encoder(model, processor), tiny.mixed_rows()[:1])
    sampling = Sampling(group_size=2000, max_tokens=1, temperature=1.0, stop_ids=frozenset(), excluded_ids=())
    (group,) = TransformersRollout(model).generate(prompts, sampling)
    drawn = [one.token_ids[0] for one in group]
    assert {token: drawn.count(token) / 2000 for token in set(drawn)} == pytest.approx(shares, abs=0.04)
    assert [group] == TransformersRollout(model).generate(prompts, sampling)
