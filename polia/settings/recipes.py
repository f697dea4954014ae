"""Reads a YAML recipe. Each value is read from the text as typed, by its option's own type."""

import argparse
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from transformers.hf_argparser import string_to_bool

from ..errors import PoliaError
from ..files import parsing_yaml, read_text
from .hints import suggestion

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_SWITCHES = {"on": "true", "off": "false"}
_EXPECTED: dict[Any, str] = {int: "a whole number", float: "a number", string_to_bool: "true or false"}


class _Loader(yaml.SafeLoader):
    """For the values inside a mapping, which have no type of their own."""


# PyYAML would read 2e-6 as text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+.0123456789"))


def read_recipe(path: Path, flags: Mapping[str, argparse.Action], hints: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the recipe gives. `flags` and `hints` hold each option's flag and its type annotation."""
    with parsing_yaml(path):
        recipe = yaml.compose(read_text(path), _Loader)
    if not isinstance(recipe, yaml.MappingNode):
        raise PoliaError(f"{path} must hold `name: value` lines")
    settings: dict[str, Any] = {}
    for key, node in recipe.value:
        name, where = str(key.value).replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
        if name not in flags:
            raise PoliaError(f"{where}: unknown key {name}{suggestion(name, flags)}")
        if name in settings:
            raise PoliaError(f"{where}: {name} is set twice")
        try:
            settings[name] = None if node.tag.endswith(":null") else _value(node, flags[name], hints[name])
        except PoliaError as error:
            raise PoliaError(f"{where}: {name} {error}") from None
    return {name: value for name, value in settings.items() if value is not None}


def _value(node: yaml.Node, flag: argparse.Action, hint: Any) -> Any:
    kinds = {get_origin(kind) or kind for kind in (hint, *get_args(hint))}
    if isinstance(node, yaml.MappingNode) and dict in kinds:
        try:
            return json.dumps(_Loader("").construct_document(node))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise PoliaError(f"must hold plain values: {error}") from None
    if isinstance(node, yaml.SequenceNode) and list in kinds:
        if flag.nargs == "+" and not node.value:
            raise PoliaError("is an empty list; give it a value, or leave it out")
        return [_scalar(item, flag) for item in node.value]
    return [_scalar(node, flag)] if flag.nargs == "+" else _scalar(node, flag)


def _scalar(node: Any, flag: Any) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise PoliaError(f"has a {node.id} where one value belongs; put text with brackets or colons in quotes")
    text = node.value  # not YAML's reading of it, which turns `no` into False and `010` into 8
    if flag.type is string_to_bool:
        text = _SWITCHES.get(text.lower(), text)
    elif flag.type is int and _EXPONENT.match(text) and float(text).is_integer():
        text = str(int(float(text)))
    try:
        value = flag.type(text)
    except (ValueError, TypeError, argparse.ArgumentTypeError):
        raise PoliaError(f"must be {_EXPECTED.get(flag.type, 'another value')}, not {text!r:.60}") from None
    if flag.choices and value not in flag.choices:
        raise PoliaError(f"must be one of {', '.join(map(str, flag.choices))}, not {text!r:.60}")
    return value
