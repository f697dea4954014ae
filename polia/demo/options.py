"""The demos' flags. A demo is imported only once they are read, so that `--help` is quick."""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ..run_folder import refuse_used_folder


def main(arguments: Sequence[str]) -> None:
    options = demo_options("polia", arguments)
    from .run import run

    run(options)


def demo_options(program: str, arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"{program} demo", description="Trains a small model on generated scenes.")
    parser.add_argument("--seed", type=_at_least(0), default=0)
    parser.add_argument("--output_dir", type=Path, help="by default a new folder under runs/")
    parser.add_argument("--warmup_steps", type=_at_least(1))
    parser.add_argument("--steps", type=_at_least(1), help="after the warm start")
    options = parser.parse_args(arguments)
    if options.output_dir is None:
        Path("runs").mkdir(exist_ok=True)
        options.output_dir = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))
    for folder in (options.output_dir, options.output_dir / program):
        refuse_used_folder(folder)
    return options


def _at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be {lowest} or more")
        return int(text)

    return count
