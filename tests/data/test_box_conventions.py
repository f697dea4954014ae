"""Boxes in other conventions are read when that is stated, and noticed when it is not."""

import json
import pickle
import random

import pytest
from PIL import Image

from polia import PoliaError, load_rows
from polia.adapters.verl.samples import read_sample
from polia.data.options import Inputs
from polia.data.screening import screen
from polia.evaluation.config import DecodingConfig
from polia.settings.parser import parse_settings
from tests import ROOT
from tests.data.checking import checked


def scattered(size, count, largest=0.5, seed=0):
    rng, boxes = random.Random(seed), []
    for _ in range(count):
        width, height = (round(side * rng.uniform(0.02, largest)) for side in size)
        x, y = rng.randint(0, size[0] - width), rng.randint(0, size[1] - height)
        boxes.append((x, y, x + width, y + height))
    return boxes


def written(box, size, box_format="xyxy", box_scale="pixels"):
    if box_scale != "pixels":
        box = [edge * box_scale / size[i % 2] for i, edge in enumerate(box)]
    left, top, right, bottom = box
    return {
        "xyxy": [left, top, right, bottom],
        "xywh": [left, top, right - left, bottom - top],
        "cxcywh": [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top],
        "yxyx": [top, left, bottom, right],
    }[box_format]


def save(path, size, boxes, extra=(), **convention):
    Image.new("1", size).save(image := path.with_suffix(".png"))
    rows = ({"image": image.name, "question": "?", "boxes": [written(box, size, **convention)]} for box in boxes)
    path.write_text("".join(json.dumps(row | dict(extra)) + "\n" for row in rows))
    return path


def edges(rows):
    return pytest.approx([edge for row in rows for box in row.boxes for edge in box], abs=1e-4)


def flat(boxes):
    return [edge for box in boxes for edge in box]


@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh", "yxyx"])
@pytest.mark.parametrize("box_scale", ["pixels", 1, 100, 1000])
def test_a_stated_convention_gives_pixel_corners(tmp_path, box_format, box_scale):
    boxes, convention = scattered((640, 480), 20), {"box_format": box_format, "box_scale": box_scale}
    path = save(tmp_path / "rows.jsonl", (640, 480), boxes, **convention)
    assert edges(checked(path, **convention)) == flat(boxes)
    assert edges(pickle.loads(pickle.dumps(load_rows(path, **convention)))) == flat(boxes)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [("corners", "xyxy"), ("centre", "cxcywh"), ("Center", "cxcywh"), ("y_first", "yxyx"), ("y first", "yxyx")],
)
def test_a_format_has_a_name_in_words(tmp_path, name, meaning):
    path = save(tmp_path / "rows.jsonl", (60, 50), [(2, 4, 30, 40)], box_format=meaning)
    assert checked(path, box_format=name)[0].boxes == ((2, 4, 30, 40),)


@pytest.mark.parametrize("setting", [{"box_format": "xxyy"}, {"box_format": ""}, {"box_scale": 999}])
def test_an_unknown_convention_is_refused(setting):
    with pytest.raises(PoliaError, match=f"{next(iter(setting))} must be one of"):
        load_rows([{"question": "?"}], **setting)


def test_the_flags_and_a_recipe_apply_to_training_and_evaluation_rows(tmp_path):
    path = save(tmp_path / "rows.jsonl", (200, 50), [(20, 5, 100, 40)], box_format="xywh", box_scale=1000)
    (tmp_path / "recipe.yaml").write_text("box_scale: 1000")
    flags = (
        f"--model m --data {path} --eval_data {path} --output_dir o --box_format xywh --recipe {tmp_path}/recipe.yaml"
    )
    inputs, _ = parse_settings("polia", flags.split(), Inputs, DecodingConfig)
    assert [rows[0].boxes for rows in inputs.train_and_eval_rows()] == [((20, 5, 100, 40),)] * 2


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize(
    ("size", "count", "convention"),
    [
        ((1920, 1080), 30, {"box_scale": 1000}),
        ((4000, 3000), 6, {"box_scale": 1000}),
        ((640, 480), 6, {"box_scale": 1000}),
        ((640, 480), 6, {"box_scale": 100}),
        ((640, 480), 6, {"box_scale": 1}),
        ((500, 500), 10, {"box_format": "xywh"}),
        ((640, 480), 30, {"box_format": "cxcywh"}),
        ((640, 560), 200, {"box_format": "yxyx"}),
        ((1920, 1080), 2000, {"box_format": "xywh", "box_scale": 1000}),
    ],
)
def test_a_file_in_another_convention_stops_with_the_flags_that_read_it(tmp_path, size, count, convention, skip_bad):
    boxes = scattered(size, count)
    path = save(tmp_path / "rows.jsonl", size, boxes, **convention)
    with pytest.raises(PoliaError) as raised:
        checked(path, skip_bad)
    assert str(raised.value).startswith(f"{path}: the boxes do not look like")
    assert " ".join(f"--{name} {value}" for name, value in convention.items()) + " for" in str(raised.value)
    assert edges(checked(path, **convention)) == flat(boxes)


