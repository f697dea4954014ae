"""Trains SmolVLM-256M on photographs of playing cards, and prints the tables. After a stop, run it again."""

import argparse
from pathlib import Path

from .experiments import EXPERIMENTS, SEEDS, Setup
from .summary import table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.cards", description=__doc__)
    parser.add_argument("cards", type=Path, help="the folder that holds train and test, as Pascal VOC")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/cards"))
    parser.add_argument("--methods", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="to share the runs among processes")
    options = parser.parse_args()
    for method in options.methods:
        setup = Setup(options.cards, options.output_dir / method)
        print(table(EXPERIMENTS[method](setup, options.seeds)), end="\n\n", flush=True)
