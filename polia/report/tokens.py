"""Cuts a rollout's text into the stretches that the page colours."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from .samples import Sample

# Where each deeper shade starts. They are fixed, so that a colour means the same at every step and in every run.
SHADE_BOUNDS = (0.1, 0.5, 1.0, 2.0)


class Stretch(NamedTuple):
    text: str
    values: dict[str, float]  # empty for text that has none

    @property
    def shade(self) -> int:
        """From -4 to 4, by the first of the values."""
        value = next(iter(self.values.values()))
        return bisect_right(SHADE_BOUNDS, abs(value)) * (1 if value > 0 else -1)


def stretches(sample: Sample) -> list[Stretch]:
    """Neighbours with equal values are joined, so a box is one stretch."""
    runs = groupby(_whole_characters(sample), key=lambda stretch: stretch.values)
    return [Stretch("".join(token.text for token in run), values) for values, run in runs]


def _whole_characters(sample: Sample) -> Iterator[Stretch]:
    """Tokens that share a character are shown as one, with the value that is furthest from 0."""
    start = 0
    for stop, text in enumerate(sample.tokens, 1):
        if text:
            known = {name: [x for x in row[start:stop] if x is not None] for name, row in sample.token_values.items()}
            strongest = {name: max(values, key=abs) for name, values in known.items() if values}
            yield Stretch(text, {name: round(value, 2) for name, value in strongest.items()})
            start = stop