def test_saying_that_the_boxes_are_right_settles_it(tmp_path):
    path = save(tmp_path / "corner.jsonl", (2000, 1500), scattered((1000, 1000), 40))
    with pytest.raises(PoliaError, match="--box_scale pixels"):
        checked(path)
    assert len(checked(path, box_scale="pixels")) == 40
    path = save(tmp_path / "turned.jsonl", (800, 600), scattered((800, 600), 200), box_format="yxyx")
    assert 100 < len(checked(path, skip_bad=True, box_format="xyxy")) < 200


def test_a_stated_format_leaves_the_scale_to_be_judged(tmp_path):
    path = save(tmp_path / "rows.jsonl", (2000, 1500), scattered((2000, 1500), 40), box_format="xywh", box_scale=1000)
    with pytest.raises(PoliaError, match="Give --box_scale 1000 for"):
        checked(path, box_format="xywh")


def test_each_file_is_judged_by_itself_and_as_a_whole(tmp_path):
    size = (2000, 1500)
    right = load_rows(save(tmp_path / "right.jsonl", size, scattered(size, 300)))
    wrong = load_rows(save(tmp_path / "wrong.jsonl", size, scattered(size, 20), box_scale=1000))
    for rows in (right + wrong, wrong.select([3])):
        with pytest.raises(PoliaError, match=r"wrong\.jsonl: .*--box_scale 1000"):
            screen(rows, lambda *_: None, skip_bad=True, progress=False)


@pytest.mark.parametrize("size", [(64, 64), (128, 128), (640, 480), (1024, 1024), (1080, 1920), (3000, 2000)])
def test_right_boxes_raise_no_alarm(tmp_path, size):
    for seed, (count, largest) in enumerate((count, side) for count in (1, 3, 8, 100) for side in (0.05, 0.6)):
        boxes = scattered(size, count, largest, seed)
        assert edges(checked(save(tmp_path / "rows.jsonl", size, boxes))) == flat(boxes)
    assert len(checked(save(tmp_path / "rows.jsonl", size, [(10, 10, 60, 60)] * 100))) == 100


@pytest.mark.parametrize("name", ["photos.jsonl", "details.jsonl"])
def test_the_examples_raise_no_alarm(name):
    assert len(checked(ROOT / "examples" / name)) == len(load_rows(ROOT / "examples" / name))


def test_a_few_bad_rows_among_right_ones_are_blamed_by_themselves(tmp_path):
    bad = [(300 + i, 200, 100, 90) for i in range(4)] + [(10 + i, 10, 700, 600) for i in range(4)]
    path = save(tmp_path / "rows.jsonl", (640, 480), [*scattered((640, 480), 100), *bad])
    with pytest.raises(PoliaError, match=r"row 101: .*inverted.*--skip_bad_rows"):
        checked(path)
    assert len(checked(path, skip_bad=True)) == 100


def test_boxes_for_a_larger_copy_of_the_image_are_not_taken_for_thousandths(tmp_path):
    path = save(tmp_path / "rows.jsonl", (450, 400), scattered((900, 800), 30), {"width": 900, "height": 800})
    with pytest.raises(PoliaError, match="row 1: the boxes are for a 900 x 800 image"):
        checked(path)


def test_a_small_overshoot_is_clipped_and_counted_wherever_the_row_is_read(tmp_path, caplog):
    rows = load_rows(save(tmp_path / "rows.jsonl", (60, 50), [(-3, 2, 30, 55), (1, 2, 62, 40), (1, 2, 30, 40)]))
    good = screen(rows, lambda *_: None, skip_bad=False, progress=False).rows
    clipped = flat([(0, 2, 30, 50), (1, 2, 60, 40), (1, 2, 30, 40)])
    assert edges(good) == clipped
    assert edges(load_rows(tmp_path / "rows.jsonl")) == clipped
    (tmp_path / "rows.png").unlink()
    assert edges(rows) == clipped
    assert caplog.messages == [f"{tmp_path / 'rows.jsonl'}: clipped 2 boxes that overshoot their image a little."]


@pytest.mark.parametrize("box", [(1, 2, 66, 40), (61, 2, 64, 40)])
def test_a_box_further_out_is_refused_with_the_way_to_skip_it(tmp_path, box):
    with pytest.raises(PoliaError, match=r"outside the 60 x 50 image.*--skip_bad_rows"):
        checked(save(tmp_path / "rows.jsonl", (60, 50), [box]))


def test_a_row_with_one_pixel_of_overshoot_keeps_the_numbers_that_saved_runs_know_it_by(tmp_path):
    (row,) = checked(save(tmp_path / "rows.jsonl", (60, 50), [(-1, 2, 61, 51)]))
    assert json.dumps(row.boxes) == "[[-1.0, 2.0, 61.0, 51.0]]"


def test_a_sample_of_verls_is_clipped_too():
    prompt = [{"role": "user", "content": [{"type": "image", "image": Image.new("RGB", (60, 50))}]}]
    row, _ = read_sample({"raw_prompt": prompt, "boxes": [[1, 2, 63, 40]], "reward_model": {"ground_truth": {"n": 1}}})
    assert row.boxes == ((1, 2, 60, 40),)
