from torch.profiler import ProfilerActivity, profile


def count_gemms(work, case):
    """Multiply-adds in GEMMs, in units of one lm_head GEMM: unmasked tokens x hidden x vocabulary."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recording:
        work()
    gemms = [event for event in recording.events() if event.name in ("aten::mm", "aten::addmm")]
    operands = [event.input_shapes[event.name == "aten::addmm" :][:2] for event in gemms]
    return sum(m * k * n for (m, k), (_, n) in operands) / (int(case["mask"].sum()) * case["weight"].numel())
