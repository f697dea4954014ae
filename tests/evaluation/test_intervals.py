import numpy as np
import pytest
from scipy import stats

from polia.evaluation.intervals import mean_difference, mean_score


@pytest.mark.parametrize(("right", "rows"), [(0, 7), (1, 2), (3, 20), (270, 300), (300, 300), (1, 1)])
def test_independent_rows_get_wilsons_interval(right, rows):
    estimate = mean_score([1.0] * right + [0.0] * (rows - right), range(rows))
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert estimate == pytest.approx((right / rows, *expected, rows))


def test_copies_of_a_row_add_no_certainty():
    scores = [1.0] * 60 + [0.0] * 40
    once, copied = mean_score(scores, range(100)), mean_score(scores * 4, [*range(100)] * 4)
    assert once.high - once.low <= copied.high - copied.low < 1.03 * (once.high - once.low)


def test_many_paired_rows_get_students_interval():
    rng = np.random.default_rng(0)
    first, second = rng.integers(2, size=(2, 2000))
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert mean_difference((second - first).tolist(), range(2000))[1:3] == pytest.approx(expected, abs=1e-4)


def test_a_few_rows_that_agree_do_not_look_certain():
    assert mean_difference([0.0] * 10, range(10)).high > 0.2
    assert mean_difference([1.0] * 2, range(2)).low < 0
    assert mean_difference([1.0] * 5, [0] * 5)[1:3] == (-1, 1)


@pytest.mark.parametrize(("images", "each"), [(8, 3), (30, 1), (30, 8)])
@pytest.mark.parametrize("kind", ["accuracy", "iou", "change"])
def test_the_intervals_cover_the_truth_when_images_differ_in_difficulty(images, each, kind):
    rng, owners, trials = np.random.default_rng(0), np.repeat(range(images), each), 1000
    covered = 0
    for _ in range(trials):
        chance = rng.beta(1.6, 0.4, images)[owners]  # mean 0.8
        scores = chance * rng.uniform(0.5, 1, len(owners)) if kind == "iou" else rng.random(len(owners)) < chance
        if kind == "change":
            estimate = mean_difference((1.0 * scores - (rng.random(len(owners)) < 0.9 * chance)).tolist(), owners)
        else:
            estimate = mean_score((1.0 * scores).tolist(), owners)
        covered += estimate.low <= {"accuracy": 0.8, "iou": 0.6, "change": 0.08}[kind] <= estimate.high
    assert covered / trials > 0.93  # 95%, less three standard errors of this simulation
