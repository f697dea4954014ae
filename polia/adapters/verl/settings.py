"""Reads our own section of verl's configuration, and refuses verl's options where they would be ignored."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from omegaconf import OmegaConf

from ...errors import PoliaError


def read_section[Settings: Any](config: Any, section: str, kind: type[Settings]) -> Settings:
    """The dataclass `kind`, from overrides such as `+polia.omega=0.5`."""
    given, names = dict(config.get(section) or {}), [field.name for field in fields(kind)]
    if unknown := given.keys() - names:
        raise PoliaError(f"{section}.{min(unknown)} is not an option under verl; there are {', '.join(names)}")
    try:
        return kind(**given)
    except PoliaError as error:
        raise PoliaError(f"{section}.{error}") from None


def require(config: Any, reason: str, values: Mapping[str, Any]) -> None:
    """`values` are by dotted name. An option that verl's configuration lacks counts as None."""
    for name, needed in values.items():
        if (given := OmegaConf.select(config, name)) != needed:
            raise PoliaError(f"{name} must be {'unset' if needed is None else needed}, not {given}: {reason}")
