"""Whole training steps, by phase, through polia's trainers and TRL's. docs/benchmarks-step.md gives the method."""

import os
import traceback
from functools import cache
from importlib.util import find_spec

import pytest
import torch

from bench.steps import ON_GPU, time_steps, work_for

_LIGER = {"use_liger_kernel": True}
ROWS = {
    "default-polia": {},
    "default-polia_max_staleness_8": {"max_staleness": 8},
    "default-trl": _LIGER | {"weights": torch.bfloat16} if ON_GPU else {},
    "grpo-polia": {},
    "grpo-trl": {},
    "grpo-trl_with_our_import": {"our_import": True},
    "grpo-trl_liger": _LIGER,
    "grpo-trl_liger_bf16_weights": _LIGER | {"weights": torch.bfloat16},
    "distill-polia_sampled": {"loss": "sampled"},
    "distill-polia_exact": {"loss": "exact"},
    "distill-trl": {},
    "distill-trl_liger": _LIGER,
    # Last, since an engine keeps its memory.
    "grpo_vllm-polia": {"vllm": True},
    "grpo_vllm-trl": {"vllm": True} | (_LIGER if ON_GPU else {}),
}
PHASES = {"grpo": ["step", "rollout", "update"], "distill": ["step", "rollout", "teacher", "update"]}
PHASES["default"] = PHASES["grpo"]


def method_and_side(row):
    return [part.split("_")[0] for part in row.split("-")]


class Playback:
    """pytest-benchmark's timer here. One run of a trainer times all phases, and each then gets a row."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now

    @classmethod
    def pass_next(cls, seconds):
        cls.now += next(seconds)


@pytest.fixture(scope="module")
def size(pytestconfig):
    """BENCH_SIZE=long has a larger image, longer completions and smaller groups."""
    return "dry" if pytestconfig.getoption("--dry-run") else os.environ.get("BENCH_SIZE", "standard")


@pytest.fixture(scope="module")
def timing_of(size, tmp_path_factory):
    @cache
    def run(row):
        method, side = method_and_side(row)
        try:
            return time_steps(work_for(method, size), side, method, tmp_path_factory.mktemp(row), **ROWS[row])
        except Exception:  # kept as text, or each of the row's phases would run it again
            return traceback.format_exc()

    return run


@pytest.mark.benchmark(timer=Playback.read)
@pytest.mark.parametrize(("row", "phase"), [(row, phase) for row in ROWS for phase in PHASES[method_and_side(row)[0]]])
def test_step(row, phase, size, timing_of, benchmark):
    (method, side), (comparison, name) = method_and_side(row), row.split("-")
    if "use_liger_kernel" in ROWS[row] and not ON_GPU:
        pytest.skip("Liger's kernels need a GPU")
    needs = {"trl": side == "trl", "vllm": "vllm" in ROWS[row], "liger_kernel": "use_liger_kernel" in ROWS[row]}
    if missing := [package for package, needed in needs.items() if needed and find_spec(package) is None]:
        pytest.skip(f"{missing[0]} is not installed")
    timing = timing_of(row)
    if isinstance(timing, str):
        pytest.fail(timing, pytrace=False)
    benchmark.group = f"{comparison}, {work_for(method, size)}: {phase}"
    benchmark.extra_info |= timing.details | {"row": name}
    benchmark.pedantic(Playback.pass_next, (iter(timing.seconds[phase]),), rounds=len(timing.seconds[phase]))
