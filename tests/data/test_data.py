import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from polia import PoliaError, load_rows
from polia.data.images import load_image
from tests.data.checking import checked

ROW = {"image": "a b é.png", "question": "How many?", "answer": "2", "boxes": [[1, 2, 30, 40]]}


@pytest.fixture
def folder(tmp_path):
    Image.new("RGB", (60, 50), "red").save(tmp_path / ROW["image"])
    return tmp_path


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def essentials(rows):
    return [(r.question, r.answer, r.boxes, [load_image(one).tobytes() for one in r.images]) for r in rows]


def test_files_as_people_save_them_give_the_same_rows(folder):
    line = json.dumps(ROW, ensure_ascii=False)
    grit = {"question": "How many?", "answer": 2, "image": ROW["image"], "width": 60, "height": 50}
    files = {
        "windows.jsonl": f"\ufeff{line}\r\n\r\n{line}\r\n",
        "list.json": json.dumps([ROW, ROW], indent=2),
        "list.jsonl": json.dumps([ROW, ROW | {"boxes": [["1", "2", "30", "40"]]}]),
        "lines.JSON": f"{line}\n{line}",
        "grit.jsonl": (json.dumps(grit | {"bboxs": [[1, 2.0, 30, 40]], "dataset": "tallyqa"}) + "\n") * 2,
        "loose.jsonl": (json.dumps(ROW | {"answer": 2.0, "boxes": "[1, 2, 30, 40]"}) + "\n") * 2,
    }
    expected = essentials(checked(write(folder / "clean.jsonl", ROW, ROW)))
    assert expected[0][:3] == ("How many?", "2", ((1, 2, 30, 40),))
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
        assert essentials(checked(folder / name)) == expected, name


def test_parquet_data_sets_and_data_set_folders(folder):
    datasets = pytest.importorskip("datasets")
    expected = essentials(checked([ROW], image_root=folder))
    datasets.Dataset.from_list([ROW]).to_parquet(folder / "paths [1].parquet")
    embedded = datasets.Dataset.from_list([ROW | {"image": {"bytes": (folder / ROW["image"]).read_bytes()}}])
    embedded = embedded.cast_column("image", datasets.Image())
    embedded.to_parquet(folder / "hub" / "test.parquet")
    for source in (folder / "paths [1].parquet", folder / "hub" / "test.parquet", embedded, f"{folder}/hub:test"):
        assert essentials(checked(source)) == expected
    with pytest.raises(PoliaError, match=r"cannot be loaded.*train"):
        load_rows(folder / "hub")


def test_class_labels_and_small_numbers_become_the_answers_that_people_write():
    datasets = pytest.importorskip("datasets")
    labelled = datasets.Dataset.from_list([{"question": "What?", "answer": 1}])
    assert load_rows(labelled.cast_column("answer", datasets.ClassLabel(names=["dog", "cat"])))[0].answer == "cat"
    assert load_rows([{"question": "How much?", "answer": 1e-5}])[0].answer == "0.00001"


def test_several_images_or_none(folder):
    rows = [{"images": [ROW["image"]] * 2, "question": "Same?", "answer": True}, {"question": "Why?", "level": 3}]
    first, second = checked(write(folder / "rows.jsonl", *rows))
    assert (len(first.images), first.answer) == (2, "yes")
    assert (second.images, second.answer, second.extra) == ((), None, {"level": 3})


