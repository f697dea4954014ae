"""Reads a command's settings from flags and from a YAML recipe."""

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

from transformers import HfArgumentParser, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from ..errors import PoliaError
from ..run_folder import refuse_used_folder
from .hints import suggestion
from .recipes import read_recipe


class _Parser(HfArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise PoliaError(message)


def parse_settings(command: str, arguments: Sequence[str], *classes: type, writes: bool = True) -> list[Any]:
    """A flag overrides the recipe. Both are read by the flag's type, so `2e-6` means the same in each."""
    parser = _Parser(list(classes), prog=command, add_help=False, allow_abbrev=False)
    for action in parser._actions:
        action.required = writes if action.dest == "output_dir" else action.required

    finder = _Parser([], add_help=False, allow_abbrev=False)
    finder.add_argument("--recipe", type=Path)
    found, flags = finder.parse_known_args(arguments)
    names = [setting.name for cls in classes for setting in fields(cls) if setting.init]
    if found.recipe:
        # Reversed, so that a switch is found by its own flag and not by its --no_ twin.
        actions = {action.dest: action for action in reversed(parser._actions) if action.dest in names}
        hints = {name: hint for cls in classes for name, hint in get_type_hints(cls).items()}
        recipe = read_recipe(found.recipe, actions, hints)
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
    return settings


def _check_outputs(config: TrainingArguments) -> None:
    try:
        for callback in get_reporting_integration_callbacks(config.report_to):
            callback()  # raises if its package is missing
    except (RuntimeError, ValueError) as error:
        raise PoliaError(f"report_to: {error}") from None
    if not config.resume_from_checkpoint:
        refuse_used_folder(Path(config.output_dir))  # now, not after the data and the model have loaded
