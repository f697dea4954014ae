"""Detection sets as rows, and `polia preview`."""

import json
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from polia import PoliaError, load_rows
from polia.cli import main
from polia.data.detection import QUESTIONS
from tests.data import labelled
from tests.data.checking import checked

SCENES = labelled.random_scenes(24)


@pytest.fixture
def sets(tmp_path):
    return labelled.write_sets(tmp_path, SCENES)


def test_every_format_gives_the_same_rows(sets):
    first, *others = (checked(source, questions=list(QUESTIONS)) for source in sets.values())
    assert {row.extra["category"] for row in first} == set(QUESTIONS)
    for rows in others:
        for own, expected in zip(rows, first, strict=True):
            assert own.images[0].samefile(expected.images[0])
            assert (own.question, own.answer, own.labels) == (expected.question, expected.answer, expected.labels)
            np.testing.assert_allclose(own.boxes, expected.boxes, atol=0.01)
            assert own.scene == pytest.approx(expected.scene, abs=1e-5)


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo"])
def test_supervision_reads_the_same_boxes(sets, kind):
    reader, folder = pytest.importorskip("supervision").DetectionDataset, sets["voc"]
    (folder / "quoted.yaml").write_text(json.dumps({"names": labelled.CLASSES}))
    read, *files = {
        "coco": (reader.from_coco, "coco.json"),
        "voc": (reader.from_pascal_voc, "Annotations"),
        "yolo": (reader.from_yolo, "labels", "quoted.yaml"),
    }[kind]
    theirs = read(*(str(folder / name) for name in ("images", *files)))
    expected = sorted(
        (path[-7:], theirs.classes[label], *box)
        for path, found in theirs.annotations.items()
        for label, box in zip(found.class_id, found.xyxy.round().tolist(), strict=True)
    )
    rows = checked(sets[kind], questions=["locate"])
    found = sorted((x.images[0].name, x.labels[0], *map(round, box)) for x in rows for box in x.boxes)
    assert [x[:2] for x in found] == [x[:2] for x in expected]
    # It counts VOC's pixels from 1, as the first VOC sets did and today's labelling tools do not.
    assert np.abs(np.array([x[2:] for x in found]) - [x[2:] for x in expected]).max() <= (kind == "voc")


def test_every_answer_is_true(sets):
    rows = checked(sets["coco"])
    for row in rows:
        objects, kind = SCENES[row.images[0].name][1], row.extra["category"]
        if kind == "which":
            direction = row.question.split()[3].rstrip(":")
            edge = {"left": 0, "up": 1, "right": 2, "down": 3}[direction]
            label, box = (min if edge < 2 else max)(objects, key=lambda found: found[1][edge])
            assert (row.answer, row.boxes) == (label, (tuple(box),)) and label in row.question
            continue
        (asked,) = (name for name in labelled.CLASSES if f" {name}" in row.question)
        boxes = tuple(tuple(box) for label, box in objects if label == asked)
        assert (row.boxes, row.nothing_to_box) == (boxes, not boxes)
        assert row.answer == (str(len(boxes)) if kind == "count" else "yes" if boxes else "no")
    assert {"0", "yes", "no"} < {row.answer for row in rows}


def test_a_crowd_is_not_counted_and_a_polygon_gives_its_box(sets):
    content = labelled.coco({"001.png": (SCENES["001.png"][0], [("cup", [1, 2, 30, 40])])})
    content["annotations"][0]["iscrowd"] = 1
    sets["coco"].write_text(json.dumps(content))
    assert [(row.question, row.answer) for row in checked(sets["coco"])] == [("Is there any cup?", "yes")]
    (sets["voc"] / "labels/000.txt").write_text("0 0.5 0.25 1 0.5 0.25 0.75")
    row, (width, height) = checked(sets["yolo"], questions=["locate"])[0], SCENES["000.png"][0]
    assert row.boxes == ((width / 4, height / 4, width, 0.75 * height),)


@pytest.mark.parametrize(
    ("kind", "place"), [("coco", "002.png: annotation 3"), ("voc", "002.xml: object 2"), ("yolo", "002.txt: line 2")]
)
@pytest.mark.parametrize("box", [[30, 30, 10, 40], [10, 10, 900, 40]])
def test_a_bad_box_is_reported_by_file_and_object(tmp_path, kind, place, box):
    scenes = SCENES | {"002.png": ((90, 90), [("cup", [1, 1, 9, 9]), ("cup", box)])}
    source = labelled.write_sets(tmp_path, scenes)[kind]
    with pytest.raises(PoliaError, match=place):
        checked(source)
    assert {row.images[0].name for row in checked(source, skip_bad=True)} == SCENES.keys() - {"002.png"}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("data.yaml:val", {}, "has no split val"),
        (".:test", {}, "has no split test"),
        ("coco.json", {"questions": ["where"]}, "questions may be count"),
        ("coco.json", {"box_format": "xywh"}, "box_format has no effect on a detection set"),
        ([{"question": "?"}], {"questions": ["count"]}, "questions has no effect without a detection set"),
    ],
)
def test_what_cannot_apply_is_refused(sets, monkeypatch, source, options, message):
    monkeypatch.chdir(sets["voc"])
    with pytest.raises(PoliaError, match=message):
        load_rows(source, **options)


def test_work_and_memory_grow_with_the_annotations(tmp_path):
    def cost(images):
        (path := tmp_path / "coco.json").write_text(json.dumps(labelled.coco(labelled.random_scenes(images, 10))))
        calls = []
        tracemalloc.start()
        sys.setprofile(lambda *_: calls.append(None))
        load_rows(path)
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([len(calls), peak])

    assert (cost(880) < 11 * cost(88)).all()


def test_preview_sums_up_and_draws(sets, capsys):
    output = sets["voc"] / "sheet.png"
    assert main(["preview", "--data", str(sets["yolo"]), "--questions", "exists", "--output", str(output)]) == 0
    rows, text = checked(sets["yolo"], questions=["exists"]), capsys.readouterr().out
    assert f"Rows: {len(rows)}, on 24 different images" in text
    assert f"yes {sum(row.answer == 'yes' for row in rows) / len(rows):.0%}" in text
    assert f"Boxes: {sum(len(row.boxes) for row in rows)}." in text
    assert (255, 0, 255) in {colour for _, colour in Image.open(output).getcolors(10**6)}


def test_preview_names_bad_rows_and_unread_columns_and_spares_the_images(sets, capsys, monkeypatch):
    monkeypatch.chdir(sets["voc"])
    rows = [{"image": "images/000.png", "question": "?", "hint": 1}, {"image": "gone.png", "question": "?"}]
    (sets["voc"] / "rows.json").write_text(json.dumps(rows))
    assert main(["preview", "--data", "rows.json"]) == 2
    out, err = capsys.readouterr()
    assert "Unread columns: hint" in out and "1 rows are bad" in err
    assert main(["preview", "--data", "rows.json", "--output", "images/000.png"]) == 2
    assert "would be overwritten" in capsys.readouterr().err
