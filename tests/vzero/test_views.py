import io
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polia import PoliaError, Row, load_rows
from tests import tiny
from vzero.views import check_views, make_views


def scene(size, *boxes):
    """Blue everywhere, and red in the boxes."""
    image = Image.new("RGB", size, (0, 0, 255))
    for box in boxes:
        image.paste((255, 0, 0), box)
    return Row("?", (image,), boxes=boxes)


def views(row, negative, seed=0):
    return make_views(row, negative, random.Random(seed))


@st.composite
def scenes(draw):
    size = draw(st.integers(1, 40)), draw(st.integers(1, 40))
    (left, right), (top, bottom) = (
        sorted(draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size
    )
    return scene(size, (left, top, right, bottom))


@given(row=scenes(), negative=st.sampled_from(["downsampled", "nearby", "black"]), seed=st.integers(0, 99))
def test_a_negative_has_the_positives_size_and_none_of_its_pixels(row, negative, seed):
    positive, wrong = views(row, negative, seed)
    left, top, right, bottom = row.boxes[0]
    assert positive.size == wrong.size == (right - left, bottom - top)
    assert [colour for _, colour in positive.getcolors()] == [(255, 0, 0)]
    ((_, colour),) = wrong.getcolors()
    margins = left, top, row.images[0].width - right, row.images[0].height - bottom
    if negative == "black" or not any(margins):
        assert colour == (0, 0, 0)
    else:
        assert colour == (0, 0, 255) or (negative == "downsampled" and max(margins) == 1 and colour == (0, 0, 0))


def coordinates(row):
    """The row with each pixel's position as its red and green."""
    y, x = np.mgrid[: row.images[0].height, : row.images[0].width].astype(np.uint8)
    return Row("?", (Image.fromarray(np.dstack([x, y, 0 * x])),), boxes=row.boxes)


def test_the_evidence_is_the_smallest_region_around_all_boxes():
    row = coordinates(Row("?", (tiny.noise(100, 80),), boxes=((10.5, 20, 30, 40), (50, 5.2, 100.7, 30.1))))
    (positive,) = views(row, None)
    assert (positive.getpixel((0, 0)), positive.size) == ((10, 5, 0), (90, 35))


def test_a_downsampled_negative_is_at_half_scale_and_follows_the_seed():
    row = coordinates(scene((200, 200), (90, 90, 110, 100)))
    drawn = [np.asarray(views(row, "downsampled", seed)[1]).astype(int) for seed in (0, 0, 1)]
    assert (drawn[0][-1, -1] - drawn[0][0, 0]).tolist() == [2 * 19, 2 * 9, 0]
    assert np.array_equal(drawn[0], drawn[1]) and not np.array_equal(drawn[0], drawn[2])


def test_a_nearby_negative_takes_the_shortest_step_that_fits():
    assert views(coordinates(scene((200, 200), (50, 4, 80, 14))), "nearby")[1].getpixel((0, 0)) == (50, 14, 0)
    assert views(coordinates(scene((200, 18), (0, 4, 30, 14))), "nearby")[1].getpixel((0, 0)) == (30, 4, 0)


def test_given_crops_take_the_place_of_generated_ones():
    given_crops = {
        "positive_crop": Image.new("RGB", (9, 7), "white"),
        "negative_crop": Image.new("RGB", (4, 4), "lime"),
    }
    row = Row("?", (tiny.noise(50, 50),), boxes=((0, 0, 20, 20),), **given_crops)
    assert [view.getcolors() for view in views(row, "black")] == [[(63, (255, 255, 255))], [(63, (0, 255, 0))]]


def test_rows_that_cannot_give_views_are_refused():
    with pytest.raises(PoliaError, match="vzero prepare"):
        check_views(Row("?", (tiny.noise(9, 9),)), None)
    row = Row("?", (tiny.noise(9, 9),), positive_crop=tiny.noise(4, 4))
    check_views(row, "black")
    with pytest.raises(PoliaError, match="needs 'boxes'"):
        check_views(row, "nearby")


@pytest.mark.parametrize("embedded", [False, True])
def test_the_authors_parquet_layout_loads_as_it_is(tmp_path, embedded):
    datasets = pytest.importorskip("datasets")
    images = {"images": tiny.noise(60, 40), "teacher_images": tiny.noise(8, 6), "teacher_neg_images": tiny.noise(6, 8)}
    details = {"bbox_pixel": [8, 4, 16, 10]}
    record = {"prompt": [{"role": "user", "content": "<image>\nWhat number is on the door?"}]}
    record["extra_info"] = json.dumps(details) if embedded else details
    if embedded:
        record["question"] = "What number is on the door?"
    for name, image in images.items():
        image.save(target := io.BytesIO() if embedded else tmp_path / f"{name}.png", "png")
        record[name] = [{"bytes": target.getvalue()} if embedded else {"image": target.name}]
    datasets.Dataset.from_list([record]).to_parquet(tmp_path / "train.parquet")

    (row,) = load_rows(tmp_path / "train.parquet")
    assert (row.question, row.boxes, len(row.images)) == ("What number is on the door?", ((8, 4, 16, 10),), 1)
    expected = images["teacher_images"], images["teacher_neg_images"].resize((8, 6))
    assert [view.tobytes() for view in views(row, "downsampled")] == [image.tobytes() for image in expected]
