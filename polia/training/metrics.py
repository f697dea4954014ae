"""Collects metrics between log lines, writes them to `metrics.jsonl`, and shows the main ones."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import ProgressCallback, TrainerCallback

from .run_folder import METRICS_FILE

_SHOWN = ("loss", "reward", "reverse_kl", "accuracy", "iou")


class Meter:
    """Weighted means of whatever was recorded since the last `take`."""

    def __init__(self) -> None:
        self._entries: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._seconds: dict[str, float] = defaultdict(float)
        self._started: dict[str, float] = {}

    def add(self, name: str, value: torch.Tensor | float, weight: torch.Tensor | float = 1.0) -> None:
        self._entries[name].append((value, weight))

    def add_all(self, metrics: Mapping[str, Iterable[float]]) -> None:
        """NaN is a value that is missing."""
        for name, values in metrics.items():
            self._entries[name] += [(value, 1.0) for value in values if not math.isnan(value)]

    def start(self, phase: str) -> None:
        self._started[phase] = _now()

    def stop(self, phase: str) -> None:
        self._seconds[phase] += _now() - self._started.pop(phase)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        self.start(phase)
        yield
        self.stop(phase)

    @property
    def phase(self) -> str | None:
        """The innermost that has not ended: after an error, the one that it came from."""
        return next(reversed(self._started), None)

    def take(self, steps: int = 1) -> dict[str, float]:
        """The means over all ranks, and each phase's seconds per step on its slowest. Every rank must call this."""
        own = {
            name: (float(sum(value * weight for value, weight in entries)), float(sum(weight for _, weight in entries)))
            for name, entries in self._entries.items()
        }
        sums, times = zip(*gather_object([(own, dict(self._seconds))]), strict=True)
        means = {}
        for name in (name for rank in sums for name in rank):
            totals, weights = zip(*(rank[name] for rank in sums if name in rank), strict=True)
            if sum(weights):
                means[name] = sum(totals) / sum(weights)
        for phase in (phase for rank in times for phase in rank):
            means[f"seconds/{phase}"] = max(rank.get(phase, 0.0) for rank in times) / steps
        self._entries.clear()
        self._seconds.clear()
        return means


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class MetricsFile(TrainerCallback):
    """Keeps `metrics.jsonl` equal to the trainer's log history."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # On a resume this drops the lines of steps that came after the checkpoint.
        self._write(args, state.log_history, "w")

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.max_steps > 0:  # an evaluation before any training belongs to no run
            self._write(args, state.log_history[-1:], "a")

    @staticmethod
    def _write(args: Any, entries: list[dict[str, float]], mode: str) -> None:
        if not args.should_save:
            return
        with (Path(args.output_dir) / METRICS_FILE).open(mode, encoding="utf-8") as file:
            for entry in entries:
                # JSON has no NaN or infinity.
                broken = [
                    name for name, value in entry.items() if isinstance(value, float) and not math.isfinite(value)
                ]
                file.write(json.dumps({"step": entry["step"]} | entry | dict.fromkeys(broken)) + "\n")


class Progress(ProgressCallback):
    """A bar with the main metrics beside it, in place of a printed line for every step."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if self.training_bar is None:
            return
        if shown := {name: f"{logs[name]:.3g}" for name in _SHOWN if name in logs}:
            self.training_bar.set_postfix(shown, refresh=False)
        if held_out := [f"{name} {logs[f'eval_{name}']:.3f}" for name in _SHOWN if f"eval_{name}" in logs]:
            self.training_bar.write(f"step {state.global_step}, held out: {', '.join(held_out)}")
