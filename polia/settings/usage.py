"""Prints a command's help, and refuses a wrong flag or path, before torch and transformers take seconds to load."""

import argparse
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, Field, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..errors import PoliaError
from ..files import read_text
from .hints import suggestion
from .options import LoopOptions, PlanOptions
from .paths import refuse_missing_data, refuse_missing_model

_OF_TRAINER = {
    "output_dir": "The folder for the results.",
    "learning_rate": "The initial learning rate.",
    "max_steps": "Stop after this many optimiser steps, whatever num_train_epochs says.",
    "lr_scheduler_type": "linear (the default), cosine, constant and others.",
    "warmup_steps": "Steps over which the learning rate rises from 0.",
    "weight_decay": "AdamW's weight decay.",
    "max_grad_norm": "Gradients are clipped to this norm. Default: 1.",
    "seed": "Default: 42.",
    "save_steps": "Steps between checkpoints, besides the timed ones. Default: 500.",
    "save_total_limit": "The most checkpoints that are kept.",
    "load_best_model_at_end": "Keep the model with the best held-out score.",
    "report_to": "tensorboard, wandb or another of transformers' loggers.",
    "push_to_hub": "Upload the model.",
}


def check_usage(command: str, arguments: Sequence[str], classes: Sequence[type]) -> None:
    """`classes` declare the command's options. Their values are read later, by `parse_settings`."""
    own = {setting.name: setting for kind in classes for setting in fields(kind)}
    trains, plans = (any(issubclass(kind, base) for kind in classes) for base in (LoopOptions, PlanOptions))
    required = [name for name, x in own.items() if x.default is x.default_factory is MISSING] + ["output_dir"] * trains
    required = [name for name in required if not (plans and name in ("data", "output_dir"))]
    if {"-h", "--help"} & set(arguments):
        _help(command, classes, own, required, trains).parse_args(["--help"])
    names, given = [*own, "recipe", *(_trainer_names() if trains else ())], _flags(arguments)
    for flag in given:
        if (name := flag.replace("-", "_")) not in names and name.removeprefix("no_") not in names:
            raise PoliaError(f"unknown option --{flag}{suggestion(name, names)}")
    given = {flag.replace("-", "_"): values for flag, values in given.items()}
    if "recipe" not in given and (missing := [f"--{name}" for name in required if name not in given]):
        raise PoliaError(f"the following arguments are required: {', '.join(missing)}")
    for recipe in given.get("recipe", [])[:1]:
        read_text(Path(recipe))
    for source in [] if plans else [*given.get("data", []), *given.get("eval_data", [])]:
        refuse_missing_data(source)
    for model in [*given.get("model", [])[:1], *given.get("teacher", [])[:1]]:
        refuse_missing_model(model)


def _flags(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's last values."""
    found: dict[str, list[str]] = {}
    values: list[str] = []
    for word in arguments:
        if flag := re.fullmatch(r"--([^\s=]+)(?:=(.*))?", word, re.S):
            values = found[flag[1]] = [] if flag[2] is None else [flag[2]]
        else:
            values.append(word)
    return found


def _trainer_names() -> list[str]:
    """From the text of `transformers.TrainingArguments`, which cannot be imported without torch."""
    spec: Any = find_spec("transformers")
    return re.findall(r"^    (\w+): ", read_text(Path(spec.origin).with_name("training_args.py")), re.M)


def _help(
    command: str, classes: Sequence[type], own: dict[str, Field[Any]], required: list[str], trains: bool
) -> argparse.ArgumentParser:
    usage = f"%(prog)s {''.join(f'--{name} {name.upper()} ' for name in required)}[options]"
    more = "Its other options are flags too. An on-or-off flag takes true or false; alone, it means true."
    parser, sections = argparse.ArgumentParser(command, usage), {}
    parser.add_argument("--recipe", metavar="FILE", help="A YAML file of these options, by name. Flags override it.")
    # The required options come first, and with them their section.
    for name, title in sorted(dict(_titles(classes)).items(), key=lambda pair: pair[0] not in required):
        if title not in sections:
            sections[title] = parser.add_argument_group(title)
        default = own[name].default
        has_default = default not in (None, MISSING) and default is not False
        text = own[name].metadata["help"] + f" Default: {default}." * has_default
        sections[title].add_argument(f"--{name}", metavar=_values(own[name].type), help=text.replace("%", "%%"))
    if trains:
        section = parser.add_argument_group("From transformers.TrainingArguments", more)
        for name in (name for name in _OF_TRAINER if name not in own):
            section.add_argument(f"--{name}", metavar="X", help=_OF_TRAINER[name])
    return parser


def _titles(classes: Sequence[type]) -> Iterator[tuple[str, str]]:
    """Each option with its section: the first line of the docstring of the class that first declares it."""
    for kind in classes:
        homes = {name: base for base in kind.__mro__ for name in inspect.get_annotations(base) if name != "_"}
        yield from ((name, str(base.__doc__).partition("\n")[0]) for name, base in homes.items())


def _values(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return f"{{{','.join(get_args(hint))}}}"
    if get_origin(hint) is list:
        return "X ..."
    return _values(get_args(hint)[0]) if get_args(hint) else {bool: "BOOL", int: "N", float: "X"}.get(hint, "TEXT")
