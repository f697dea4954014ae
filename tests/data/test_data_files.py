"""Data files as people and their tools save them."""

import csv
import io
import json
import os
import pickle
import unicodedata

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polia import PoliaError, load_rows
from polia.data.images import checked_size, load_image
from tests.data.checking import checked

CAFE = unicodedata.normalize("NFC", "café, b.png")
RECORDS = [
    {"image": "a.png", "question": "How many, in all?", "answer": "2", "boxes": [[1, 2, 30, 40]]},
    {"image": CAFE, "question": 'Is it "crème"?\nSay;', "answer": "007", "boxes": [[1.5, 2, 3, 4], [5, 6, 7, 8]]},
    {"image": None, "question": "Why?", "answer": None, "boxes": None},
]
EXPECTED = [
    ("How many, in all?", "2", ((1, 2, 30, 40),), ["a.png"], {}),
    ('Is it "crème"?\nSay;', "007", ((1.5, 2, 3, 4), (5, 6, 7, 8)), [CAFE], {}),
    ("Why?", None, (), [], {}),
]
FRAME = pd.DataFrame(RECORDS)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for name in ("a.png", CAFE):
        Image.new("RGB", (60, 50)).save(tmp_path / name)
    return tmp_path


def saved(folder, text, name="rows.csv"):
    (folder / name).write_bytes(text.encode())
    return folder / name


def contents(path):
    return [(r.question, r.answer, r.boxes, [one.name for one in r.images], r.extra) for r in checked(path)]


