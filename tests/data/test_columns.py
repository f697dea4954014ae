"""Whatever a row holds is read, refused by name, or listed."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from polia import PoliaError, load_rows
from polia.data.images import load_image
from polia.data.screening import screen
from tests.data.checking import checked

ROW = {"image": "a.png", "question": "Which fruit?"}
BOX = [4, 6, 30, 40]
USER = {"role": "user", "content": "<image>Which fruit?"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    Image.new("RGB", (60, 50)).save(tmp_path / "a.png")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "labels",
    [
        {"answer": BOX},
        {"answer": [BOX]},
        {"answer": BOX, "bboxs": [BOX]},
        {"answer": "[4.0, 6, 30, 40]", "boxes": [BOX]},
        {"answer": "<answer>4,6,30,40</answer>", "boxes": "4 6 30 40"},
        {"reward_model": {"ground_truth": BOX}},
    ],
)
def test_an_answer_may_be_a_box(labels):
    (row,) = checked([ROW | labels])
    assert (row.answer, row.answer_box, row.boxes) == ("[4, 6, 30, 40]", tuple(BOX), (tuple(BOX),))


def test_an_answer_box_is_converted_and_clipped_like_the_others():
    (row,) = checked([ROW | {"answer": [50, 10, 55, 50], "boxes": [[0, 0, 10, 10]]}], box_format="xywh", box_scale=100)
    assert (row.answer, row.answer_box, row.boxes) == ("[30, 5, 60, 30]", (30, 5, 60, 30), ((0, 0, 6, 5),))


def test_an_unread_answer_gives_no_box():
    row = load_rows([ROW | {"answer": BOX, "reward_model": {"ground_truth": BOX}}]).without("answer")[0]
    assert (row.answer, row.answer_box, row.boxes) == (None, None, ())


@pytest.mark.parametrize(
    ("labels", "answer"),
    [
        ({"answer": "<answer> pear </answer>"}, "pear"),
        ({"answer": "<think>Not <answer>fig</answer>.\n</think>\n<answer>\npear\n</answer>\n"}, "pear"),
        ({"answer": "<think>Green.</think> pear"}, "pear"),
        ({"answer": "It is green. <ANSWER>pear</ANSWER>"}, "pear"),
        ({"answer": "<answer></answer>"}, None),
        ({"answer": "1, 2, 3, 4", "boxes": [BOX]}, "1, 2, 3, 4"),
        ({"reward_model": {"style": "rule", "ground_truth": 7}}, "7"),
        ({"reward_model": '{"ground_truth": "<answer>pear</answer>"}'}, "pear"),
        ({"solution": "pear"}, "pear"),
        ({"reward_model.ground_truth": "pear"}, "pear"),
        ({"answer": "pear", "reward_model": {"ground_truth": "fig"}}, "pear"),
    ],
)
def test_the_reference_is_the_bare_answer(labels, answer):
    (row,) = checked([ROW | labels])
    assert (row.answer, row.answer_box) == (answer, None)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("record", "named"),
    [
        (ROW | {"question": "A fig or a pear?", "candidates": ["fig", "pear"], "answer": 1}, "'candidates'"),
        (ROW | {"A": "fig", "B": "pear", "answer": "A"}, "'A'"),
        (ROW | {"option_a": "fig", "option_b": "pear"}, "'option_a'"),
        (ROW | {"image_2": "a.png"}, "'image_2'"),
        ({"question": "Which fruit?", "frames": ["a.png"]}, "'frames'"),
        ({"question": "Which fruit?", "video": "a.mp4"}, "'video'"),
        ({"question": "<image>\nWhich fruit?"}, "<image>"),
        ({"question": "What is in <image 2>?", "images": None}, "<image 2>"),
        (ROW | {"objects": {"name": ["pear"], "bbox": [BOX]}}, "'objects"),
        (ROW | {"annotations": [{"box_2d": BOX}]}, "'annotations"),
        (ROW | {"target_bbox": BOX}, "'target_bbox'"),
        (ROW | {"answer": "<answer>fig</answer><answer>pear</answer>"}, "several <answer>"),
    ],
)
def test_content_that_would_be_lost_is_refused_by_name(tmp_path, suffix, record, named):
    text = json.dumps(record) if suffix == "jsonl" else pd.DataFrame([record]).to_csv(index=False)
    (path := tmp_path / f"rows.{suffix}").write_text(text)
    with pytest.raises(PoliaError, match=named):
        checked(path)


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"prompt": [USER], "views": ["a.png"]}, "1 <image> placeholders"),
        (ROW | {"reward_model": {"ground_truth": {"fig": 1}}}, "'reward_model.ground_truth' must be"),
        ({"question": "Sort them.", "answer": [1, 2, 3, 4]}, "the row has no image"),
    ],
)
def test_a_layout_that_cannot_be_read_is_refused_by_name(record, named):
    with pytest.raises(PoliaError, match=named):
        checked([record])


@pytest.mark.parametrize(
    "extra",
    [
        {"question": "Which?\nA. fig\nB. pear", "choices": ["fig", "pear"], "answer": "B"},
        {"choices": [], "system": "", "image_1": None, "objects": {"bbox": []}, "box_count": 3},
        {"boxes": None, "objects": {"bbox": [BOX]}, "answer": None, "solution": "pear"},
        {"mask": "a.png", "source": "orchard"},
    ],
)
def test_a_column_that_hides_nothing_is_kept(extra):
    (row,) = checked([ROW | extra])
    assert row.extra == {name: extra[name] for name in extra.keys() - {"question", "answer"} if extra[name] is not None}


def test_one_line_for_each_source_lists_the_columns_that_nothing_reads(tmp_path, caplog):
    known = ROW | {"width": 60, "height": 50, "category": "food", "reward_model": {"ground_truth": "fig"}}
    files = {"a.json": [known | {"level": 1}, known | {"hint": "Sweet.", "level": 2}], "b.json": [known]}
    for name, records in files.items():
        (tmp_path / name).write_text(json.dumps(records))
    rows = screen(load_rows("a.json") + load_rows("b.json"), lambda *_: None, skip_bad=False, progress=False).rows
    assert caplog.messages == ["a.json: nothing built in reads these columns, which stay in row.extra: hint, level."]
    assert rows[1].extra["hint"] == "Sweet."


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Is it red? Answer yes or no.", "answer": "Yes", "choices": ["Yes", "No"]},
        {
            "question": "Which?\nA. red\nB. blue",
            "answer": "b",
            "choices": {"text": ["red", "blue"], "label": ["A", "B"]},
        },
        {"question": "What does the <video> tag do?", "answer": "plays"},
    ],
)
def test_a_row_that_loses_nothing_is_taken(row):
    assert [own.question for own in checked([row])] == [row["question"]]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"metadata": {"choices": ["red", "blue"]}}, "metadata.choices"),
        ({"image_before": "a.png"}, "image_before"),
        ({"question": "Compare <image 1> with <image 2>."}, "<image 2>"),
    ],
)
def test_content_that_would_be_lost_beside_an_image_is_refused(more, message):
    with pytest.raises(PoliaError, match=message):
        checked([{"image": Image.new("RGB", (9, 9)), "question": "Which?", "answer": "B"} | more])


@pytest.mark.parametrize(
    ("stored", "answer"),
    [
        ("<thinking>x</thinking> 3", "3"),
        ("<think>x</think><rethink>inside <answer></answer></rethink><answer>3</answer>", "3"),
        ("<answer>3", "3"),
        ('{"bbox_2d": [1, 2, 30, 40]}', "[1, 2, 30, 40]"),
        ("(1,2),(30,40)", "[1, 2, 30, 40]"),
    ],
)
def test_other_spellings_of_a_reference(stored, answer):
    (row,) = checked(
        [{"image": Image.new("RGB", (50, 50)), "question": "?", "answer": stored, "boxes": [[1, 2, 30, 40]]}]
    )
    assert (row.answer, bool(row.answer_box)) == (answer, answer != "3")


def test_a_stuck_pixel_does_not_darken_a_12_bit_image():
    pixels = np.full((64, 64), 4095, np.uint16)
    pixels[0, 0] = 65535
    assert np.asarray(load_image(Image.fromarray(pixels))).min() == 255
