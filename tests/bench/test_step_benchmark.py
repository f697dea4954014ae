import pytest

from bench.steps import time_steps, work_for


@pytest.mark.parametrize("method", ["grpo", "distill"])
@pytest.mark.parametrize("side", ["polia", "trl"])
def test_the_step_benchmarks_phases_are_parts_of_its_step(side, method, tmp_path):
    if side == "trl":
        pytest.importorskip("trl")
    seconds = time_steps(work_for(method, "dry"), side, method, tmp_path).seconds
    (step,) = seconds.pop("step")
    assert {"rollout", "update"} <= set(seconds)
    assert ("teacher" in seconds) == (method == "distill")
    assert all(phase > 0 for (phase,) in seconds.values())
    assert sum(phase for (phase,) in seconds.values()) <= step
