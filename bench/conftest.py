"""Each group of rows is one comparison. `python -m bench.report` turns a run's JSON into tables."""

import importlib.metadata
from contextlib import suppress

import pytest
import torch

from tests.kernels.memory import peak_bytes

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

_not_run = []


def pytest_addoption(parser):
    parser.addoption("--dry-run", action="store_true", help="tiny shapes, to check that the benchmarks work")


@pytest.fixture
def measure(benchmark):
    def run(group, work, rounds, *, row=None, memory=False):
        """Times `work` after one warm-up call, and returns its last result.

        Groups named "family: case" share a table, with a column for each `row` (by default the test's id).
        `memory` records the most that one call allocates.
        """

        def finished():
            result = work()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            return result

        benchmark.group = group
        if row is not None:
            benchmark.extra_info["row"] = row
        # A CPU has no time to spare, so there the warm-up is the call that is watched.
        if DEVICE.type == "cuda" or not memory:
            finished()
        if memory:
            benchmark.extra_info["allocated_bytes"] = peak_bytes(finished, DEVICE)
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        result = benchmark.pedantic(finished, rounds=rounds)
        if DEVICE.type == "cuda":
            benchmark.extra_info |= {
                "gpu": torch.cuda.get_device_name(),
                "peak_bytes": torch.cuda.max_memory_allocated(),
            }
        return result

    return run


def pytest_runtest_logreport(report):
    if report.skipped:
        _not_run.append({"name": report.nodeid, "reason": report.longrepr[2].removeprefix("Skipped: ")})
    elif report.failed:
        _not_run.append({"name": report.nodeid, "reason": f"{report.head_line} failed"})


def pytest_benchmark_update_json(config, benchmarks, output_json):
    versions = {}
    for package in ("torch", "triton", "transformers", "trl", "liger-kernel", "verl"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    processor = output_json["machine_info"]["cpu"].get("brand_raw", "CPU")
    on_cpu = f"{processor}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else on_cpu
    output_json |= {"device": DEVICE.type, "hardware": hardware, "versions": versions, "not_run": _not_run}
