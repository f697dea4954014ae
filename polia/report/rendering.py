"""The pages' templates, and the filters that they use."""

import math
from collections import defaultdict
from functools import cache
from string import ascii_uppercase

import jinja2

from . import charts
from .samples import Sample
from .tokens import SHADE_BOUNDS, stretches


def _ranked(samples: list[Sample]) -> list[tuple[Sample, int]]:
    """Each distinct rollout, with the number of times that it was sampled."""

    def rank(sample: Sample) -> float:
        first = next(iter(sample.figures.values()), None)
        return math.inf if first is None else -first

    alike = defaultdict(list)
    for sample in sorted(samples, key=rank):
        alike[repr(sample)].append(sample)
    return [(copies[0], len(copies)) for copies in alike.values()]


def _number(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value + 0.0:.3g}"  # the sum makes -0 into 0


def _duration(seconds: float) -> str:
    units = {"h": 3600, "min": 60, "s": 1, "ms": 1e-3}
    unit = next((name for name, size in units.items() if size <= seconds), "ms")
    return f"{_number(seconds / units[unit])} {unit}"


def _letters(index: int) -> str:
    """A to Z, then AA: written boxes go by letter, since true ones go by number."""
    return (_letters(index // 26 - 1) if index >= 26 else "") + ascii_uppercase[index % 26]


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "duration": _duration, "letters": _letters}
    environment.filters |= {"ranked": _ranked, "stretches": stretches}
    environment.globals |= {"plot": charts, "shade_bounds": SHADE_BOUNDS}
    return environment.get_template(name)
