"""Sampled groups as they are stored: one JSON file per snapshot, in terms that fit any method."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from ..files import write_whole
from ..run_folder import OLD_SAMPLES_FOLDER, samples_folder

FORMAT = 1

Corners = list[float]  # x_min, y_min, x_max, y_max, in pixels of the picture before it was shrunk


@dataclass
class Picture:
    caption: str
    width: int  # before it was shrunk
    height: int
    encoding: str  # png or jpeg
    base64: str
    true_boxes: list[Corners]


@dataclass
class WrittenBox:
    """A box that a rollout drew on its group's first picture."""

    corners: Corners
    match: int | None  # which of that picture's true boxes
    figures: dict[str, float | None]


@dataclass
class Sample:
    """One rollout. None is a value that is missing."""

    tokens: list[str]  # a token that ends in mid-character is empty, and a later one has its text
    token_values: dict[str, list[float | None]]  # the first of these colours the tokens
    figures: dict[str, float | None]  # the first of these ranks the group
    remark: str = ""
    boxes: list[WrittenBox] = field(default_factory=list)


@dataclass
class Group:
    question: str
    answer: str | None
    pictures: list[Picture]
    legend: str  # what the tokens' colour means
    rollouts: list[Sample]


def snapshot_files(run: Path) -> dict[int, Path]:
    """By step, in order."""
    paths = (path for folder in (run / OLD_SAMPLES_FOLDER, samples_folder(run)) for path in folder.glob("*.json"))
    names = ((re.fullmatch(r"step-(\d+)\.json", path.name), path) for path in paths)
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def write_snapshot(run: Path, step: int, groups: list[Group]) -> None:
    samples_folder(run).mkdir(exist_ok=True)
    stored = {"format": FORMAT, "groups": [asdict(group) for group in groups]}
    write_whole(samples_folder(run) / f"step-{step}.json", json.dumps(stored, allow_nan=False, separators=(",", ":")))


def read_snapshots(run: Path) -> tuple[dict[int, list[Group]], list[str]]:
    """The groups by step, and a sentence on each file that was left out."""
    snapshots, problems = {}, []
    reader = TypeAdapter(list[Group])
    for step, path in snapshot_files(run).items():
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                problems.append(f"{path.name} is left out: it has format {stored['format']}, from a newer polia.")
            else:
                snapshots[step] = reader.validate_python(stored["groups"])
        except (OSError, ValueError, KeyError, TypeError):
            problems.append(f"{path.name} is left out: it cannot be read.")
    return snapshots, problems
