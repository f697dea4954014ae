"""An evaluation's page: its scores, and right and wrong rows with their boxes."""

import json
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter

from ..errors import PoliaError
from ..files import read_text, refuse_newer_format, write_whole
from .rendering import template
from .samples import FORMAT, Group

RESULTS_FILE = "results.json"
_EXAMPLES_FILE = "examples.json"


def write_examples(folder: Path, summary: str, examples: dict[str, list[Group]]) -> None:
    groups = {heading: list(map(asdict, own)) for heading, own in examples.items()}
    write_whole(folder / _EXAMPLES_FILE, json.dumps({"format": FORMAT, "summary": summary, "examples": groups}))


def write_evaluation_page(folder: Path, output: Path | None = None) -> Path:
    if not (path := folder / _EXAMPLES_FILE).is_file():
        raise PoliaError(f"{folder} has no pictures yet; run its `polia eval` again, which decodes nothing twice")
    try:
        stored = json.loads(read_text(path))
        refuse_newer_format(path, stored["format"], FORMAT)
        summary, examples = stored["summary"], TypeAdapter(dict[str, list[Group]]).validate_python(stored["examples"])
    except PoliaError:
        raise
    except (ValueError, KeyError, TypeError):
        raise PoliaError(f"{path} is damaged; run its `polia eval` again") from None
    page = template("evaluation.html").render(name=folder.resolve().name, summary=summary, examples=examples)
    write_whole(output := output or folder / "report.html", page)
    return output
