"""Reads a command's settings from flags and from a YAML recipe."""

import argparse
import inspect
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

from transformers import HfArgumentParser, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from ..errors import PoliaError
from ..run_folder import refuse_used_folder
from .recipes import read_recipe, suggestion


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PoliaError(message)


def parse_settings(
    command: str, arguments: Sequence[str], inputs: type, config: type, *, writes: bool = True
) -> tuple[Any, Any]:
    """A flag overrides the recipe. Both are read by the flag's type, so `2e-6` means the same in each."""
    parser = _Parser(
        [inputs, config],
        prog=command,
        usage=f"%(prog)s [--recipe FILE] --model MODEL {'--data FILE --output_dir FOLDER ' * writes}[options]",
        epilog="The options of transformers.TrainingArguments, such as --max_steps and --seed, are flags too."
        if issubclass(config, TrainingArguments)
        else None,
        allow_abbrev=False,
    )
    parser.add_argument("--recipe", default=argparse.SUPPRESS, help="A YAML file of these options, by name.")
    own = {name for cls in config.__mro__ if cls is not TrainingArguments for name in inspect.get_annotations(cls)}
    inherited = {setting.name for setting in fields(TrainingArguments)} - own
    for action in parser._actions:
        if action.dest == "output_dir":
            action.required, action.help = writes, "The folder for the results." if writes else "Not used."
        elif action.dest in inherited:
            action.help = argparse.SUPPRESS

    finder = _Parser([], add_help=False, allow_abbrev=False)
    finder.add_argument("--recipe", type=Path)
    found, flags = finder.parse_known_args(arguments)
    names = [setting.name for cls in (inputs, config) for setting in fields(cls) if setting.init]
    if found.recipe:
        # Reversed, so that a switch is found by its own flag and not by its --no_ twin.
        actions = {action.dest: action for action in reversed(parser._actions) if action.dest in names}
        recipe = read_recipe(found.recipe, actions, get_type_hints(inputs) | get_type_hints(config))
        parser.set_defaults(**recipe)
        for name in recipe:
            actions[name].required = False
    try:
        *settings, unknown = parser.parse_args_into_dataclasses(
            flags, return_remaining_strings=True, look_for_args_file=False
        )
    except ValueError as error:  # TrainingArguments reports bad values this way
        raise PoliaError(str(error)) from None
    if unknown:
        raise PoliaError(f"unknown option {unknown[0]}{suggestion(unknown[0].lstrip('-'), names)}")
    if writes and isinstance(settings[1], TrainingArguments):
        _check_outputs(settings[1])
    return settings[0], settings[1]


def _check_outputs(config: TrainingArguments) -> None:
    try:
        for callback in get_reporting_integration_callbacks(config.report_to):
            callback()  # raises if its package is missing
    except (RuntimeError, ValueError) as error:
        raise PoliaError(f"report_to: {error}") from None
    if not config.resume_from_checkpoint:
        refuse_used_folder(Path(config.output_dir))  # now, not after the data and the model have loaded
