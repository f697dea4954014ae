"""Writes one HTML page on a run, on several runs overlaid, or on an evaluation."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..errors import PoliaError
from ..run_folder import METRICS_FILE, REPORT_FILE
from .evaluation import RESULTS_FILE, write_evaluation_page
from .page import write_overlay, write_report

_MOST_OVERLAID = 6
_OVERLAY_FILE = "comparison.html"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="polia report", description=__doc__)
    parser.add_argument(
        "folders",
        type=Path,
        nargs="+",
        help="of a run, finished or not, of runs, or of `polia eval`; several runs overlay",
    )
    parser.add_argument("--output", type=Path, help=f"by default {REPORT_FILE} in a run's folder, or {_OVERLAY_FILE}")
    options = parser.parse_args(arguments)
    (first, *others), output = options.folders, options.output
    if output and (output.suffix not in (".html", ".htm") or not output.parent.is_dir()):
        raise PoliaError(f"--output must name an .html file in a folder that exists, not {output}")
    if others:
        if len(runs := [run for folder in options.folders for run in find_runs(folder)]) > _MOST_OVERLAID:
            raise PoliaError(f"{len(runs)} runs are too many for one chart; the limit is {_MOST_OVERLAID}")
        print(write_overlay(runs, output or Path(_OVERLAY_FILE)))
        return
    results = [*first.glob(RESULTS_FILE), *sorted(first.glob(f"*/{RESULTS_FILE}"))]
    is_evaluation = results and not [*first.glob(METRICS_FILE), *first.glob(f"*/{METRICS_FILE}")]
    folders = [path.parent for path in results] if is_evaluation else find_runs(first)
    if output and len(folders) > 1:
        raise PoliaError(f"--output takes one run, and {first} holds several: {', '.join(map(str, folders))}")
    for folder in folders:
        print((write_evaluation_page if is_evaluation else write_report)(folder, output))


def find_runs(folder: Path) -> list[Path]:
    """The folder itself, or else the runs directly in it."""
    if not folder.is_dir():
        raise PoliaError(f"{folder} is not a folder; give a run's output_dir")
    if logs := [*folder.glob(METRICS_FILE)] or sorted(folder.glob(f"*/{METRICS_FILE}")):
        return [log.parent for log in logs]
    deeper = next(folder.glob(f"*/*/{METRICS_FILE}"), None)
    hint = f"; try {deeper.parents[1]}" if deeper else ""
    raise PoliaError(f"{folder} holds no run: there is no {METRICS_FILE} in it or in a folder directly inside{hint}")
