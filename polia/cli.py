"""The `polia` command."""

import argparse
import logging
import sys
from collections.abc import Sequence
from importlib import import_module

from .errors import PoliaError

# Module, function and description. A module is imported only when its command runs.
_COMMANDS = {
    "train": (".method.commands", "train", "train a model with POLIA"),
    "warmup": (".method.commands", "warmup", "teach a model the answer format and boxes, supervised"),
    "demo": (".demo.run", "main", "train a small model on generated scenes, with no GPU and no download"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="polia", epilog="Run `polia COMMAND --help` for a command's options.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, _, description) in _COMMANDS.items():
        commands.add_parser(name, help=description)
    module, function, _ = _COMMANDS[parser.parse_args(arguments[:1]).command]

    logging.basicConfig(format="%(message)s")
    logging.getLogger("polia").setLevel(logging.INFO)
    try:
        getattr(import_module(module, __package__), function)(arguments[1:])
    except PoliaError as error:
        print(f"polia: {error}", file=sys.stderr)
        return 2
    return 0
