import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polia import PoliaError, Row, answer_reward, format_reward
from polia.method.reward_calls import Case
from polia.method.weighted_rewards import WeightedRewards
from polia.models.prompts import Prompt
from polia.rollout.interface import Completion
from polia.rollout.reading import Rollout, read_rollout
from polia.scoring.boxes import find_boxes, union_iou
from tests import tiny


@pytest.mark.parametrize(
    ("text", "boxes"),
    [
        ('{"bbox_2d": [1, 2, 3, 4]}', [(1, 2, 3, 4)]),
        ("[1.5,2,3,4.5]", [(1.5, 2, 3, 4.5)]),
        ("[\n 1 ,\n 2,\t3 , 4\n]", [(1, 2, 3, 4)]),
        ("<|box_start|>(1,2),(3, 4)<|box_end|>", [(1, 2, 3, 4)]),
        ("[[1,2,3,4],[5,6,7,8]]", [(1, 2, 3, 4), (5, 6, 7, 8)]),
        ('[{"bbox_2d": [1,2,3,4]}, {"bbox_2d": [5,6,', [(1, 2, 3, 4)]),
        ('"bbox": [-1, .5, 3000, 0]', [(-1, 0.5, 3000, 0)]),
        ("bbox_2d_1: 1, 2, 3, 4, bbox_2d_2: 70, 22, 120, 95.\n2. Next", [(1, 2, 3, 4), (70, 22, 120, 95)]),
        ('bbox=(1,2,3,4) BBox 2: 5 6 7 8, 2 cups {"bbox": "2,3,4,5"}', [(1, 2, 3, 4), (5, 6, 7, 8), (2, 3, 4, 5)]),
        ('"bbox_2d": [[1,2,3,4], [5,6,7,8]] [2,3,4,5]', [(1, 2, 3, 4), (5, 6, 7, 8)]),
        ("[2,3,4,5] <box>[[1,2,3,4]]</box> (0,0),(3,4)", [(1, 2, 3, 4)]),
        ("bbox: [(1,2),(3,4)] <|box_start|>(5,6),(7,8)<|box_end|>", [(1, 2, 3, 4), (5, 6, 7, 8)]),
        ("bbox_2d_2 1, 2, 3 bbox: [1,2,3,4,5] bbox: 1,2,3,4,5,6 bbox: (0,0),(3,4),(5,6)", []),
        ("(1,2), (3,4)", [(1, 2, 3, 4)]),
        ("[2019, 2020, 2021, 2022] [-1, 0, 1, 2]", []),
        ("(0,0), (3,4), (5,6); (0,0), (3,4) and (5,6); (0,0),(1,1),(2,4),(3,9); (1,2) and (3,4)", []),
        ("[1,2,3] [1,2,3,4,5] 1,000,000,000 [1 2 3 4] [a,b,c,d] [1..2,3,4,5]", []),
        (f"[1,2,3,{'9' * 5000}] [1,2,3,4]", [(1, 2, 3, 4)]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_find_boxes(text, boxes):
    assert [found.box for found in find_boxes(text)] == boxes


@pytest.mark.parametrize(
    "unit", ["[", "1", " ", "[1,", "(1,2),(", "1,000", "<answer>", ".", "bbox", "bbox:[1,", "(1,2),"]
)
def test_a_megabyte_of_near_misses_is_scored(unit):
    """Anything quadratic would take hours here."""
    text = "<answer>[" + unit * (1_000_000 // len(unit)) + "x [1,2,3,4]"
    assert [found.box for found in find_boxes(text)] == [(1, 2, 3, 4)]
    assert answer_reward([text], [Row("?", answer="2")]) == [0]


def test_a_bare_list_must_lie_within_the_frame():
    texts, rows, frames = ["[0, 0, 500, 1500]"] * 2, [Row("?")] * 2, [(500, 1500), (1500, 500)]
    assert [len(find_boxes(texts[0], frame)) for frame in frames] == [1, 0]
    rollouts = [Rollout(Prompt(rows[0], None, frame, frame), None, texts[0], [], []) for frame in frames]
    assert format_reward(texts, rows, rollouts) == [0.25, 0]


def test_a_rollouts_boxes_are_read_in_its_own_frame():
    encoder = tiny.make_encoder(*tiny.make_model())
    prompt = replace(encoder.encode(tiny.mixed_rows()[0]), image_size=(50, 50), frame_size=(100, 100))
    written = Completion(encoder.vocabulary.encode("[0,0,100,80] [0,0,101,80]"), [], truncated=True)
    assert read_rollout(prompt, written, encoder.vocabulary).boxes == [(0, 0, 50, 40)]


@pytest.mark.parametrize("key", ["", "bbox: "])
def test_boxes_past_the_limit_are_text(key):
    found = find_boxes("".join(f"{key}[0, 0, 1, {n / 10}] " for n in range(5_000)))
    assert [one.box[3] for one in found] == [n / 10 for n in range(1_000)]


def test_union_iou_of_thousands_of_boxes_needs_no_grid():
    squares = [(n, n, n + 2, n + 2) for n in range(3_000)]
    tracemalloc.start()
    iou = union_iou(squares, [(0, 0, 3_001, 3_001)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert iou == pytest.approx((3 * 3_000 + 1) / 3_001**2)
    assert peak < 10e6


_BOXES = st.lists(st.tuples(*[st.integers(0, 12)] * 4), max_size=4)


@pytest.mark.parametrize("copies", [1, 200])  # a few boxes and many are measured differently
@given(predicted=_BOXES, true=_BOXES)
def test_union_iou_equals_a_count_of_pixels(copies, predicted, true):
    pixels = np.zeros((2, 12, 12), dtype=bool)
    for layer, boxes in zip(pixels, (predicted, true), strict=True):
        for x_min, y_min, x_max, y_max in boxes:
            layer[x_min:x_max, y_min:y_max] = True
    assert union_iou(predicted * copies, true) == pytest.approx(pixels.all(0).sum() / max(pixels.any(0).sum(), 1))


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
        ("[2019, 2020, 2021, 2022] (0,0), (3,4), (5,6)", 0),
        ("bbox_2d_2: 70, 22, 120, 95", 0.25),
    ],
)
def test_format_reward(text, score):
    assert format_reward([text], [Row("?")]) == [score]


def test_default_weights_and_a_term_that_does_not_apply():
    rewards = WeightedRewards([answer_reward, format_reward], None)
    totals, terms = rewards([Case("<answer>2", row) for row in (Row("?", answer="2"), Row("?"))])
    assert totals == [1.5 + 0.25, 0.25]
    assert terms["format"] == [0.25, 0.25]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        *((odd, "list of numbers") for odd in (1.0, {0: 1.0}, {1.0}, "1", b"1")),
        ([1, 2], "2 scores"),
        ([math.inf], "infinite"),
    ],
)
def test_a_reward_that_returns_nonsense_is_named(returned, message):
    def odd_reward(completions, rows):
        return returned

    with pytest.raises(PoliaError, match=f"reward odd .*{message}"):
        WeightedRewards([odd_reward], None)([Case("text", Row("?"))])


def test_a_reward_that_edits_its_lists_changes_nothing_else():
    def editing(completions, rows):
        completions[0] = ""
        rows.clear()
        return [0]

    assert WeightedRewards([editing, answer_reward], None)([Case("<answer>2</answer>", Row("?", answer="2"))])[0] == [
        1.5
    ]
