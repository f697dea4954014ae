import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(work, device):
    """The most that `work` has allocated at any moment, beyond what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        # Not `memory_allocated`, which counts up to 1 MiB more for each tensor that gets a larger cached block.
        before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
        work()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    changes = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max())
