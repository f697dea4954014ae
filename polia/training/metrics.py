"""Collects metrics between log lines, and writes them to `metrics.jsonl`."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import TrainerCallback

from ..files import append_lines, write_lines
from ..run_folder import METRICS_FILE


class Meter:
    """Weighted means of whatever was recorded since the last `take`."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._sums: dict[str, tuple[Any, Any]] = defaultdict(lambda: (0.0, 0.0))  # of value x weight, and of weight
        self._counts, self._slowest = Counter[str](), defaultdict[str, float](float)
        self._phases: list[str] = []

    def add(self, name: str, value: torch.Tensor | float, weight: torch.Tensor | float = 1.0) -> None:
        total, weights = self._sums[name]
        self._sums[name] = total + value * weight, weights + weight

    def add_all(self, metrics: Mapping[str, Iterable[float]]) -> None:
        """NaN is a value that is missing."""
        for name, values in metrics.items():
            if known := [value for value in values if not math.isnan(value)]:
                self.add(name, sum(known) / len(known), len(known))

    def count(self, name: str, number: int) -> None:
        """For a metric that is summed, and logged only if it is not 0."""
        self._counts[name] += number

    def add_slowest(self, name: str, amount: float) -> None:
        """For a cost, which is logged per step, on the rank where it is highest."""
        self._slowest[name] += amount

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        self._phases.append(phase)
        start = _now()
        yield
        self.add_slowest(f"seconds/{self._phases.pop()}", _now() - start)

    @property
    def phase(self) -> str | None:
        """The innermost that has not ended: after an error, the one that it came from."""
        return next(reversed(self._phases), None)

    def take(self, steps: int = 1) -> dict[str, float]:
        """The means over all ranks, and the costs. Every rank must call this."""
        own = {name: (float(total), float(weights)) for name, (total, weights) in self._sums.items()}
        sums, counts, costs = zip(*gather_object([(own, self._counts, dict(self._slowest))]), strict=True)
        means: dict[str, float] = dict(sum(counts, Counter()))
        for name in (name for rank in sums for name in rank):
            totals, weights = zip(*(rank[name] for rank in sums if name in rank), strict=True)
            if sum(weights):
                means[name] = sum(totals) / sum(weights)
        for name in (name for rank in costs for name in rank):
            means[name] = max(rank.get(name, 0.0) for rank in costs) / steps
        self.clear()
        return means


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class MetricsFile(TrainerCallback):
    """Keeps `metrics.jsonl` equal to the trainer's log history."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # On a resume this drops the lines of steps that came after the checkpoint.
        if args.should_save:
            write_lines(Path(args.output_dir) / METRICS_FILE, map(_line, state.log_history))

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save and state.max_steps > 0:  # an evaluation before any training belongs to no run
            append_lines(Path(args.output_dir) / METRICS_FILE, [_line(state.log_history[-1])])


def _line(entry: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    broken = [name for name, value in entry.items() if isinstance(value, float) and not math.isfinite(value)]
    return {"step": entry["step"]} | entry | dict.fromkeys(broken)
