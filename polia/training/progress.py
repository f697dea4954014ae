"""Shows a run's main metrics as it goes: beside a bar on a terminal, and as lines in a pipe or a file."""

import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import ProgressCallback, TrainerCallback

_SHOWN = ("loss", "reward", "reverse_kl", "accuracy", "iou")
_SECONDS_PER_LINE = 10


def _main_metrics(logs: dict[str, float]) -> dict[str, str]:
    return {name: f"{logs[name]:.3g}" for name in _SHOWN if name in logs}


def _write_held_out(step: int, logs: dict[str, float]) -> None:
    if held_out := [f"{name} {logs[f'eval_{name}']:.3f}" for name in _SHOWN if f"eval_{name}" in logs]:
        tqdm.write(f"step {step}, held out: {', '.join(held_out)}")
        sys.stdout.flush()


class Progress(ProgressCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if self.training_bar is not None:
            if shown := _main_metrics(logs):
                self.training_bar.set_postfix(shown, refresh=False)
            _write_held_out(state.global_step, logs)


class ProgressLines(TrainerCallback):
    """A bar ends no line, so `tee`, `grep` and a cluster's log would show nothing, or all of it at once."""

    _began: float | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = self._next_line = time.monotonic()
        self._first_step = state.global_step

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if self._began is None or not state.is_world_process_zero:
            return
        step, now = state.global_step, time.monotonic()
        if (shown := _main_metrics(logs)) and (now >= self._next_line or step == state.max_steps):
            self._next_line = now + _SECONDS_PER_LINE
            left = tqdm.format_interval((now - self._began) / (step - self._first_step) * (state.max_steps - step))
            metrics = ", ".join(f"{name} {value}" for name, value in shown.items())
            print(f"step {step} of {state.max_steps}, {left} left: {metrics}", file=sys.stderr, flush=True)
        _write_held_out(step, logs)
