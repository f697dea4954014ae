"""Saves a demo's held-out scenes as a data file, for `polia eval`."""

import shlex
from pathlib import Path
from typing import Any

from ..files import write_lines


def save_held_out(rows: list[dict[str, Any]], folder: Path, model: Path) -> None:
    (folder / "held-out").mkdir(exist_ok=True)
    named = [row | {"image": f"held-out/{index}.png"} for index, row in enumerate(rows)]
    for row, record in zip(rows, named, strict=True):
        row["image"].save(folder / record["image"])
    write_lines(folder / "held-out.jsonl", named)
    command = ["--model", model, "--data", folder / "held-out.jsonl", "--output_dir", folder / "eval"]
    print(f"For each scene's answer, and intervals: polia eval {shlex.join(map(str, command))}")
