"""The `polia` command."""

import argparse
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import NamedTuple

from .data.options import Inputs, PreviewInputs
from .errors import PoliaError
from .evaluation.options import AskInputs, EvalInputs
from .method.options import PoliaOptions, TrainInputs, WarmupOptions
from .settings.options import AskOptions, EvalOptions, PlanOptions
from .settings.usage import check_usage


class Command(NamedTuple):
    home: str  # module:function, which is imported only to run
    description: str
    options: tuple[type, ...] = ()  # unless it has a parser of its own


_COMMANDS = {
    "preview": Command(".data.preview:main", "check data with no model, and draw examples", (PreviewInputs,)),
    "warmup": Command(
        ".method.commands:warmup", "teach a model the answer format and boxes, supervised", (Inputs, WarmupOptions)
    ),
    "train": Command(".method.commands:train", "train a model with POLIA", (TrainInputs, PoliaOptions)),
    "plan": Command(
        ".method.commands:plan",
        "compute a training command's GPU memory, and settings that fit",
        (TrainInputs, PoliaOptions, PlanOptions),
    ),
    "plan warmup": Command(".method.commands:plan_warmup", "", (Inputs, WarmupOptions, PlanOptions)),
    "report": Command(".report.command:main", "draw runs or an evaluation as one HTML page"),
    "eval": Command(
        ".evaluation.command:main", "score a model on your own rows, or on a benchmark", (EvalInputs, EvalOptions)
    ),
    "compare": Command(".evaluation.compare:main", "compare two evaluations, row by row"),
    "ask": Command(".evaluation.ask:main", "ask a model about images, and draw its boxes", (AskInputs, AskOptions)),
    "merge": Command(".models.merge:main", "merge a LoRA adapter into its base model"),
    "demo": Command(".demo.options:main", "train a small model on generated scenes, with no GPU and no download"),
    "info": Command(".info:main", "print versions and fast paths, and check those"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    return dispatch("polia", _COMMANDS, arguments)


def dispatch(program: str, table: Mapping[str, Command], arguments: Sequence[str] | None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog=program, epilog=f"Run `{program} COMMAND --help` for a command's options.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in (name for name in table if " " not in name):
        commands.add_parser(name, help=table[name].description)
    name = words if (words := " ".join(arguments[:2])) in table else parser.parse_args(arguments[:1]).command
    (home, _, options), arguments = table[name], arguments[len(name.split()) :]

    logging.basicConfig(format="%(message)s")
    # Where torchao is installed, transformers imports it, and torch then scolds it on every command.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())
    for package in ("polia", program):
        logging.getLogger(package).setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        if options:
            check_usage(f"{program} {name}", arguments, options)
        module, _, function = home.partition(":")
        getattr(import_module(module, program), function)(arguments)
    except (PoliaError, ImportError, OSError) as error:  # the last two name the package or the path
        print(". ".join([f"{program}: {error}", *getattr(error, "__notes__", ())]), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
