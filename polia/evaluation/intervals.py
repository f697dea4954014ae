"""95% confidence intervals for a mean over rows, where rows that share an image are not independent."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

from scipy.special import stdtrit

_QUANTILE = 0.975


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float
    rows: int


def mean_score(scores: Sequence[float], images: Sequence[Hashable]) -> Estimate:
    """Of scores from 0 to 1: Wilson's interval, at the number of independent rows that would vary as much."""
    mean, rows = fmean(scores), len(scores)
    variance, clusters = _variance_of_mean(scores, images)
    # A few partial scores can lie close together by chance, so one more image is taken to score 0 or 1.
    variance += fmean(score * (1 - score) for score in scores) / clusters**2
    if variance < 1e-12 or clusters == 1:
        effective = float(clusters)  # with no spread to go by, each image counts once
    else:
        # Few images give a poor estimate of the variance, which the ratio of t quantiles pays for.
        effective = mean * (1 - mean) / variance * (t_quantile(rows) / t_quantile(clusters)) ** 2 * rows / (rows - 1)
    pull = NormalDist().inv_cdf(_QUANTILE) ** 2 / effective
    centre, reach = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    return Estimate(mean, max((centre - reach) / (1 + pull), 0.0), min((centre + reach) / (1 + pull), 1.0), rows)


def mean_difference(differences: Sequence[float], images: Sequence[Hashable]) -> Estimate:
    """Of each row's change in score: Student's interval."""
    mean, rows = fmean(differences), len(differences)
    variance, clusters = _variance_of_mean(differences, images)
    # As if one more image had changed, so that a few rows which all agree do not look certain.
    reach = t_quantile(clusters) * math.sqrt(variance + 1 / clusters**2) if clusters > 1 else math.inf
    return Estimate(mean, max(mean - reach, -1.0), min(mean + reach, 1.0), rows)


def t_quantile(samples: int) -> float:
    return float(stdtrit(samples - 1, _QUANTILE))


def _variance_of_mean(values: Sequence[float], images: Sequence[Hashable]) -> tuple[float, int]:
    """And the number of images. It is never taken to be below that of independent rows."""
    mean, by_image = fmean(values), defaultdict[Hashable, float](float)
    for value, image in zip(values, images, strict=True):
        by_image[image] += value - mean

    def variance(residuals: Sequence[float]) -> float:
        squares = sum(residual**2 for residual in residuals)
        return squares * len(residuals) / max(len(residuals) - 1, 1) / len(values) ** 2

    return max(variance(list(by_image.values())), variance([value - mean for value in values])), len(by_image)
