"""Reads `metrics.jsonl` into one series per metric, and adds up the time."""

import json
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

_SECONDS = "seconds/"
STEP_SECONDS = "seconds"  # a series of our own: the sum of a step's phases
EVALUATION = "evaluation"


@dataclass
class Series:
    steps: array = field(default_factory=lambda: array("d"))
    values: array = field(default_factory=lambda: array("d"))

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)


@dataclass
class Log:
    training: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    held_out: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by phase, for the whole run
    steps: int = 0  # up to the last line of training
    last_step: int = 0  # of any line
    finished: bool = False
    damaged_lines: int = 0

    def add(self, step: int, metrics: dict[str, float]) -> None:
        self.last_step = max(self.last_step, step)
        if "train_runtime" in metrics:  # the trainer's closing summary
            self.finished = True
            return
        metrics.pop("epoch", None)
        self.seconds[EVALUATION] += metrics.pop(f"eval_{_SECONDS}total", 0.0)
        phases = {name.removeprefix(_SECONDS): metrics.pop(name) for name in list(metrics) if name.startswith(_SECONDS)}
        if phases:
            self._add_time(step, phases)
        for name, value in metrics.items():
            (self.held_out if name.startswith("eval_") else self.training)[name.removeprefix("eval_")].add(step, value)

    def _add_time(self, step: int, phases: dict[str, float]) -> None:
        """A line holds seconds per step since the line before it, and lacks the phases that did not run."""
        if "update" in phases:
            phases["update"] -= phases.get("optimizer", 0.0)  # which is timed within it
        for phase, seconds in phases.items():
            self.seconds[phase] += seconds * (step - self.steps)
        self.training[STEP_SECONDS].add(step, sum(phases.values()))
        self.steps = step


def read_log(path: Path) -> Log:
    log = Log()
    with path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
                step = int(entry.pop("step"))
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                # A last line with no end is still being written, or was when the run was killed.
                log.damaged_lines += line.endswith(b"\n") and not line.isspace()
                continue
            log.add(step, {name: x for name, x in entry.items() if isinstance(x, int | float) and math.isfinite(x)})
    return log
