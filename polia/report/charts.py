"""Lays a metric's series out as an SVG chart, with a fixed number of points however long the log is."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .log import Series

MAX_POINTS = 60
_MAX_MARKERS = 30
# The plot's edges, in a picture of 320 x 170.
LEFT, RIGHT, TOP, BOTTOM = 48, 306, 10, 146


class Binned(NamedTuple):
    """For each stretch of a series: its mean step, and the mean, least and greatest of its values."""

    steps: np.ndarray
    means: np.ndarray
    lows: np.ndarray
    highs: np.ndarray


class Marker(NamedTuple):
    x: float
    y: float
    step: int
    value: float


@dataclass
class Line:
    name: str
    first: float
    last: float
    points: str
    band: str  # around the range that each point averages, if it stands for several
    markers: list[Marker]


@dataclass
class Chart:
    lines: list[Line]
    x_ticks: list[tuple[float, str]]  # position and label
    y_ticks: list[tuple[float, str]]


def binned(series: Series) -> Binned:
    steps, values = np.asarray(series.steps), np.asarray(series.values)
    edges = np.linspace(0, len(values), min(len(values), MAX_POINTS) + 1).round().astype(int)
    starts, sizes = edges[:-1], np.diff(edges)
    mean_steps, means = (np.add.reduceat(array, starts) / sizes for array in (steps, values))
    return Binned(mean_steps, means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts))


def lay_out(series: dict[str, Series], last_step: int) -> Chart:
    curves = {name: binned(curve) for name, curve in series.items()}
    extremes = np.concatenate([(curve.lows.min(), curve.highs.max()) for curve in curves.values()])
    y_ticks = _ticks(extremes.min(), extremes.max())
    x_end = max(last_step, 1)

    def x(steps: np.ndarray) -> list[float]:
        return np.interp(steps, (0, x_end), (LEFT, RIGHT)).round(1).tolist()

    def y(values: np.ndarray) -> list[float]:
        return np.interp(values, y_ticks[[0, -1]], (BOTTOM, TOP)).round(1).tolist()

    def points(steps: np.ndarray, values: np.ndarray) -> str:
        return " ".join(f"{a:g},{b:g}" for a, b in zip(x(steps), y(values), strict=True))

    lines = []
    for name, (steps, means, lows, highs) in curves.items():
        band = points(np.r_[steps, steps[::-1]], np.r_[lows, highs[::-1]]) if (lows < highs).any() else ""
        markers = list(map(Marker, x(steps), y(means), map(round, steps), means)) if len(steps) <= _MAX_MARKERS else []
        lines.append(Line(name, means[0], means[-1], points(steps, means), band, markers))
    x_ticks = np.array([tick for tick in _ticks(0, x_end) if tick <= x_end and tick.is_integer()])
    x_labels, y_labels = [f"{tick:,.0f}" for tick in x_ticks], [f"{tick:g}" for tick in y_ticks]
    return Chart(lines, list(zip(x(x_ticks), x_labels, strict=True)), list(zip(y(y_ticks), y_labels, strict=True)))


def _ticks(low: float, high: float) -> np.ndarray:
    """Three to six round numbers that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-30):  # a flat line
        low, high = min(2 * low, 0), max(2 * high, 0) if high else 1
    rough = (high - low) / 4
    power = 10.0 ** math.floor(math.log10(rough))
    spacing = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1) * spacing
