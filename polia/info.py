"""`polia info`: versions, and which fast paths this machine gets."""

import argparse
import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

import torch

from polia_kernels import _native

_PACKAGES = ("polia", "torch", "triton", "transformers", "accelerate", "peft", "vllm", "trl", "verl")
_LINEAR_ATTENTION = "flash-linear-attention"


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _fast_paths() -> dict[str, str]:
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


def main(arguments: Sequence[str]) -> None:
    argparse.ArgumentParser(prog="polia info", description="Prints versions and fast paths.").parse_args(arguments)
    versions = {name: _version(name) or "not installed" for name in (*_PACKAGES, _LINEAR_ATTENTION)}
    for table in ({"python": platform.python_version()} | versions, _fast_paths()):
        print("".join(f"{name:<24}{value}\n" for name, value in table.items()))
