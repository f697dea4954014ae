"""`vzero demo`: a model that can read a small dot in a crop teaches itself to read it in the full image."""

import random
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers.utils.logging import disable_progress_bar

from polia.demo.harness import HELD_OUT_SCENES, run_settings, save_held_out, show_results, warmup_config
from polia.demo.model import make_model
from polia.demo.scenes import SIDE
from polia.method.warmup import Warmup
from polia.models.prompts import Prompt
from polia.training.trainer import Trainer

from .config import VZeroConfig
from .method import VZeroTrainer
from .teacher import AFTER_CROP, BEFORE_CROP
from .views import make_views

WARMUP_STEPS = 400
VZERO_STEPS = 400
_VZERO_BATCH = 16
_COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}
_CORNERS = ("top left", "top right", "bottom left", "bottom right")
_QUESTION = "What colour is the dot at the {}?"
_SMALL_DOT, _LARGE_DOT = 3, 8  # pixels
_QUARTER = SIDE // 2


def make_rows(count: int, seed: str, dot: int = _SMALL_DOT) -> list[dict[str, Any]]:
    """Each quarter of a dim, speckled image has a dot; the question asks for the colour of one."""
    rng = random.Random(seed)
    return [_scene(rng, dot) for _ in range(count)]


def _scene(rng: random.Random, dot: int) -> dict[str, Any]:
    image = Image.frombytes("RGB", (SIDE, SIDE), rng.randbytes(3 * SIDE * SIDE)).point(lambda value: value // 3)
    dots = []
    for corner in range(4):
        x, y = (side * _QUARTER + rng.randint(1, _QUARTER - dot - 1) for side in (corner % 2, corner // 2))
        colour = rng.choice(list(_COLOURS))
        ImageDraw.Draw(image).rectangle((x, y, x + dot - 1, y + dot - 1), _COLOURS[colour])
        box = [x - 1, y - 1, x + dot + 1, y + dot + 1]
        dots.append({"question": _QUESTION.format(_CORNERS[corner]), "answer": colour, "boxes": [box]})
    return {"image": image} | rng.choice(dots)


class _CropReading(Warmup):
    """Stands in for pretraining. It teaches large dots in the full image, and small ones only where a crop is shown."""

    def prepare(self, prompt: Prompt, rng: random.Random) -> Prompt:
        if prompt.row.boxes:
            tree = self.encoder.encode_branches(prompt, BEFORE_CROP, make_views(prompt.row, None, rng), AFTER_CROP)
            prompt = replace(prompt, segment=tree)
        return self.taught(prompt, f"<answer>{prompt.row.answer}</answer>")


def warm_up(folder: Path, seed: int, steps: int = WARMUP_STEPS) -> dict[str, float]:
    torch.manual_seed(seed)
    words = [_QUESTION.partition("{}")[0], *_CORNERS, *_COLOURS, BEFORE_CROP, AFTER_CROP, "<answer>", "</answer>"]
    model, processor = make_model(words)
    config = warmup_config(folder, seed, learning_rate=2e-3)
    quarter = steps * config.per_device_train_batch_size // 4
    rows = make_rows(quarter, f"crops {seed}")
    rows += [row | {"boxes": None} for row in make_rows(3 * quarter, f"large {seed}", _LARGE_DOT)]
    trainer = Trainer(model, _CropReading(config), rows, _held_out(seed), processing_class=processor)
    trainer.train()
    return trainer.evaluate()


def unlabelled_rows(seed: int, steps: int) -> list[dict[str, Any]]:
    scenes = make_rows(steps * _VZERO_BATCH, f"vzero {seed}")
    return [{name: scene[name] for name in ("image", "question", "boxes")} for scene in scenes]


def distil(start: Path, folder: Path, seed: int, rows: list[dict[str, Any]], **changes: Any) -> dict[str, float]:
    """Trains the model in `start` with V-Zero, and returns its held-out metrics. `changes` go to VZeroConfig."""
    settings: dict[str, Any] = {"per_device_train_batch_size": _VZERO_BATCH, "learning_rate": 3e-4, "eval_steps": 100}
    config = VZeroConfig(**run_settings(folder, seed) | settings | changes)
    trainer = VZeroTrainer(start, config, rows, _held_out(seed), teacher="self")
    trainer.train()
    return trainer.evaluate()


def _held_out(seed: int) -> list[dict[str, Any]]:
    return make_rows(HELD_OUT_SCENES, f"held out {seed}")


def run(options: Namespace) -> None:
    disable_progress_bar()
    folder = options.output_dir
    print("1/2 Warm start: the model learns to read large dots, and small ones in a crop.", flush=True)
    before = warm_up(folder / "warmup", options.seed, options.warmup_steps or WARMUP_STEPS)
    print("2/2 V-Zero: a frozen copy sees the crops, and teaches the model. No row has an answer.", flush=True)
    after = distil(
        folder / "warmup", folder / "vzero", options.seed, unlabelled_rows(options.seed, options.steps or VZERO_STEPS)
    )
    show_results("V-Zero", before, after, folder, {"accuracy": "eval_accuracy"})
    # The student is not asked for boxes.
    save_held_out([row | {"boxes": None} for row in _held_out(options.seed)], folder, folder / "vzero")
