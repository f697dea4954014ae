"""Writes one HTML page on a run: its curves, its time per phase, and groups that it sampled."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ..errors import PoliaError
from ..run_folder import METRICS_FILE, REPORT_FILE
from .page import write_report


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="polia report", description=__doc__)
    parser.add_argument("run", type=Path, help="a run's output folder, finished or not, or a folder of runs")
    parser.add_argument("--output", type=Path, help=f"the file to write; by default {REPORT_FILE} in the run's folder")
    options = parser.parse_args(arguments)
    runs = find_runs(options.run)
    if options.output and len(runs) > 1:
        raise PoliaError(f"--output takes one run, and {options.run} holds several: {', '.join(map(str, runs))}")
    if options.output and (options.output.suffix not in (".html", ".htm") or not options.output.parent.is_dir()):
        raise PoliaError(f"--output must name an .html file in a folder that exists, not {options.output}")
    for run in runs:
        print(write_report(run, options.output))


def find_runs(folder: Path) -> list[Path]:
    """The folder itself, or else the runs directly in it."""
    if not folder.is_dir():
        raise PoliaError(f"{folder} is not a folder; give a run's output_dir")
    if logs := [*folder.glob(METRICS_FILE)] or sorted(folder.glob(f"*/{METRICS_FILE}")):
        return [log.parent for log in logs]
    deeper = next(folder.glob(f"*/*/{METRICS_FILE}"), None)
    hint = f"; try {deeper.parents[1]}" if deeper else ""
    raise PoliaError(f"{folder} holds no run: there is no {METRICS_FILE} in it or in a folder directly inside{hint}")
