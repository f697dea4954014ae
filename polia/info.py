"""`polia info`: versions, and which fast paths this machine gets, and whether they work."""

import argparse
import platform
import time
import warnings
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

_PACKAGES = (
    "polia",
    "torch",
    "triton",
    "transformers",
    "accelerate",
    "peft",
    "bitsandbytes",
    "torchao",
    "vllm",
    "trl",
    "verl",
)
_LINEAR_ATTENTION = "flash-linear-attention"


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _fast_paths() -> dict[str, str]:
    import torch  # late, so that `--help` is quick

    from polia_kernels import _native

    if not torch.cuda.is_available():
        return {
            "device": f"CPU, {torch.get_num_threads()} threads",
            "losses": "PyTorch, in chunks",
            "advantages": "C++" + " (CUDA kernels are built too)" * _native.built_with_cuda,
            "rollout": "transformers, with shared prompts",
        }
    major, minor = torch.cuda.get_device_capability()
    no_cuda = "the driver cannot run its CUDA kernels" if _native.built_with_cuda else "it was built without nvcc"
    return {
        "device": f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, sm_{major}{minor}",
        "losses": "Triton",
        "advantages": "CUDA" if _native.cuda_is_usable() else f"C++ on the CPU, since {no_cuda}",
        "replay": "FlashAttention" if major >= 8 else "masked SDPA, since FlashAttention needs sm_80",
        "rollout": "vLLM" if _version("vllm") else "transformers, with CUDA graphs; the vllm extra adds vLLM",
        "Qwen3.5": _LINEAR_ATTENTION if _version(_LINEAR_ATTENTION) else "slow without the qwen35 extra",
    }


def _self_checks() -> dict[str, str]:
    """At Qwen2.5-VL-3B's and Qwen3.5-4B's sizes. The decoder runs on the demo's small model."""
    import torch

    if not torch.cuda.is_available():
        return {"self-checks": "none: only a GPU has fast paths that need one"}
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRMSNorm
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    from polia_kernels.capability import FUSED_PROJECTION, ROW_KERNELS

    from .demo.model import make_model
    from .models.gpu_layers import TRITON_NORM, WINDOW_FLASH
    from .models.loading import patch_model
    from .replay.attention import TREE_FLASH
    from .replay.recurrence import LINEAR_ATTENTION, has_fused_kernels
    from .rollout.static_decoder import CUDA_GRAPHS, DECODE_ATTENTION

    device, major = torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_capability()[0]
    dtype, model = torch.bfloat16 if major >= 8 else torch.float16, patch_model(make_model([])[0]).to(device).eval()
    checks: list[tuple[Any, ...]] = [(ROW_KERNELS,), (TRITON_NORM, Qwen2_5_VLRMSNorm, 2048, torch.float32, dtype)]
    checks += [(FUSED_PROJECTION, dtype)] * (major == 9)
    checks += [(TREE_FLASH, 8, 128, dtype), (WINDOW_FLASH, 80, dtype)] * (major >= 8)
    checks += [(path, model, model.num_parameters(), dtype) for path in (DECODE_ATTENTION, CUDA_GRAPHS)]
    if has_fused_kernels():
        layer = Qwen3_5GatedDeltaNet(Qwen3_5TextConfig(), 0).to(device)
        checks.append((LINEAR_ATTENTION, layer, layer.conv_dim, dtype, False, True))
    outcomes = {}
    with warnings.catch_warnings(action="ignore"):  # the table says it
        for path, *case in checks:
            start = time.perf_counter()
            outcomes[path.name] = path.fault(device, *case) or f"agrees ({time.perf_counter() - start:.2f} s)"
    return outcomes


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="polia info", description="Prints versions and fast paths.")
    parser.add_argument("--check", action="store_true", help="compare each of the GPU's fast paths with its plain twin")
    checks = parser.parse_args(arguments).check
    versions = {name: _version(name) or "not installed" for name in (*_PACKAGES, _LINEAR_ATTENTION)}
    for table in (
        {"python": platform.python_version()} | versions,
        _fast_paths(),
        *([_self_checks()] if checks else []),
    ):
        width = max(22, *map(len, table)) + 2
        print("".join(f"{name:<{width}}{value}\n" for name, value in table.items()))
