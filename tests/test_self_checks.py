"""Each fast path's self-check passes on the real code, and catches a fault that is planted in it."""

from itertools import pairwise

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.qwen3_5 import modeling_qwen3_5

from polia import PoliaError
from polia.cli import main
from polia.models import gpu_layers
from polia.replay import attention, recurrence
from polia.rollout import draws, static_decoder
from polia_kernels import capability, linear_logprobs, rms_norm, rows_triton
from tests import tiny
from tests.backends import DEVICE, Setup, on_either_device
from tests.rollout.test_decoding import needs_loops
from tests.trainers import make_trainer

ON_GPU = DEVICE.type == "cuda"
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter's bf16 is not to be trusted


def flash_on_a_cpu(query, key, value, queries, keys, scaling, *, causal):
    outputs = []
    for (start, stop), (first, last) in zip(pairwise(queries.bounds), pairwise(keys.bounds), strict=True):
        visible = torch.ones(stop - start, last - first).tril(last - first - (stop - start)).bool() if causal else None
        operands = (x.transpose(0, 1).float() for x in (query[start:stop], key[first:last], value[first:last]))
        outputs.append(scaled_dot_product_attention(*operands, visible, scale=scaling, enable_gqa=True))
    return torch.cat(outputs, dim=1).transpose(0, 1)


def decoder_case(device):
    model, _ = tiny.patched_model("qwen2_5_vl", device)
    return model.eval(), 0, torch.bfloat16 if ON_GPU else torch.float32


def recurrent_case(device):
    layer = tiny.patched_model("qwen3_5", device)[0].get_decoder().layers[0].linear_attn
    return layer, 0, torch.float32, True, False


def changed(**changes):
    """The same function with other keyword arguments."""
    return lambda real: (
        lambda *given, **options: real(*given, **options | {x: y(options[x]) for x, y in changes.items()})
    )


def halved_gradient(real):
    return lambda *given, **options: (output := real(*given, **options)) / 2 + output.detach() / 2


def without_its_state(real):
    def rule(*given, **options):
        return real(*given, **options | {"initial_state": None})

    rule.__wrapped__ = real
    return rule


NORM = modeling_qwen3_5.Qwen3_5RMSNorm
# The path, its case, and the function that gets the fault.
FAULTS = {
    "row kernels": (
        capability.ROW_KERNELS,
        lambda _: (),
        rows_triton,
        "write_logit_gradient",
        lambda real: lambda *x: (real(*x), x[-1].neg_()),
    ),
    "norm": (
        gpu_layers.TRITON_NORM,
        lambda _: (NORM, 40, torch.float32, HALF),
        rms_norm,
        "rms_norm",
        changed(offset=lambda _: 0.0),
    ),
    "norm's backward": (
        gpu_layers.TRITON_NORM,
        lambda _: (NORM, 40, torch.float32, HALF),
        rms_norm,
        "rms_norm",
        halved_gradient,
    ),
    "tree": (attention.TREE_FLASH, lambda _: (2, 16, HALF), attention, "flash", changed(causal=lambda _: False)),
    "tree's backward": (attention.TREE_FLASH, lambda _: (2, 16, HALF), attention, "flash", halved_gradient),
    "windows": (gpu_layers.WINDOW_FLASH, lambda _: (16, HALF), gpu_layers, "flash", changed(causal=lambda _: True)),
    "decode attention": (
        static_decoder.DECODE_ATTENTION,
        decoder_case,
        static_decoder,
        "attend_and_append",
        changed(prompt_of_sequence=torch.zeros_like),
    ),
    "graphs": (
        static_decoder.CUDA_GRAPHS,
        decoder_case,
        static_decoder,
        "run_and_record",
        lambda _: lambda step, _: step() or (lambda: None),
    ),
    "linear attention": (
        recurrence.LINEAR_ATTENTION,
        recurrent_case,
        modeling_qwen3_5,
        "torch_recurrent_gated_delta_rule",
        without_its_state,
    ),
}


@needs_loops
@on_either_device
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, device, monkeypatch):
    path, make_case, owner, function, spoil = FAULTS[name]
    monkeypatch.setattr(recurrence, "has_fused_kernels", lambda: name == "linear attention")
    if not ON_GPU:  # these two exist only on a GPU
        monkeypatch.setattr(static_decoder, "run_and_record", lambda step, _: step() or step)
        for module in (attention, gpu_layers):
            monkeypatch.setattr(module, "flash", flash_on_a_cpu)
    monkeypatch.setattr(path, "_faults", {})
    case, random_state = make_case(device), torch.get_rng_state()
    with torch.no_grad(), torch.autocast(device.type):  # as the first use may find things
        assert path.fault(device, *case) is None
    assert torch.equal(random_state, torch.get_rng_state())
    monkeypatch.setattr(path, "_faults", {})
    real = getattr(owner, function)
    monkeypatch.setattr(owner, function, spoil(recurrence._in_pytorch(real) if name == "linear attention" else real))
    with pytest.warns(UserWarning, match=f"{path.name} gave wrong results"):
        assert path.fault(device, *case)
    assert not path.is_on(device, *case)


@pytest.mark.gpu
def test_paths_that_fail_give_way_to_their_twins(monkeypatch):
    for path, owner, name in (
        (capability.ROW_KERNELS, rows_triton, "score_kernel"),
        (static_decoder.DECODE_ATTENTION, static_decoder, "attend_and_append"),
    ):
        monkeypatch.setattr(path, "_faults", {})
        monkeypatch.setattr(owner, name, None)
    hidden, weight = torch.randn((1, 3, 8), device="cuda"), torch.randn((50, 8), device="cuda")
    token_ids, setup = torch.tensor([[1, 2, 3]], device="cuda"), Setup(place="cuda")
    with pytest.warns(UserWarning, match="failed with TypeError"):
        logprobs = linear_logprobs(hidden, weight, token_ids, token_ids > 0)
        assert setup.largest_gap(setup.generate()) < 1e-4
    assert torch.allclose(logprobs[0], (hidden[0] @ weight.T).log_softmax(1).diagonal(1), atol=1e-5)


def test_the_sampler_gap_guards_our_own_decoder_too(tmp_path, monkeypatch):
    draw = draws.Draws.__call__
    monkeypatch.setattr(draws.Draws, "__call__", lambda self, states, shares: draw(self, states.roll(1, 2), shares))
    trainer = make_trainer(tmp_path)
    with pytest.raises(PoliaError, match=r"the decoder is faulty here.*That step was not applied"):
        trainer.train()
    assert trainer.state.global_step == 0


@on_either_device
def test_info_prints_the_checks(device, capsys):
    assert main(["info", "--check"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("agrees") >= 6 if ON_GPU else "only a GPU has fast paths" in printed
