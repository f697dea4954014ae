"""Each group of rows is one comparison, and pytest-benchmark prints each row's ratio to the group's fastest."""

import pytest
import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def measure(benchmark):
    def run(group, work, rounds):
        """Times `work` after one warm-up call, and returns its last result."""

        def finished():
            result = work()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            return result

        benchmark.group = group
        finished()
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
