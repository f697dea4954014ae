"""What the demos share: their settings, and what they print and save at the end."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import write_lines
from ..method.warmup import WarmupConfig
from ..report.command import find_runs
from ..report.page import try_report

HELD_OUT_SCENES = 300


def run_settings(folder: Path, seed: int) -> dict[str, Any]:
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


def warmup_config(folder: Path, seed: int, learning_rate: float) -> WarmupConfig:
    return WarmupConfig(
        **run_settings(folder, seed),
        instruction="",
        per_device_train_batch_size=32,
        learning_rate=learning_rate,
        adam_beta2=0.95,
        warmup_steps=20,
        eval_strategy="no",
    )


def show_results(
    method: str, before: Mapping[str, float], after: Mapping[str, float], folder: Path, columns: Mapping[str, str]
) -> None:
    """`columns` gives each heading's metric."""
    print(f"\n{f'{HELD_OUT_SCENES} held-out scenes':<22}" + "".join(f"{heading:>10}" for heading in columns))
    for name, metrics in ((f"before {method}", before), (f"after {method}", after)):
        print(f"{name:<22}" + "".join(f"{metrics[metric]:>10.1%}" for metric in columns.values()))
    print(f"\nThe models and their logs are in {folder}")
    # Written again, since the scores above were taken after training.
    for report in filter(None, map(try_report, find_runs(folder))):
        print(f"Open in a browser: {report}")


def save_held_out(rows: list[dict[str, Any]], folder: Path, model: Path) -> None:
    """Saves the held-out scenes as a data file, for `polia eval`."""
    (folder / "held-out").mkdir(exist_ok=True)
    named = [row | {"image": f"held-out/{index}.png"} for index, row in enumerate(rows)]
    for row, record in zip(rows, named, strict=True):
        row["image"].save(folder / record["image"])
    write_lines(folder / "held-out.jsonl", named)
    command = ["--model", model, "--data", folder / "held-out.jsonl", "--output_dir", folder / "eval"]
    print(f"For each scene's answer, and intervals: polia eval {shlex.join(map(str, command))}")
