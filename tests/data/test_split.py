import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polia import load_rows
from polia.data.screening import screen
from polia.data.split import MAX_EVALUATED_ROWS, hold_out, hold_out_by_order
from tests import tiny

IMAGES = 30


def aside(records, share):
    return hold_out(screen(load_rows(records), lambda *_: None, skip_bad=False, progress=False).fingerprints, share)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for index in range(IMAGES):
        for name in "abc":
            tiny.noise(8 + index, 8).save(folder / f"{name}{index}.png")
    return folder


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(0, IMAGES - 1), st.sampled_from("abc"), st.sampled_from(["Why?", "What?"])), min_size=1
    )
)
def test_however_rows_are_reordered_removed_repeated_or_renamed_no_image_changes_sides(folder, rows):
    held, _ = aside([{"image": folder / f"a{index}.png", "question": "?"} for index in range(IMAGES)], 0.4)
    assert 0 < len(held) < IMAGES
    rows = [*rows, (min(set(range(IMAGES)) - set(held)), "a", "Why?")]  # or there may be nothing to train on
    now, _ = aside([{"image": folder / f"{name}{index}.png", "question": text} for index, name, text in rows], 0.4)
    assert now == [place for place, (index, *_) in enumerate(rows) if index in held]


def test_no_more_rows_are_evaluated_than_the_limit_and_they_cover_every_held_out_image(folder):
    rows = [{"image": folder / f"a{index % IMAGES}.png", "question": str(index)} for index in range(3000)]
    evaluated, unused = aside(rows, 0.4)
    assert len(evaluated) == MAX_EVALUATED_ROWS
    assert {index % IMAGES for index in evaluated} == {index % IMAGES for index in unused}


def test_nothing_is_held_out_if_nothing_would_be_left(folder):
    assert all(
        aside([{"image": folder / f"a{index}.png", "question": "?"}], 0.5) == ([], []) for index in range(IMAGES)
    )


def test_a_run_that_stored_no_split_gets_that_of_its_release():
    rows = load_rows([{"image": f"{index // 3}.png", "question": "?"} for index in range(120)])
    assert hold_out_by_order(enumerate(rows), 0.05) == [72, 73, 74, 78, 79, 80]
