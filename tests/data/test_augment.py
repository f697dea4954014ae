from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from polia import PoliaError, Row
from polia.data.augment import AUGMENTATIONS, augmented, usable
from tests.trainers import make_trainer

BOX = (20, 10, 50, 30)


def red_patch(question="Which is it?", **more):
    image = Image.new("RGB", (120, 80), "blue")
    image.paste("red", BOX)
    return Row(question, (image,), boxes=(BOX,), **more)


def red_region(image):
    pixels = np.asarray(image).astype(int)
    return Image.fromarray(pixels[..., 0] > pixels[..., 2] + 50).getbbox()


@pytest.mark.parametrize("scene", [None, (0.1, 0.1, 0.5, 0.5)])
def test_the_box_stays_on_its_object(scene):
    rows = [augmented(red_patch(scene=scene, answer_box=BOX), AUGMENTATIONS, str(seed)) for seed in range(30)]
    for row in rows:
        assert row.boxes == (red_region(row.images[0]),) == (row.answer_box,)
        assert (row.boxes[0][2] - row.boxes[0][0], row.boxes[0][3] - row.boxes[0][1]) == (30, 20)
    assert len({row.boxes for row in rows}) > 15
    assert any(row.images[0].width < 120 for row in rows) == bool(scene)  # unlabelled things are never cut off


@pytest.mark.parametrize(
    ("changes", "left_out"),
    [
        ({"question": "Is the cup left of the pot?"}, {"flip"}),
        ({"question": "Is the cup on the left of the image?"}, {"flip", "move"}),
        ({"question": "What number is on the shirt?"}, {"flip"}),
        ({"question": "Which bar comes first?"}, {"flip"}),
        ({"answer": "Right"}, {"flip", "move"}),
        ({"question": "Which is furthest left: cup or pot?"}, {"flip"}),
        ({"question": "What does the sign say?"}, {"flip"}),
        ({"question": "What is in the top corner?"}, {"move"}),
        ({"completion": "It is at [20, 10, 50, 30]."}, {"flip", "move"}),
        ({"question": "Which is darker?"}, {"colour"}),
        ({"question": "左边是什么"}, set(AUGMENTATIONS)),
    ],
)
def test_what_could_make_a_row_false_is_left_out(changes, left_out):
    assert set(usable(replace(red_patch(), **changes), AUGMENTATIONS)) == AUGMENTATIONS.keys() - left_out


def test_training_varies_each_epoch_and_evaluation_sees_the_image_itself(tmp_path):
    rows = [{"image": red_patch().images[0], "question": "Which?", "answer": "1", "boxes": [BOX]}]
    settings = {"augment": ["move"], "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    trainer = make_trainer(tmp_path, rows=rows, eval_rows=rows, num_train_epochs=3, **settings)
    trainer.train()
    first, *trained, last = (group[0].prompt for group in trainer.sampled)
    assert first.row.boxes == last.row.boxes == (BOX,)
    assert len({prompt.row.boxes for prompt in trained}) == 3
    assert all(prompt.row.boxes == (red_region(prompt.images[0]),) for prompt in trained)
    with pytest.raises(PoliaError, match="augment flip has no effect"):
        make_trainer(tmp_path, rows=[rows[0] | {"answer": "left"}], **settings | {"augment": ["flip"]})


def test_two_ranges_share_no_image_and_leave_none_out(tmp_path):
    rows = [{"image": Image.new("RGB", (9, 9), (n // 2, 0, 0)), "question": f"{n}?", "answer": "1"} for n in range(40)]
    first, second = (make_trainer(tmp_path, rows=rows, image_range=part).rows.kept for part in ([0, 0.7], [0.7, 1]))
    assert sorted(first + second) == list(range(40))
    assert not {n // 2 for n in first} & {n // 2 for n in second}
