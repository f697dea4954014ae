"""What makes the transformers rollout fast: the static decoder, its kernel and graphs, and prepacked linear layers."""

import math
from dataclasses import replace

import pytest
import torch
import triton
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from polia.demo.model import make_tokenizer
from polia.rollout import linears, static_decoder, transformers_backend
from polia.rollout.interface import Sampling
from polia.rollout.prefill import Start, prefill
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


def sampled_and_plain_logprobs(model, processor, sampling=SAMPLING, autocast=False, draft_tokens=None):
    """Of all sampled tokens. The plain ones are from the model's own forward in fp32."""
    prompts = tiny.encode_all(tiny.make_encoder(model, processor), tiny.mixed_rows())
    excluded = tuple(range(256, model.lm_head.out_features))
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        backend = TransformersRollout(model, draft_tokens=draft_tokens)
        groups = backend.generate(prompts, replace(sampling, excluded_ids=excluded))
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
@pytest.mark.parametrize(
    ("key_heads", "sharing", "size", "rotary", "tokens"), [(2, 3, 24, 24, 5), (2, 8, 128, 128, 8), (1, 1, 256, 64, 1)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3)])
def test_a_step_reads_its_prompt_and_its_own_tokens_only(
    key_heads, sharing, size, rotary, tokens, dtype, tolerance, device
):
    def draw(*shape):
        return torch.randn((*shape, size), device=device).to(dtype)

    prompt_lengths, prompt_of_sequence, lengths = [70, 3], [1, 0, 0], [33, 0, 20]
    prompt_kv_cache, rollout_kv_cache = draw(2, 70, 2, key_heads), draw(3, 44, 2, key_heads)
    prompt_kv_cache[1, 3:] = torch.nan
    for row, length in enumerate(lengths):
        rollout_kv_cache[row, length:] = torch.nan
    query, key, value = draw(3, tokens, key_heads * (sharing + 2)).split([key_heads * sharing, key_heads, key_heads], 2)
    angles = torch.randn((3, tokens, rotary // 2), device=device).repeat(1, 1, 2)
    outputs = attend_and_append(
        *(part.flatten(2).flatten(0, 1) for part in (query, key, value)),
        *(angles.cos(), angles.sin(), size**-0.5),
        prompt_kv_cache=prompt_kv_cache,
        prompt_lengths=torch.tensor(prompt_lengths, dtype=torch.int32, device=device),
        prompt_of_sequence=torch.tensor(prompt_of_sequence, device=device),
        rollout_kv_cache=rollout_kv_cache,
        rollout_lengths=torch.tensor(lengths, dtype=torch.int32, device=device),
    ).view(query.shape)
    query, key = apply_rotary_pos_emb(query.double(), key.double(), angles.cos(), angles.sin(), unsqueeze_dim=2)
    for row, (prompt, length) in enumerate(zip(prompt_of_sequence, lengths, strict=True)):
        assert relative_error(rollout_kv_cache[row, length : length + tokens, 0], key[row]) < tolerance
        assert torch.equal(rollout_kv_cache[row, length : length + tokens, 1], value[row])
        assert rollout_kv_cache[row, length + tokens :].isnan().all()
        for token in range(tokens):
            own = rollout_kv_cache[row, : length + token + 1]
            pairs = torch.cat([prompt_kv_cache[prompt, : prompt_lengths[prompt]], own])
            keys, values = pairs.double().repeat_interleave(sharing, dim=2).unbind(1)
            weights = (torch.einsum("hd,lhd->hl", query[row, token], keys) / math.sqrt(size)).softmax(1)
            assert relative_error(outputs[row, token], torch.einsum("hl,lhd->hd", weights, values)) < tolerance


@needs_loops
@on_either_device
@pytest.mark.parametrize(
    ("family", "draft_tokens"),
    [(family, 2) for family in tiny.PACKED] if DEVICE.type == "cuda" else [("qwen3_5", 0), ("qwen3_vl", 2)],
)
def test_the_static_decoder_stays_right_as_its_cache_grows_and_its_batch_shrinks(
    family, draft_tokens, device, monkeypatch
):
    shapes, advance = set(), static_decoder.StaticDecoder.advance

    def watched(self, token_ids):
        states = advance(self, token_ids)
        shapes.add((len(self._prompt_of_slot), self._capacity))
        return states

    monkeypatch.setattr(static_decoder, "_FIRST_CAPACITY", 3)
    monkeypatch.setattr(static_decoder, "_FREE_SEQUENCES", 1)
    monkeypatch.setattr(static_decoder.StaticDecoder, "advance", watched)
    monkeypatch.setattr(transformers_backend, "_static_route", lambda _: device.type == "cuda")
    model, sampling = tiny.patched_model(family, device), replace(SAMPLING, group_size=2, max_tokens=14)
    sampled, plain = sampled_and_plain_logprobs(with_lora(model[0]), model[1], sampling, draft_tokens=draft_tokens)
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
    prefilled = prefill(model.eval(), [Start(prompt.segment, [[]])], 1000)
    decoder = static_decoder.StaticDecoder(model, prefilled, 8, record=False)
    decoder.advance(torch.tensor([[40]]))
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
        static_decoder.StaticDecoder, "advance", lambda *given: (advance(*given), torch.cuda.empty_cache())[0]
    )
    for _ in range(3):
        assert relative_error(*sampled_and_plain_logprobs(model, processor, autocast=True)) < 0.01


@pytest.mark.gpu
def test_steps_are_replayed_and_leave_no_memory_behind():
    model, processor = tiny.patched_model("qwen2_5_vl", "cuda")
    prompts, calls, held = tiny.encode_all(tiny.make_encoder(model, processor), tiny.mixed_rows()), [], []
    TransformersRollout(model).generate(prompts, SAMPLING)  # with the self-checks
    model.get_decoder().norm.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(4):
        TransformersRollout(model, draft_tokens=0).generate(prompts, replace(SAMPLING, stop_ids=frozenset()))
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
    monkeypatch.setitem(transformers_backend._STEPS_PER_READ, "cpu", 6)
    sampled, plain = sampled_and_plain_logprobs(*tiny.patched_model(), replace(SAMPLING, max_tokens=20))
    assert (sampled - plain).abs().max() < 1e-4


@pytest.mark.parametrize("vocab", [5001, 5120], ids=["odd", "in blocks"])
def test_a_large_vocabulary_is_sampled_in_proportion(vocab):
    model, processor = tiny.patched_model(padding=vocab - len(make_tokenizer([])))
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
