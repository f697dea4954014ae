"""Declares a setting once: its type and range, its default, and its help as a command-line flag."""

import inspect
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Any, Self, cast, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ..errors import PoliaError
from .hints import FROM_TRL, ONLY_IN_TRL, suggestion

_WORDING = {"Input should": "must", "greater than or equal to": "at least", "less than or equal to": "at most"}
_WORDING |= {"greater than": "above", "less than": "below", "be '": "be one of '", "a valid": "a"}


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def switch(description: str) -> Any:
    """On, off or unset. Its flag alone turns it on."""
    return field(default=None, metadata={"help": description, "nargs": "?", "const": True})


@dataclass
class Settings:
    """Checks each field that a subclass declares against its annotation. `check` adds the rules between fields."""

    def __new__(cls, *_: Any, **given: Any) -> Self:
        names = [setting.name for setting in fields(cls)]
        for name in (name for name in given if name not in names and name in (*FROM_TRL, *ONLY_IN_TRL)):
            raise PoliaError(f"unknown option {name}{suggestion(name, [*names, 'rewards'])}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        for name, hint in _declared(cast(Any, type(self))).items():
            setattr(self, name, checked(name, getattr(self, name), hint))

    def changed(self, *names: str) -> list[str]:
        return [x.name for x in fields(self) if x.name in names and getattr(self, x.name) != x.default]

    def refuse_changed(self, reason: str, *names: str) -> None:
        for name in self.changed(*names):
            raise PoliaError(f"{name} has no effect {reason}")


def checked(name: str, value: Any, hint: Any) -> Any:
    try:
        return _adapter(hint).validate_python(value)
    except ValidationError as error:
        rule = error.errors()[0]["msg"].partition(", unable")[0]
        for theirs, ours in _WORDING.items():
            rule = rule.replace(theirs, ours)
        raise PoliaError(f"{name} {rule}, not {value!r:.60}") from None


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint, config=ConfigDict(allow_inf_nan=False))


@cache
def _declared(kind: type) -> dict[str, Any]:
    """Text is left out, since a path or an enum may stand for it."""
    own = {name for base in kind.__mro__ if issubclass(base, Settings) for name in inspect.get_annotations(base)}
    hints = get_type_hints(kind, include_extras=True)
    return {x.name: hints[x.name] for x in fields(kind) if x.name in own and hints[x.name] not in (str, str | None)}
