"""The GPU code compiles, and the package builds, on a machine with no GPU."""

import json
import shutil
import sys

import pytest

from polia_kernels import _native
from tests.kernels.commands import ROOT, run


@pytest.mark.parametrize("architecture", [80, 90])
def test_triton_kernels_compile_without_spills_or_recompiles(architecture):
    report = json.loads(run(sys.executable, "-m", "tests.kernels.compile_for_gpu", str(architecture)))
    expected = {"score", "gradient", "divergence", "surrogate", "column_abs_sum", "gather_columns", "scale"}
    expected |= {"_forward", "_backward", "_attend"}  # the norm, and decode attention
    expected |= {"gather", "project", "merge"} if architecture == 90 else set()
    assert {build["kernel"].removesuffix("_kernel") for build in report["builds"]} == expected
    for build in report["builds"]:
        assert build["STACK"] == build["LOCAL"] == 0, build
        assert build["wide_loads"] or not build["aligned_vocab"], build
        assert build["async_gemms"] == (build["kernel"] == "project_kernel") or build["kernel"] == "_attend", build
        # Only Hopper runs the projection. Consumer cards have 99 kB.
        assert build["shared_bytes"] <= (227 if architecture == 90 else 99) << 10, build
    assert report["recompiles"] == 0


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_code_compiles_without_warnings(tmp_path):
    flags = "-std=c++17", "-arch=sm_90", "-Werror=all-warnings", "--resource-usage"
    report = run("nvcc", *flags, "-c", "csrc/gpu.cu", "-o", str(tmp_path / "gpu.o"))
    for step in ("MatchBox", "KeepStrongestClaims", "GroupByEvidence", "NormalizeGroup", "DeviceMergeSort"):
        assert step in report
    assert _native.built_with_cuda


@pytest.mark.download
def test_a_wheel_builds_with_no_torch_and_no_cuda(tmp_path):
    """pip's isolated build environment holds no torch."""
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "build", "out", "runs", "*.egg-info"))
    install = "pip", "install", "--no-deps", "--target", str(tmp_path / "site"), str(source)
    run(sys.executable, "-m", *install, CMAKE_ARGS="-DPOLIA_CUDA=OFF")
    program = (
        "import sys, torch, polia_kernels as k;"
        "print(k._native.built_with_cuda, 'transformers' in sys.modules,"
        " k.group_normalize(torch.tensor([1., 3.]), torch.tensor([0, 0]), correction=0, eps=0).tolist())"
    )
    assert run(sys.executable, "-c", program, cwd=tmp_path / "site").strip() == "False False [-1.0, 1.0]"


@pytest.mark.gpu
def test_the_extension_runs_on_the_gpu_rather_than_through_the_cpu():
    assert _native.cuda_is_usable()
