"""Compiles the Triton kernels for a GPU that need not be present, and prints what each build uses.

Run as a program, in a process without TRITON_INTERPRET. The arguments come from the package's own launcher.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from polia_kernels import (
    PolicyObjective,
    decode_attention,
    head,
    linear_distill_loss,
    linear_logprobs,
    linear_policy_loss,
    linear_reverse_kl,
    policy_loss,
    projection,
    rms_norm,
    rows_triton,
)
from polia_kernels.tokens import Targets, flat_positions, zero_scores
from tests.kernels.cases import make_case


class Compiler:
    """Takes a kernel's place: a launch compiles it for `target` instead of running it."""

    def __init__(self, kernel, target, builds):
        self.kernel, self.target, self.builds = kernel, target, builds

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **keywords):
        backend = make_backend(self.target)
        bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        bound, specialization, options = bind(*arguments, **keywords)
        key = self.kernel.__name__, str(specialization)
        if key in self.builds:
            return
        options, *description = self.kernel._pack_args(backend, keywords, bound, specialization, options)
        compiled = triton.compile(ASTSource(self.kernel, *description), target=self.target, options=vars(options))
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(compiled.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        self.builds[key] = {name: int(count) for name, count in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)} | {
            "kernel": self.kernel.__name__,
            "wide_loads": bool(re.search(r"ld\.global[.\w:]*\.v4", compiled.asm["ptx"])),
            "aligned_vocab": bound.get("vocab", 1) % 16 == 0,
            "async_gemms": "wgmma.mma_async" in compiled.asm["ptx"],
            "shared_bytes": compiled.metadata.shared,
        }


def launch_all(lengths):
    plain = {"spans": None, "old_logprobs": None, "ref_logprobs": None, "objective": PolicyObjective()}
    to_old = {"ref_logprobs": None, "objective": PolicyObjective(kl_coef=0.1, kl_target="old")}
    bonus = {"objective": PolicyObjective(entropy_coef=0.1, ratio_level="sequence")}
    for dtype, vocab, options in [
        (torch.bfloat16, 1024, {"excluded_ids": [0]}),
        (torch.bfloat16, 1001, {"excluded_ids": [0]} | bonus),
        (torch.float16, 1024, to_old),
        (torch.float32, 1024, plain),
    ]:
        case = make_case("cpu", dtype, vocab=vocab, lengths=lengths, **options)
        hidden, weight = case.pop("hidden").requires_grad_(), case.pop("weight")
        linear_policy_loss(hidden, weight, **case, workspace_bytes=50_000).loss.backward()
        softcap = 30.0 if dtype == torch.float16 else None
        linear_logprobs(hidden, weight, case["token_ids"], case["mask"], softcap=softcap).sum().backward()
        tokens, gate = (case["token_ids"], case["mask"]), case["advantages"]
        linear_distill_loss(hidden, weight, *tokens, -case["mask"].float(), gate, old_logprobs=case["old_logprobs"])
        linear_reverse_kl(hidden, weight, hidden, weight, *tokens, gate, excluded_ids=case.get("excluded_ids"))
        output = policy_loss(hidden @ weight.T, **case)
        # No kernel ran, so every grad_logprob is 0; NaN makes them count as having a gradient.
        output.loss.backward(torch.tensor(torch.nan))


def launch_matrix_kernels(tokens):
    gradient = torch.zeros(tokens, 1024, dtype=torch.bfloat16)
    rows_triton.column_abs_sums(gradient, torch.ones(tokens))
    rows_triton.gather_columns(gradient, torch.arange(64 * tokens))
    rows_triton.scale_gradient(weight := gradient[:2], torch.tensor(2.0), weight)


def launch_projection(lengths):
    case = make_case("cpu", torch.bfloat16, lengths=lengths, size=2048, vocab=2000)
    targets = Targets(case["token_ids"], case["mask"], None, 1.0, None)
    lm_head = head.Head(case["weight"], None, torch.bfloat16)
    lm_head.weight = case["weight"]  # as on a GPU; a CPU upcasts it
    for with_gradient in (True, False):
        arguments = lm_head, case["hidden"], flat_positions(case["mask"]).split(9), targets
        list(projection.score_chunks(*arguments, zero_scores(case["mask"]), with_gradient=with_gradient))


def launch_model_kernels(rollouts):
    """At the sizes of Qwen2.5-VL-3B and 7B, with 7 drafts for the latter, and of Qwen3.5-4B."""
    for size, gated in ((2048, False), (128, True)):
        inputs, weight = torch.zeros((rollouts, size), requires_grad=True), torch.ones(size, requires_grad=True)
        options = {"eps": 1e-6, "offset": 0.0, "dtype": torch.bfloat16}
        rms_norm.rms_norm(inputs, weight, inputs if gated else None, **options).sum().backward()
    for tokens, heads, kv_heads, size, rotary in ((1, 16, 2, 128, 128), (8, 28, 4, 128, 128), (1, 16, 4, 256, 64)):
        joined = torch.zeros((rollouts * tokens, (heads + 2 * kv_heads) * size), dtype=torch.bfloat16)
        kv_cache, angles = (
            joined.new_zeros((rollouts, 2 * rollouts, 2, kv_heads, size)),
            torch.zeros(rollouts, tokens, rotary),
        )
        lengths = torch.zeros(rollouts, dtype=torch.int32)
        decode_attention.attend_and_append(
            *joined.split([heads * size, kv_heads * size, kv_heads * size], dim=1),
            *(angles, angles, 0.1),
            prompt_kv_cache=kv_cache,
            prompt_lengths=lengths,
            prompt_of_sequence=lengths.long(),
            rollout_kv_cache=kv_cache,
            rollout_lengths=lengths,
        )


if __name__ == "__main__":
    builds, target = {}, GPUTarget("cuda", int(sys.argv[1]), 32)
    for module in (rows_triton, projection):
        for name, kernel in list(vars(module).items()):
            if isinstance(kernel, triton.JITFunction):
                setattr(module, name, Compiler(kernel, target, builds))
    for module, name in ((rms_norm, "_forward"), (rms_norm, "_backward"), (decode_attention, "_attend")):
        setattr(module, name, Compiler(getattr(module, name), target, builds))
    head.rows_torch = rows_triton
    counts = []
    for lengths in [(7, 3, 0, 5), (16, 16, 1)]:
        launch_all(lengths)
        launch_matrix_kernels(lengths[0])
        launch_model_kernels(lengths[0])
        if target.arch == 90:
            launch_projection(lengths)
        counts.append(len(builds))
    print(json.dumps({"builds": list(builds.values()), "recompiles": counts[1] - counts[0]}))
