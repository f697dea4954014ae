"""Times default POLIA steps with a frozen vision tower, with and without its cache, on images seen before."""

import argparse
import statistics
import tempfile
import time

import torch
from transformers import TrainerCallback

from polia import PoliaConfig, PoliaTrainer, load_rows

ROWS = 6
EPOCHS = 2


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds, self.gradient = [], None

    def on_train_begin(self, *_, **__):
        self._start = time.perf_counter()

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if state.global_step == state.max_steps - 1:
            start = time.perf_counter()
            self.gradient = torch.cat([x.grad.flatten().cpu() for x in model.parameters() if x.grad is not None])
            self._start += time.perf_counter() - start

    def on_step_end(self, *_, **__):
        self.seconds.append(time.perf_counter() - self._start)
        self._start = time.perf_counter()


def timed_run(model, data, **settings):
    """The seconds of each step after the first epoch, and the last step's gradient."""
    rows, clock = load_rows(data), Clock()
    rows = rows.select(range(0, len(rows), len(rows) // ROWS)[:ROWS])
    # The weights stay as they are, so that both runs sample the same rollouts.
    settings |= {"freeze_vision": True, "num_train_epochs": EPOCHS, "learning_rate": 0, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        config = PoliaConfig(folder, save_strategy="no", eval_strategy="no", report_snapshots=0, **settings)
        PoliaTrainer(model, config, rows, callbacks=[clock]).train()
    return clock.seconds[len(clock.seconds) // EPOCHS :], clock.gradient


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="one that `polia warmup` has taught")
    parser.add_argument("data")
    options = parser.parse_args()
    (slow, expected), (fast, gradient) = (timed_run(options.model, options.data, vision_cache_gb=x) for x in (0, 4))
    slow, fast = statistics.mean(slow), statistics.mean(fast)
    print(f"{slow:.1f} s a step without the cache, {fast:.1f} s with it: {slow / fast:.2f}x")
    print(f"The last gradients differ by a relative {(gradient - expected).norm() / expected.norm():.1e}")
