"""Whole training steps, by phase, through polia's trainers and TRL's. docs/benchmarks-step.md gives the method."""

import os
import traceback
from functools import cache

import pytest
import torch

from bench.steps import ON_GPU, time_steps, work_for

SIZE = os.environ.get("BENCH_SIZE", "standard")  # or "long", or "dry"
_LIGER = {"use_liger_kernel": True}
ROWS = {
    "grpo-polia": {},
    "grpo-trl": {},
    "grpo-trl_liger": _LIGER,
    "grpo-trl_liger_bf16_weights": _LIGER | {"weights": torch.bfloat16},
    "distill-polia_sampled": {"loss": "sampled"},
    "distill-polia_exact": {"loss": "exact"},
    "distill-trl": {},
    "distill-trl_liger": _LIGER,
}
PHASES = {"grpo": ["step", "rollout", "update"], "distill": ["step", "rollout", "teacher", "update"]}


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
def timing_of(tmp_path_factory):
    @cache
    def run(row):
        method, name = row.split("-")
        side = name.split("_")[0]
        try:
            return time_steps(work_for(method, SIZE), side, method, tmp_path_factory.mktemp(row), **ROWS[row])
        except Exception:  # kept as text, or each of the row's phases would run it again
            return traceback.format_exc()

    return run


@pytest.mark.benchmark(timer=Playback.read)
@pytest.mark.parametrize(("row", "phase"), [(row, phase) for row in ROWS for phase in PHASES[row.split("-")[0]]])
def test_step(row, phase, timing_of, benchmark):
    method, name = row.split("-")
    if name.startswith("trl"):
        pytest.importorskip("trl")
    if "liger" in name:
        if not ON_GPU:
            pytest.skip("Liger's kernels need a GPU")
        pytest.importorskip("liger_kernel")
    timing = timing_of(row)
    if isinstance(timing, str):
        pytest.fail(timing, pytrace=False)
    benchmark.group = f"{method} {phase}: {work_for(method, SIZE)}"
    benchmark.extra_info |= timing.details
    benchmark.pedantic(Playback.pass_next, (iter(timing.seconds[phase]),), rounds=len(timing.seconds[phase]))
