"""`polia demo`: a warm start on rough demonstrations, then POLIA, with a held-out score after each."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from ..method.config import PoliaConfig
from ..method.trainer import PoliaTrainer
from ..method.warmup import WarmupConfig, WarmupTrainer
from ..training.trainer import refuse_used_folder
from .model import make_model
from .scenes import loosen, make_rows

HELD_OUT_SCENES = 300
WARMUP_STEPS = 800
POLIA_STEPS = 300
_WARMUP_BATCH = 32
_POLIA_BATCH = 16


def _settings(folder: Path, seed: int) -> dict[str, Any]:
    return {
        "output_dir": str(folder),
        "seed": seed,
        "use_cpu": True,
        "max_completion_length": 32,
        "gradient_accumulation_steps": 1,
        "per_device_eval_batch_size": 100,
        "logging_steps": 10,
        "save_strategy": "no",
    }


def _held_out(seed: int) -> list[dict[str, Any]]:
    return make_rows(HELD_OUT_SCENES, f"held out {seed}")


def warm_up(folder: Path, seed: int, steps: int = WARMUP_STEPS) -> dict[str, float]:
    """Saves a warmed-up model into `folder`, and returns its held-out metrics."""
    torch.manual_seed(seed)
    model, processor = make_model()
    config = WarmupConfig(
        **_settings(folder, seed),
        instruction="",
        per_device_train_batch_size=_WARMUP_BATCH,
        learning_rate=2e-3,
        adam_beta2=0.95,
        warmup_steps=20,
        eval_strategy="no",
    )
    rows = loosen(make_rows(steps * _WARMUP_BATCH, f"warm-up {seed}"), f"loosen {seed}")
    trainer = WarmupTrainer(model, config, rows, _held_out(seed), processing_class=processor)
    trainer.train()
    return trainer.evaluate()


def reinforce(start: Path, folder: Path, seed: int, steps: int = POLIA_STEPS, **changes: Any) -> dict[str, float]:
    """Trains the model in `start` with POLIA, and returns its held-out metrics. `changes` go to PoliaConfig."""
    settings: dict[str, Any] = {
        "per_device_train_batch_size": _POLIA_BATCH,
        "learning_rate": 2e-4,
        "warmup_steps": 5,
        "eval_steps": 100,
    }
    config = PoliaConfig(**_settings(folder, seed) | settings | changes)
    trainer = PoliaTrainer(start, config, make_rows(steps * _POLIA_BATCH, f"polia {seed}"), _held_out(seed))
    trainer.train()
    return trainer.evaluate()


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="polia demo", description=__doc__)
    parser.add_argument("--seed", type=_at_least(0), default=0)
    parser.add_argument("--output_dir", type=Path, help="by default a new folder under runs/")
    parser.add_argument("--warmup_steps", type=_at_least(1), default=WARMUP_STEPS)
    parser.add_argument("--polia_steps", type=_at_least(1), default=POLIA_STEPS)
    options = parser.parse_args(arguments)
    if options.output_dir is None:
        Path("runs").mkdir(exist_ok=True)
    folder = options.output_dir or Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    refuse_used_folder(folder / "polia")
    transformers_logging.disable_progress_bar()

    print("1/2 Warm start: the format, from demonstrations with loose boxes and guessed answers.", flush=True)
    before = warm_up(folder / "warmup", options.seed, options.warmup_steps)
    print("2/2 POLIA: rewards for right answers, and an advantage for each box.", flush=True)
    after = reinforce(folder / "warmup", folder / "polia", options.seed, options.polia_steps)

    print(f"\n{f'{HELD_OUT_SCENES} held-out scenes':<22}{'accuracy':>10}{'IoU':>8}")
    for name, metrics in (("before POLIA", before), ("after POLIA", after)):
        print(f"{name:<22}{metrics['eval_accuracy']:>10.1%}{metrics['eval_iou']:>8.1%}")
    print(f"\nThe models and their logs are in {folder}")


def _at_least(lowest: int) -> Any:
    def count(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more")
        return int(text)

    return count
