"""Runs the papers' ablations on the demo tasks, prints the tables and draws the plot. After a stop, run it again."""

import argparse
from pathlib import Path

from .arms import ARMS, run_all
from .summary import plot, table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.ablations", description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/ablations"))
    parser.add_argument("--processes", type=int, default=2, help="each trains one seed at a time, on one thread")
    options = parser.parse_args()
    run_all(options.output_dir, options.processes)
    plot(options.output_dir, options.output_dir / "ablations.png")
    for method in ARMS:
        print(f"\n{table(options.output_dir, method)}")
    print(f"\nThe plot is {options.output_dir / 'ablations.png'}")
