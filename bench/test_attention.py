"""One layer's attention over a packed row, forward and backward, with Qwen2.5-VL-3B's heads."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from bench.conftest import DEVICE
from polia.replay.attention import MaskedTreeAttention, TreeAttention
from polia.replay.layout import Placement
from tests.reference import relative_error

ON_GPU = DEVICE.type == "cuda"
HEADS, KEY_HEADS, SIZE = (16, 2, 128) if ON_GPU else (4, 1, 128)
LAYER = SimpleNamespace(num_key_value_groups=HEADS // KEY_HEADS, is_causal=True)
# Prompts, a prompt's length, and its completions' lengths.
CASES = {"2 x (400 + 16 x 150)": (2, 400, [150] * 16)}
if ON_GPU:
    CASES["2 x (4,000 + 16 x 30 to 585)"] = (2, 4000, range(30, 600, 37))
    CASES["400 + 8 x 2,000"] = (1, 400, [2000] * 8)


def place(prompts, prompt_length, lengths):
    placements, start = [], 0
    for _ in range(prompts):
        prompt = range(start, start := start + prompt_length)
        placements.append(Placement(prompt, ()))
        for length in lengths:
            placements.append(Placement(range(start, start := start + length), (prompt,)))
    return placements


def visibility(placements):
    """In depth-first order a token is seen from itself up to the end of its segment's subtree."""
    ends = torch.empty(placements[-1].own.stop, dtype=torch.int64)
    for own, ancestors in placements:
        for part in (*ancestors, own):
            ends[part.start : part.stop] = own.stop
    ends = ends.to(DEVICE)
    return len(ends), lambda _, __, query, key: (key <= query) & (query < ends[key])


def dense_mask(placements, device):
    length, sees = visibility(placements)
    places = torch.arange(length, device=device)
    mask = sees(None, None, places[:, None], places)

    def attend(layer, query, key, value, scaling):
        key, value = (part.repeat_interleave(layer.num_key_value_groups, dim=1) for part in (key, value))
        return scaled_dot_product_attention(query, key, value, mask, scale=scaling).transpose(1, 2)

    return attend


def flex(placements, device):
    if not ON_GPU:
        pytest.skip("FlexAttention has no backward on a CPU")
    length, sees = visibility(placements)
    options = {"block_mask": create_block_mask(sees, None, None, length, length, device), "enable_gqa": True}
    compiled = torch.compile(flex_attention, dynamic=True)
    return lambda _, query, key, value, scaling: compiled(query, key, value, **options).transpose(1, 2)


ROWS = {"polia": TreeAttention, "masked buckets": MaskedTreeAttention, "flex": flex, "dense mask": dense_mask}


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("case", CASES)
def test_attention(case, row, measure, pytestconfig):
    placements = place(*((1, 9, [5, 3]) if pytestconfig.getoption("--dry-run") else CASES[case]))
    torch.manual_seed(0)
    upstream, *inputs = (
        torch.randn((1, placements[-1].own.stop, heads, SIZE), device=DEVICE).to(torch.bfloat16 if ON_GPU else None)
        for heads in (HEADS, HEADS, KEY_HEADS, KEY_HEADS)
    )

    def run(attend, dtype=None):
        operands = [tensor.to(dtype).transpose(1, 2).requires_grad_() for tensor in inputs]
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            outputs = attend(LAYER, *operands, SIZE**-0.5)
        return outputs, *torch.autograd.grad(outputs, operands, upstream.to(dtype))

    attend = ROWS[row](placements, DEVICE)
    actual = measure(f"attention: {case}", lambda: run(attend), 20 if ON_GPU else 3, row=row, memory=True)
    for pair in zip(actual, run(dense_mask(placements, DEVICE), torch.float32), strict=True):
        assert relative_error(*pair) < (0.01 if ON_GPU else 1e-5)
