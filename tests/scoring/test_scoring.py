import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polia import PoliaError, Row, answer_reward, format_reward
from polia.method.rewards import WeightedRewards
from polia.scoring.boxes import find_boxes, union_iou


@pytest.mark.parametrize(
    ("text", "boxes"),
    [
        ('{"bbox_2d": [1, 2, 3, 4]}', [(1, 2, 3, 4)]),
        ("[1.5,2,3,4.5]", [(1.5, 2, 3, 4.5)]),
        ("[\n 1 ,\n 2,\t3 , 4\n]", [(1, 2, 3, 4)]),
        ("<|box_start|>(1,2),(3, 4)<|box_end|>", [(1, 2, 3, 4)]),
        ("[[1,2,3,4],[5,6,7,8]]", [(1, 2, 3, 4), (5, 6, 7, 8)]),
        ('[{"bbox_2d": [1,2,3,4]}, {"bbox_2d": [5,6,', [(1, 2, 3, 4)]),
        ("[-1, .5, 3, 0]", [(-1, 0.5, 3, 0)]),
        ("[1,2,3] [1,2,3,4,5] 1,000,000,000 [1 2 3 4] [a,b,c,d] [1..2,3,4,5]", []),
        (f"[1,2,3,{'9' * 5000}] [1,2,3,4]", [(1, 2, 3, 4)]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_find_boxes(text, boxes):
    assert [found.box for found in find_boxes(text)] == boxes


@pytest.mark.parametrize("unit", ["[", "1", " ", "[1,", "(1,2),(", "1,000", "<answer>", "."])
def test_a_megabyte_of_near_misses_is_scored(unit):
    """Anything quadratic would take hours here."""
    text = "<answer>[" + unit * (1_000_000 // len(unit)) + "x [1,2,3,4]"
    assert [found.box for found in find_boxes(text)] == [(1, 2, 3, 4)]
    assert answer_reward([text], [Row("?", answer="2")]) == [0]


_BOXES = st.lists(st.tuples(*[st.integers(0, 12)] * 4), max_size=4)


@given(predicted=_BOXES, true=_BOXES)
def test_union_iou_equals_a_count_of_pixels(predicted, true):
    pixels = np.zeros((2, 12, 12), dtype=bool)
    for layer, boxes in zip(pixels, (predicted, true), strict=True):
        for x_min, y_min, x_max, y_max in boxes:
            layer[x_min:x_max, y_min:y_max] = True
    assert union_iou(predicted, true) == pytest.approx(pixels.all(0).sum() / max(pixels.any(0).sum(), 1))


@pytest.mark.parametrize("far", [1e300, math.inf])
def test_union_iou_of_an_absurd_box_is_zero(far):
    assert union_iou([(0, 0, far, far)], [(0, 0, 5, 5)]) == 0


@pytest.mark.parametrize(
    ("given_answer", "reference", "score"),
    [
        (" The Cat. ", "cat", 1),
        ("two", "2", 1),
        ("2.0", "2", 1),
        ("1,000", "1000", 1),
        ("True", "yes", 1),
        ("(A)", "a", 1),
        ("T-shirt", "t shirt", 1),
        ("A", "B", 0),
        ("a or b", "b", 0),
        ("A, B", "B", 0),
        ("2 or 3", "2", 0),
        ("2.5", "25", 0),
        (".5", "5", 0),
        ("-2", "2", 0),
        ("√2", "2", 0),
        ("-x", "x", 0),
        ("-$5", "$5", 0),
        ("x ≤ 3", "x ≥ 3", 0),
        ("5-3", "5*3", 0),
        ("10²", "102", 0),
        ("10²", "10^2", 1),
        ("2*(3+4)", "2*3+4", 0),
        ("दिल", "दाल", 0),
        ("**Yes**.", "yes", 1),
        ("not yes", "yes", 0),
        ("", "a", 0),
        ("?", "!", 0),
        ("1</answer><answer>2", "2", 0),
    ],
)
def test_answer_reward(given_answer, reference, score):
    assert answer_reward([f"<think>2</think><answer>{given_answer}</answer>"], [Row("?", answer=reference)]) == [score]


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("<think>[1,2,3,4]</think><rethink>.</rethink><answer>2</answer>", 1.0),
        ("<think>[3,2,1,4]</think><rethink>.</rethink><answer>2", 0.75),
        ("<think></think><answer>1<answer>2", 0.25),
        ("</think><think>", 0.125),
        ("2", 0),
    ],
)
def test_format_reward(text, score):
    assert format_reward([text], [Row("?")]) == [score]


def test_default_weights_and_a_missing_term():
    rewards = WeightedRewards([answer_reward, format_reward], None)
    totals, terms = rewards(["<answer>2"] * 2, [Row("?", answer="2"), Row("?")])
    assert totals == pytest.approx([1.5 + 0.25, math.nan], nan_ok=True)
    assert terms["format"] == [0.25, 0.25]


@pytest.mark.parametrize(
    ("returned", "message"), [(1.0, "list of numbers"), ([1, 2], "2 scores"), ([math.inf], "infinite")]
)
def test_a_reward_that_returns_nonsense_is_named(returned, message):
    def odd_reward(completions, rows):
        return returned

    with pytest.raises(PoliaError, match=f"reward odd .*{message}"):
        WeightedRewards([odd_reward], None)(["text"], [Row("?")])