def table(*rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


TABLES = {
    "pandas.csv": CLEAN,
    "index.csv": FRAME.to_csv(),
    "index saved twice.csv": pd.read_csv(io.StringIO(FRAME.to_csv()), dtype=str).to_csv(),
    "all quoted.CSV": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "tabs.tsv": FRAME.to_csv(sep="\t"),
    "tabs.csv": FRAME.to_csv(sep="\t", index=False),
    "excel.csv": "\ufeff" + FRAME.to_csv(sep=";", index=False, lineterminator="\r\n") + ";;;\r\n",
    "excel hint.csv": "sep=;\n" + FRAME.to_csv(sep=";", index=False),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "title.csv": f"\nQuestions; March,,,\n\n{HEADER}\n\n  \n{BODY}\n\n",
    "headings.csv": f"Image, Question ,ANSWER, Boxes\n{BODY}",
    "spare column.csv": FRAME.assign(**{"": None}).to_csv(index=False),
    "joined.csv": FRAME[:1].to_csv(index=False) + "\ufeff" + FRAME[1:].to_csv(index=False),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_the_rows_that_were_saved(folder, name):
    assert contents(saved(folder, TABLES[name], name)) == EXPECTED


def test_pandas_files_in_the_other_formats(folder):
    FRAME.to_json(folder / "rows.jsonl", orient="records", lines=True)
    FRAME.to_json(folder / "rows.json", orient="records", indent=2)
    FRAME.astype({"question": "category"}).to_parquet(folder / "rows.parquet")
    pd.read_parquet(folder / "rows.parquet").to_csv(folder / "arrays.csv")
    for name in ("rows.jsonl", "rows.json", "rows.parquet", "arrays.csv"):
        assert contents(folder / name) == EXPECTED, name


@given(st.lists(st.text('a,;\t|"\n\\ é\u2028', max_size=8), min_size=2, max_size=2), st.sampled_from(",;\t|"))
def test_any_text_survives_a_table(tmp_path_factory, texts, delimiter):
    question, answer = (f"<{text}>" for text in texts)
    path = saved(tmp_path_factory.getbasetemp(), table(["question", "answer"], [question, answer], delimiter=delimiter))
    assert [(row.question, row.answer) for row in load_rows(path)] == [(question, answer)]


def test_an_answer_stays_as_it_is_written(folder):
    answers = ["007", "None", "NA", "null", "nan", "2.0", "1.10", "TRUE", "1e5", "1,250", "2024-01-02", "x" * 200_000]
    path = saved(folder, table(["question", "answer", "level"], *(["?", answer, "3"] for answer in answers)))
    assert [(row.answer, row.extra) for row in load_rows(path)] == [(answer, {"level": "3"}) for answer in answers]


def test_a_number_that_a_program_printed_with_an_exponent_is_written_out(folder):
    text = pd.DataFrame({"question": "?", "answer": [0.00001, 2e16]}).to_csv(index=False) + "?,-2.50E+00"
    assert [row.answer for row in load_rows(saved(folder, text))] == ["0.00001", "20000000000000000", "-2.5"]


@pytest.mark.parametrize(
    "written",
    [
        json.dumps,
        lambda boxes: repr([tuple(box) for box in boxes]),
        lambda boxes: repr(tuple(map(tuple, boxes))),
        lambda boxes: str(np.array(boxes, dtype=float)),
        lambda boxes: repr([np.array(box, dtype=np.int32) for box in boxes]),
        lambda boxes: repr([list(np.float64(box)) for box in boxes]),
        lambda boxes: repr([list(map(str, box)) for box in boxes]),
        lambda boxes: "; ".join(",".join(map(str, box)) for box in boxes),
        lambda boxes: "|".join(" ".join(map(str, box)) for box in boxes),
    ],
)
@pytest.mark.parametrize("boxes", [((1, 2, 30, 40),), ((1, 2, 30, 40), (5, 6, 7, 8))])
def test_boxes_as_text_in_a_cell(folder, written, boxes):
    path = saved(folder, table(["image", "question", "boxes"], ["a.png", "?", written(boxes)]))
    assert load_rows(path)[0].boxes == boxes


@pytest.mark.parametrize("written", [json.dumps, repr, lambda names: str(np.array(names)), ";".join, ", ".join])
def test_several_images_in_a_cell(folder, written):
    names = [CAFE, "it's (1).JPG", "a.png"]
    path = saved(folder, table(["images", "question"], [written(names), "?"], ["[]", "?"]))
    assert [[image.name for image in row.images] for row in load_rows(path)] == [names, []]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a.png,How many, in all?,2,,,", "the header has 6 cells, but this row has 7; put a cell that holds ','"),
        ("a.png,?,2", "this row has 3"),
        ("a.png,,2,,,", "missing field 'question'"),
        ("a.png,?,#N/A,,,", "formula that failed"),
        ("a.png,?,1.23457E+11,,,", "a long number that Excel rounded"),
        ("a.png,?,2,,,note", "column 6 holds 'note', but has no name"),
        ('a.png,?,2,"[[1, 2, 30, 40], [5, 6, 7, 8",,', "bracket that is not matched"),
        ('a.png,?,2,"1,5 2,5 30,5 40,5",,', "boxes of four numbers"),
        ("a.png,?,2,1 2 30 forty,,", "four numbers"),
        ("a.png,?,2,1 2 30 40,120.0,", "the boxes are for a 120 x 50 image"),
        ("~1.png,?,2,,,", "~1.png does not exist"),
        pytest.param("/9j/" * 50_000 + ",?,2,,,", "too long for a path", id="base64"),
        pytest.param(f"a.png,{'?' * 1_000_001},2,,,", "the limit is 1,000,000", id="long question"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_its_row_in_a_spreadsheet_and_its_line(folder, row, cause):
    path = saved(folder, f'image,question,answer,boxes,width,\n\na.png,"Two\nlines",2,,,\n{row}\n')
    with pytest.raises(PoliaError) as raised:
        checked(path)
    assert str(raised.value).startswith(f"{path}, row 4 (line 5): ")
    assert cause in str(raised.value)
    assert len(str(raised.value)) < len(str(path)) * 2 + 200
    assert len(checked(path, skip_bad=True)) == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("rows.csv", "question,answer,Answer\na,b,c", "row 1: 2 columns are named 'answer'"),
        ("rows.csv", "a.png,Why?,2", "no header that names a 'question' column; its first line is 'a.png,Why?,2'"),
        ("rows.csv", "question,answer\n", "has no rows"),
        ("rows.csv", 'question,answer\na,b\n"c,d\ne,f\n', "row 3: a cell opens with a double quote"),
        ("rows.tsv", 'question\tanswer\n"Stop" is where?\tleft', "row 2: a cell opens with a double quote"),
        ("rows.csv", "question;answer\nHow long?;2,5", "row 2: the answer 2,5 is ambiguous"),
        ("rows.csv", "image_path,question\na.png,?", "found 'image_path' but no 'image'"),
        ("rows.jsonl", '{"question": "?", "answer": 1, "answer": 2}', "row 1: invalid JSON ('answer' is set twice"),
        ("rows.jsonl", '{"question": "?", "Answer": 1}', "row 1: found 'Answer' but no 'answer'"),
        ("rows.parquet", "question\n?", "cannot be read as Parquet"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(folder, name, text, message):
    with pytest.raises(PoliaError, match=name) as raised:
        checked(saved(folder, text, name))
    assert message in str(raised.value)


def test_excels_default_encoding_is_refused_with_the_line_and_the_remedy(folder):
    (folder / "rows.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(PoliaError, match=r'not UTF-8 text \(line 3\); save it as "CSV UTF-8"'):
        load_rows(folder / "rows.csv")


@pytest.mark.parametrize(("on_disk", "in_file"), [("NFC", "NFD"), ("NFD", "NFC"), ("NFD", "NFD")])
def test_a_path_is_found_whichever_way_its_accents_are_stored(folder, on_disk, in_file):
    path = folder / unicodedata.normalize(on_disk, "été/à b.png")
    path.parent.mkdir()
    Image.new("RGB", (7, 5)).save(path)
    written = unicodedata.normalize(in_file, "été\\à b.png")
    rows = checked([{"image": name, "question": "?"} for name in (written, f" {written}\xa0")], image_root=folder)
    assert [row.images[0].samefile(path) for row in rows] == [True, True]


def test_a_path_that_exists_as_written_is_not_respelled(folder):
    Image.new("RGB", (7, 5)).save(folder / " a.png")
    assert load_rows([{"image": " a.png", "question": "?"}], image_root=folder)[0].images == (folder / " a.png",)


def test_a_parquet_file_is_read_again_once_it_changes(folder):
    for moment, answer in enumerate("12"):
        pd.DataFrame([{"question": "?", "answer": answer}]).to_parquet(folder / "rows.parquet")
        os.utime(folder / "rows.parquet", (moment, moment))
        assert load_rows(folder / "rows.parquet")[0].answer == answer


def test_lists_of_embedded_images_stay_encoded_and_the_callers_data_set_is_unchanged(folder):
    encoded = (folder / "a.png").read_bytes()
    data_set = datasets.Dataset.from_list([{"question": "?", "images": [{"bytes": encoded}]}])
    data_set = data_set.cast_column("images", datasets.List(datasets.Image()))
    data_set.to_parquet(folder / "rows.parquet")
    for source in (data_set, folder / "rows.parquet"):
        assert pickle.loads(pickle.dumps(load_rows(source)))[0].images == (encoded,)
    assert data_set[0]["images"][0].size == (60, 50)


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_rows_reach_a_data_loaders_worker(folder, name):
    path = saved(folder, CLEAN if name.endswith("csv") else "\n".join(map(json.dumps, RECORDS)), name)
    assert contents(pickle.loads(pickle.dumps(load_rows(path)))) == EXPECTED


@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False), ("CMYK", False)])
def test_the_quick_check_of_a_jpeg_agrees_with_loading_it(folder, mode, progressive):
    path, exif = folder / "photo.jpg", Image.Exif()
    for orientation in range(10):
        exif[0x0112] = orientation
        Image.effect_noise((203, 97), 50).convert(mode).save(path, exif=exif, progressive=progressive)
        assert checked_size(path) == load_image(path).size
    with pytest.raises(PoliaError, match="cannot be read"):
        checked_size(path.read_bytes()[:-300])
