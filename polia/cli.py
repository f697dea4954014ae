"""The `polia` command."""

import argparse
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module

from .errors import PoliaError

_COMMANDS = {
    "train": (".method.commands", "train", "train a model with POLIA"),
    "warmup": (".method.commands", "warmup", "teach a model the answer format and boxes, supervised"),
    "plan": (".method.commands", "plan", "compute a training command's GPU memory, and settings that fit"),
    "report": (".report.command", "main", "write a run's curves and sampled groups as one HTML page"),
    "eval": (".evaluation.command", "main", "score a model on your own rows, or on a benchmark"),
    "compare": (".evaluation.compare", "main", "compare two evaluations, row by row"),
    "merge": (".models.merge", "main", "merge a LoRA adapter into its base model"),
    "demo": (".demo.run", "main", "train a small model on generated scenes, with no GPU and no download"),
    "info": (".info", "main", "print versions and fast paths, and check those"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("polia", _COMMANDS, arguments)


def dispatch(program: str, table: Mapping[str, tuple[str, str, str]], arguments: Sequence[str] | None) -> int:
    """`table` gives each command's module, function and description. Only the one that runs is imported."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog=program, epilog=f"Run `{program} COMMAND --help` for a command's options.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, _, description) in table.items():
        commands.add_parser(name, help=description)
    module, function, _ = table[parser.parse_args(arguments[:1]).command]

    logging.basicConfig(format="%(message)s")
    # Where torchao is installed, transformers imports it, and torch then scolds it on every command.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())
    for package in ("polia", program):
        logging.getLogger(package).setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        getattr(import_module(module, program), function)(arguments[1:])
    except (PoliaError, ImportError, OSError) as error:  # the last two name the package or the path
        print(". ".join([f"{program}: {error}", *getattr(error, "__notes__", ())]), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
