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
    head,
    linear_distill_loss,
    linear_logprobs,
    linear_policy_loss,
    linear_reverse_kl,
    policy_loss,
    rows_triton,
)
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
            "aligned": bound["vocab"] % 16 == 0,
        }


def launch_all(lengths):
    plain = {"spans": None, "old_logprobs": None, "ref_logprobs": None, "objective": PolicyObjective()}
    to_old = {"ref_logprobs": None, "objective": PolicyObjective(kl_coef=0.1, kl_target="old")}
    for dtype, vocab, options in [
        (torch.bfloat16, 1024, {"excluded_ids": [0]}),
        (torch.bfloat16, 1001, {"excluded_ids": [0]}),
        (torch.float16, 1024, to_old),
        (torch.float32, 1024, plain),
    ]:
        case = make_case("cpu", dtype, vocab=vocab, lengths=lengths, **options)
        hidden, weight = case.pop("hidden").requires_grad_(), case.pop("weight")
        linear_policy_loss(hidden, weight, **case, workspace_bytes=50_000).loss.backward()
        linear_logprobs(hidden, weight, case["token_ids"], case["mask"]).sum().backward()
        tokens, gate = (case["token_ids"], case["mask"]), case["advantages"]
        linear_distill_loss(hidden, weight, *tokens, -case["mask"].float(), gate, old_logprobs=case["old_logprobs"])
        linear_reverse_kl(hidden, weight, hidden, weight, *tokens, gate, excluded_ids=case.get("excluded_ids"))
        output = policy_loss(hidden @ weight.T, **case)
        # No kernel ran, so the slopes are 0; NaN makes them count as live.
        output.loss.backward(torch.tensor(torch.nan))


if __name__ == "__main__":
    builds = {}
    for name in ("score_kernel", "gradient_kernel", "divergence_kernel"):
        setattr(
            rows_triton, name, Compiler(getattr(rows_triton, name), GPUTarget("cuda", int(sys.argv[1]), 32), builds)
        )
    head.rows_torch = rows_triton
    launch_all((7, 3, 0, 5))
    first = len(builds)
    launch_all((16, 16, 1))
    print(json.dumps({"builds": list(builds.values()), "recompiles": len(builds) - first}))
