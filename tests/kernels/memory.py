import torch
from torch.profiler import ProfilerActivity, profile


def peak_bytes(work, device):
    """The most that `work` has allocated at any moment, beyond what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
    changes = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(torch.tensor([event.nbytes() for event in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max())
