"""Detection sets in the folders that labelling tools export, and with the slips that people leave in them."""

import json

import pytest
from PIL import Image

from polia import PoliaError
from tests.data import labelled
from tests.data.checking import checked

SIZE, CUP = (100, 50), ("cup", [10, 10, 40, 30])
XML, TXT, NAMES = labelled.voc("a.jpg", SIZE, [CUP]), labelled.yolo(SIZE, [CUP]), "names: [cup]\n"


def coco(name, objects=(CUP,)):
    return json.dumps(labelled.coco({name: (SIZE, objects)}))


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Takes each file's text by its path. The other arguments are the paths of images."""

    def write(texts, *images):
        for name in (*texts, *images):
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(texts[name], "utf-8") if name in texts else Image.new("RGB", SIZE).save(path)

    monkeypatch.chdir(tmp_path)
    return write


EXPORTS = {  # the source, the image, and the other files
    "Roboflow COCO": ("train/_annotations.coco.json", "train/a.jpg", {"train/_annotations.coco.json": coco("a.jpg")}),
    "Roboflow VOC": (".:valid", "valid/a_jpg.rf.1f.jpg", {"valid/a_jpg.rf.1f.xml": XML}),
    "Roboflow YOLO": (
        "data.yaml:val",
        "valid/images/a_jpg.rf.1f.jpg",
        {"data.yaml": f"val: ../valid/images\nnc: 1\n{NAMES}", "valid/labels/a_jpg.rf.1f.txt": TXT},
    ),
    "CVAT COCO": (
        "annotations/instances_default.json",
        "images/default/a.jpg",
        {"annotations/instances_default.json": coco("a.jpg")},
    ),
    "CVAT VOC": (".", "JPEGImages/a.jpg", {"Annotations/a.xml": XML, "ImageSets/Main/default.txt": "a\n"}),
    "CVAT VOC with folders": (
        ".",
        "JPEGImages/day 1/a.jpg",
        {"Annotations/day 1/a.xml": XML, "ImageSets/Main/default.txt": "day 1/a\n"},
    ),
    "CVAT VOC with some folders": (
        ".:Train",
        "JPEGImages/x/a.jpg",
        {"Annotations/x/a.xml": XML, "Annotations/b.xml": XML, "ImageSets/Main/Train.txt": "x/a\n"},
    ),
    "CVAT YOLO": (
        "data.yaml",
        "images/train/a.jpg",
        {
            "data.yaml": "names:\n  0: cup\npath: .\ntrain: train.txt\n",
            "train.txt": "data/images/train/a.jpg\n",
            "labels/train/a.txt": TXT,
        },
    ),
    "Label Studio COCO": ("result.json", "images/a.jpg", {"result.json": coco("images\\a.jpg")}),
    "Label Studio COCO with its own paths": (
        "result.json",
        "images/a.jpg",
        {"result.json": coco("../../label-studio/media/upload/1/a.jpg")},
    ),
    "Label Studio VOC": (".", "images/a.jpg", {"Annotations/a.xml": XML}),
    "labelImg VOC": (".", "a.JPG", {"a.xml": XML}),
    "labelImg VOC in a folder of its own": (".", "a.jpg", {"annotations/a.xml": XML}),
    "labelImg YOLO": ("data.yaml", "a.jpg", {"data.yaml": f"train: .\n{NAMES}", "a.txt": TXT, "classes.txt": "cup"}),
    "Ultralytics": (
        "data.yaml",
        "images/train/a.jpg",
        {"data.yaml": f"path: ../datasets/cups\ntrain: images/train\ntest:\n{NAMES}", "labels/train/a.txt": TXT},
    ),
    "Ultralytics with a list": (
        "data.yaml",
        "cups/images/a.jpg",
        {
            "data.yaml": f"path: cups\ntrain: [train.txt]\n{NAMES}",
            "cups/train.txt": ".\\images\\a.jpg\n",
            "cups/labels/a.txt": TXT,
        },
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_loads_as_it_is(write, name):
    source, image, texts = EXPORTS[name]
    write(texts, image)
    (row,) = checked(source, questions=["count"])
    assert row.images[0].samefile(image)
    assert (row.question, row.answer, row.boxes) == ("How many instances of cup are there?", "1", (tuple(CUP[1]),))


LISTS = {"ImageSets/Main/Train.txt": "a", "ImageSets/Main/Test.txt": "b"}


@pytest.mark.parametrize(
    ("source", "texts", "message"),
    [
        (".", {"Annotations/a.xml": XML, "Annotations/b.xml": XML} | LISTS, "no split train.*Test, Train"),
        (".", {"Annotations/a.xml": XML, "Annotations/gone.xml": XML}, "gone.jpg does not exist"),
        (".", {"data.yaml": NAMES}, "give .*data.yaml"),
        (".", {"train/_annotations.coco.json": coco("a.jpg")}, "give .*_annotations.coco.json"),
        (".", {"classes.txt": "cup", "labels/a.txt": TXT}, "write a data.yaml"),
        (".", {"obj.names": "cup", "obj_train_data/a.txt": TXT}, "write a data.yaml"),
        ("data.yaml", {"data.yaml": f"Train: images\n{NAMES}"}, "no split train.*Train"),
        ("data.yaml", {"data.yaml": "train: images\nnames: obj.names"}, "classes under 'names'"),
        ("data.yaml", {"data.yaml": "train: images\nnames:\n\t0: cup"}, "(?s)not valid YAML.*line 3"),
        ("data.yaml", {"data.yaml": "train: images\nnc: 3\nnames: [cup pot, pan]"}, "'nc' is 3, but 'names' has 2"),
        ("data.yaml", {"data.yaml": f"train: images\n{NAMES}", "labels/a.txt": f"1{TXT[1:]}"}, "class 1 has no name"),
        ("coco.json", {"coco.json": coco("a.jpg").replace('"cup"', "null")}, "class 7 has no name"),
    ],
)
def test_the_message_names_the_cause(write, source, texts, message):
    write(texts, "images/a.jpg")
    with pytest.raises(PoliaError, match=message):
        checked(source)


def test_a_folder_of_rows_may_hold_a_list_of_classes(write):
    write({"train.jsonl": '{"question": "Why?"}\n', "classes.txt": "cup"})
    assert [row.question for row in checked(".")] == ["Why?"]


def test_images_of_one_name_are_not_taken_for_each_other(write):
    write({"coco.json": json.dumps(labelled.coco(dict.fromkeys(["x/a.jpg", "y/a.jpg"], (SIZE, [CUP]))))}, "a.jpg")
    with pytest.raises(PoliaError, match="does not exist"):
        checked("coco.json")


def test_an_object_that_is_listed_twice_counts_once(write):
    write({"coco.json": coco("a.jpg", [CUP, CUP])}, "a.jpg")
    assert [row.answer for row in checked("coco.json", questions=["count"])] == ["1"]


def test_spaces_make_no_other_class_and_case_is_pointed_out(write, caplog):
    names = {"a": "tea pot", "b": "tea\xa0 pot", "c": "Tea pot"}
    write({f"{x}.xml": labelled.voc("", SIZE, [(names[x], CUP[1])]) for x in names}, *(f"{x}.jpg" for x in names))
    assert {label for row in checked(".") for label in row.labels} == {"tea pot", "Tea pot"}
    assert "differ only in case" in caplog.text and "Tea pot, tea pot" in caplog.text


def test_images_with_no_label_file_are_counted(write, caplog):
    write({"data.yaml": f"train: images\n{NAMES}", "labels/a.txt": TXT}, "images/a.jpg", "images/b.jpg")
    checked("data.yaml")
    assert "1 of 2 images have no label file" in caplog.text