def without(name):
    return {key: value for key, value in ROW.items() if key != name}


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (ROW | {"image": "gone.png"}, "gone.png does not exist"),
        (ROW | {"image": "cut.png"}, "cut.png cannot be read"),
        (ROW | {"image": "rows.jsonl"}, "rows.jsonl cannot be read"),
        (ROW | {"image": "https://example.org/a.png"}, "is an address"),
        (without("question"), "missing field 'question'"),
        (without("image"), "boxes but no image"),
        (without("image") | {"image_path": "a.png"}, "found 'image_path' but no 'image'"),
        (without("boxes") | {"bboxes": [[1, 2, 3, 4]]}, "found 'bboxes' but no 'boxes'"),
        (ROW | {"boxes": [[30, 2, 1, 40]]}, "inverted"),
        (ROW | {"boxes": [[1, 2, 70, 40]]}, "outside the 60 x 50 image"),
        (ROW | {"boxes": [[0.1, 0.2, 0.5, 0.9]]}, "fractions"),
        (ROW | {"boxes": [[1, 2, 3]]}, "four numbers"),
        (ROW | {"boxes": [[1, 2, 3, float("nan")]]}, "four numbers"),
        (ROW | {"boxes": [[1, 2, 3, 4]] * 1001}, "the limit is 1,000"),
        (ROW | {"image": [ROW["image"]] * 33}, "the limit is 32"),
        (ROW | {"width": 120, "height": 100}, "for a 120 x 100 image"),
        (ROW | {"answer": {"a": "b"}}, "'answer' must be"),
        (ROW | {"question": "broken \ud83d emoji"}, "not valid Unicode"),
        ([1, 2], "must be an object"),
    ],
)
def test_a_bad_row_is_named_in_one_line(folder, record, cause):
    Image.effect_noise((200, 200), 50).save(folder / "cut.png")
    (folder / "cut.png").write_bytes((folder / "cut.png").read_bytes()[:2000])
    path = folder / "rows.jsonl"
    path.write_text(f"{json.dumps(ROW)}\n\n{json.dumps(record)}\n")
    with pytest.raises(PoliaError) as raised:
        checked(path)
    assert str(raised.value).startswith(f"{path}, row 3: ")
    assert cause in str(raised.value)
    assert "\n" not in str(raised.value)
    assert len(checked(path, skip_bad=True)) == 1


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("rows.jsonl", b'{"question": "a"}\n{"question": \n', "row 2: invalid JSON"),
        ("rows.jsonl", '{"question": "é"}'.encode("utf-16"), "not UTF-8"),
        ("rows.json", b"[]", "has no rows"),
        ("rows.xlsx", b"PK", "must end in"),
        ("rows.jsonl", None, "does not exist"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(PoliaError, match=f"{name}.*{cause}"):
        load_rows(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path):
    Image.new("1", (10_000, 9_000)).save(tmp_path / "huge.png")
    with pytest.raises(PoliaError, match="limit of 89,000,000 pixels"):
        load_image((tmp_path / "huge.png").read_bytes()[:200])


def test_a_phone_photo_is_upright_and_boxes_refer_to_that(tmp_path):
    stored = Image.new("RGB", (80, 20), "blue")
    stored.paste("red", (0, 0, 40, 20))
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned clockwise
    stored.save(tmp_path / "phone.png", exif=exif)
    (row,) = checked([{"image": tmp_path / "phone.png", "question": "Red?", "boxes": [[0, 0, 20, 40]]}])
    assert load_image(row.images[0]).crop(row.boxes[0]).getcolors() == [(800, (255, 0, 0))]


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (2, 2), (9, 9, 9, 0)), {"format": "png"}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 0)), {"format": "png"}, (255, 255, 255)),
        (Image.new("P", (2, 2), 0), {"format": "png", "transparency": 0}, (255, 255, 255)),
        (Image.fromarray(np.full((2, 2), 32896, np.uint16)), {"format": "png"}, (128, 128, 128)),
        (Image.new("CMYK", (2, 2), (0, 255, 255, 0)), {"format": "tiff"}, (255, 0, 0)),
    ],
)
def test_colour_modes(tmp_path, image, options, colour):
    image.save(tmp_path / "image", **options)
    assert load_image(tmp_path / "image").getpixel((0, 0)) == colour


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_a_16_bit_file_is_scaled_by_the_bits_in_use(tmp_path, bits, suffix):
    Image.fromarray(np.array([[0, (2**bits - 1) // 3, 2**bits - 1]], np.uint16)).save(tmp_path / f"scan.{suffix}")
    assert np.asarray(load_image(tmp_path / f"scan.{suffix}"))[0, :, 0].tolist() == [0, 85, 255]


@pytest.mark.parametrize("bits", [8, 12, 24, 30])
def test_a_32_bit_file_is_scaled_by_the_bits_in_use(tmp_path, bits):
    Image.fromarray(np.array([[0, (2**bits - 1) // 3, 2**bits - 1]], np.int32)).save(tmp_path / "scan.tif")
    assert np.asarray(load_image(tmp_path / "scan.tif"))[0, :, 0].tolist() == [0, 85, 255]


def test_negative_pixels_are_refused(tmp_path):
    Image.fromarray(np.array([[-1000, 40]], np.int32)).save(tmp_path / "scan.tif")
    with pytest.raises(PoliaError, match="negative"):
        load_image(tmp_path / "scan.tif")


def png_of_16_bit_colour(*colour):
    """One pixel. Pillow cannot write such a file."""
    chunks = b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(struct.pack(">x3H", *colour))
    framed = ((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in (*chunks, b"IEND"))
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def test_16_bit_colour_that_would_be_nearly_black_is_refused():
    assert load_image(png_of_16_bit_colour(65535, 32896, 0)).getpixel((0, 0)) == (255, 128, 0)
    with pytest.raises(PoliaError, match="12 bits or fewer"):
        load_image(png_of_16_bit_colour(4095, 2000, 0))
