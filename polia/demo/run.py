"""`polia demo`: a warm start on rough demonstrations, then POLIA, with a held-out score after each."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from ..method.config import PoliaConfig
from ..method.polia import PoliaTrainer
from ..method.warmup import WarmupTrainer
from .harness import HELD_OUT_SCENES, run_settings, save_held_out, show_results, warmup_config
from .model import make_model
from .scenes import COLOURS, SIDE, STEP, loosen, make_rows, with_stray_boxes

WARMUP_STEPS = 1100
POLIA_STEPS = 300
_POLIA_BATCH = 16

_COORDINATES = [str(edge * 1000 // SIDE) for edge in range(0, SIDE + 1, STEP)]
_WORDS = [
    *("How many shapes are ", "Is the ", " shape left of the ", " shape above the ", " one?", *COLOURS),
    *('<think>{"bbox_2d": [', ']}, {"bbox_2d": [', *_COORDINATES[1:], *(f", {n}" for n in _COORDINATES)),
    *("]}</think>", "<rethink>That settles it.</rethink><answer>", "yes", "no", "</answer>"),
]


def _held_out(seed: int) -> list[dict[str, Any]]:
    return make_rows(HELD_OUT_SCENES, f"held out {seed}")


def warm_up(folder: Path, seed: int, steps: int = WARMUP_STEPS, stray_share: float = 0) -> dict[str, float]:
    """Saves a warmed-up model into `folder`, and returns its held-out metrics."""
    torch.manual_seed(seed)
    model, processor = make_model(_WORDS)
    # At twice this rate, some seeds never learn which shape has the colour that is asked for.
    config = warmup_config(folder, seed, learning_rate=1e-3)
    rows = loosen(make_rows(steps * config.per_device_train_batch_size, f"warm-up {seed}"), f"loosen {seed}")
    rows = with_stray_boxes(rows, stray_share, f"stray {seed}") if stray_share else rows
    trainer = WarmupTrainer(model, config, rows, _held_out(seed), processing_class=processor)
    trainer.train()
    return trainer.evaluate()


def reinforce(start: Path, folder: Path, seed: int, steps: int = POLIA_STEPS, **changes: Any) -> dict[str, float]:
    """Trains the model in `start` with POLIA, and returns its held-out metrics. `changes` go to PoliaConfig."""
    settings: dict[str, Any] = {"per_device_train_batch_size": _POLIA_BATCH, "learning_rate": 2e-4}
    settings |= {"warmup_steps": 5, "eval_steps": 100, "unmatched_penalty": 0.0}  # the paper's method
    config = PoliaConfig(**run_settings(folder, seed) | settings | changes)
    trainer = PoliaTrainer(start, config, make_rows(steps * _POLIA_BATCH, f"polia {seed}"), _held_out(seed))
    trainer.train()
    return trainer.evaluate()


def run(options: Namespace) -> None:
    disable_progress_bar()
    folder = options.output_dir
    print("1/2 Warm start: the format, from demonstrations with loose boxes and guessed answers.", flush=True)
    before = warm_up(folder / "warmup", options.seed, options.warmup_steps or WARMUP_STEPS)
    print("2/2 POLIA: rewards for right answers, and an advantage for each box.", flush=True)
    after = reinforce(folder / "warmup", folder / "polia", options.seed, options.steps or POLIA_STEPS)
    show_results("POLIA", before, after, folder, {"accuracy": "eval_accuracy", "IoU": "eval_iou"})
    save_held_out(_held_out(options.seed), folder, folder / "polia")
