"""Reads the labels of a detection set: a COCO file, a Pascal VOC folder or a YOLO data.yaml."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from ..errors import PoliaError
from ..files import parsing_yaml, read_text
from .boxes import BoxConvention
from .cells import MAX_BOXES_PER_ROW
from .images import IMAGE_SUFFIXES, Size
from .rows import Box

logger = logging.getLogger(__name__)

_PIXELS, _FRACTIONS = BoxConvention("xyxy", "pixels"), BoxConvention("xyxy", "1")
_ANY_SIZE = (2**31, 2**31)
_ROW_FILES = ("jsonl", "csv", "tsv", "parquet", "arrow")
_FAULTS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)


class Labelled(NamedTuple):
    label: str
    box: Box  # corners, in the set's units
    is_crowd: bool = False  # COCO's mark for several objects in one box


@dataclass
class Photograph:
    image: Path
    place: str  # of its labels, for a message
    size: Size | None = None  # as the labels state it
    objects: list[Labelled] = field(default_factory=list)
    fault: str | None = None  # the first; such a photograph gives one bad row, and no other

    def add(self, name: str, read: Callable[[Any], Labelled], entry: Any, convention: BoxConvention = _PIXELS) -> None:
        try:
            found = read(entry)
            found = found._replace(label=" ".join(found.label.split()))
            if not (found.label and all(map(math.isfinite, found.box))):
                raise ValueError
            size = (1000, 1000) if convention.full_side else self.size or _ANY_SIZE
            fault = (convention.fault((found.box,), size) or "").partition(" as ")[0].partition(", which")[0]
            fault = fault.replace("the 1000 x 1000", "the") if convention.full_side else fault
            self.objects.append(found)
        except PoliaError as error:
            fault = str(error)
        except _FAULTS:
            fault = "it needs a known class, and four numbers for its box"
        if len(self.objects) > MAX_BOXES_PER_ROW:
            fault = f"the limit is {MAX_BOXES_PER_ROW:,} objects in an image"
        self.fault = self.fault or (f"{name}: {fault}" if fault else None)


class LabelSet(NamedTuple):
    photographs: list[Photograph]
    convention: BoxConvention = _PIXELS


def _class_name(names: dict[Any, str], number: Any) -> str:
    if not names.get(number):
        raise PoliaError(f"class {number!r:.40} has no name")
    return names[number]


def refuse_folder_of_labels(folder: Path) -> None:
    """The datasets library would read its images as rows with no question, or its labels as lines of text."""
    if any(next(folder.glob(f"{depth}*.{kind}"), None) for depth in ("", "*/") for kind in _ROW_FILES):
        return
    for pattern in ("data.yaml", "*/_annotations.coco.json", "annotations/instances_*.json"):
        if found := min(folder.glob(pattern), default=None):
            raise PoliaError(f"{folder} holds a detection set: give its file, such as {found}")
    if any((folder / name).is_file() for name in ("classes.txt", "obj.names")):
        raise PoliaError(f"{folder} holds YOLO labels: write a data.yaml with 'train' (the images' folder) and 'names'")


def is_coco(content: object) -> bool:
    return isinstance(content, dict) and all(
        isinstance(content.get(name), list) for name in ("images", "annotations", "categories")
    )


def read_coco(path: Path, content: dict[str, Any], root: Path | None) -> LabelSet:
    def read(entry: Any) -> Labelled:
        x, y, width, height = map(float, entry["bbox"])
        label = _class_name(names, entry["category_id"])
        return Labelled(label, (x, y, x + width, y + height), bool(entry.get("iscrowd")))

    try:
        names = {
            category["id"]: "" if category["name"] is None else str(category["name"])
            for category in content["categories"]
        }
        files = [image["file_name"].replace("\\", "/") for image in content["images"]]
        split = path.stem.rpartition("_")[2]  # instances_train2017.json is for the images in train2017
        homes = [base / inner for base in (path.parent, path.parent / "..") for inner in ("", split, f"images/{split}")]
        homes += [path.parent / "images", path.parent / "../images"]
        # Label Studio writes the paths of its own server, and exports the files side by side.
        bare = [name.rpartition("/")[2] for name in files]
        spellings = [files, bare] if len({*bare}) == len(bare) else [files]
        places = [(home, own) for own in spellings for home in ([root] if root else homes)]
        root, files = next((x for x in places if any((x[0] / name).is_file() for name in x[1][:20])), places[0])
        photographs = {
            image["id"]: Photograph(root / name, f"image {name}", _size(image.get("width"), image.get("height")))
            for image, name in zip(content["images"], files, strict=True)
        }
        if len(photographs) < len(files) or len(names) < len(content["categories"]):
            raise PoliaError(f"{path}: two images, or two categories, have the same id")
        for number, entry in enumerate(content["annotations"], 1):
            name = f"annotation {entry.get('id', number)}"
            if entry["image_id"] not in photographs:
                raise PoliaError(f"{path}: {name} is for image {entry['image_id']!r:.40}, which is not in 'images'")
            photographs[entry["image_id"]].add(name, read, entry)
    except PoliaError:
        raise
    except _FAULTS as error:
        raise PoliaError(f"{path} is not a COCO file: an image, category or annotation is wrong ({error!r})") from None
    return LabelSet(list(photographs.values()))


def _size(width: Any, height: Any) -> Size | None:
    size = round(float(width or 0)), round(float(height or 0))
    return size if all(size) else None  # some tools write 0


def voc_files(folder: Path, split: str | None) -> dict[str, Path]:
    """The folder's own annotations, or its split's, by their paths less the suffix. Empty if it is no VOC folder."""
    for home in (folder / (split or "train"), folder):
        found = (_by_stem(home / name, (".xml",), bool(name)) for name in ("Annotations", "annotations", ""))
        if not (files := next(filter(None, found), None)):
            continue
        lists = {path.stem: path for path in _listed(home / "ImageSets" / "Main", (".txt",))}
        if listing := lists.get(split or "train"):
            return {name: files.get(name, home / "Annotations" / f"{name}.xml") for name in _paths_in(listing)}
        # Without a split, several lists would put test images among the training ones.
        if home == folder and (split or len(lists) > 1):
            known = ", ".join(sorted(lists, key=lambda name: "_" in name)[:5]) or "none"  # cat_val is one class's list
            raise PoliaError(
                f"{folder} has no split {split or 'train'}: no folder of that name, and its lists in ImageSets/Main "
                f"are {known}; name one after a colon"
            )
        return files
    return {}


def _listed(folder: Path, suffixes: Iterable[str], nested: bool = False) -> list[Path]:
    files = folder.glob("**/*" if nested else "*")
    return sorted(x for x in files if x.suffix.lower() in suffixes and not x.name.startswith("."))


def _by_stem(folder: Path, suffixes: Iterable[str], nested: bool) -> dict[str, Path]:
    return {x.relative_to(folder).with_suffix("").as_posix(): x for x in _listed(folder, suffixes, nested)}


def _paths_in(listing: Path) -> list[str]:
    return list(filter(None, map(str.strip, read_text(listing).replace("\\", "/").split("\n"))))


def read_voc(files: dict[str, Path], root: Path | None) -> LabelSet:
    def read(entry: Any) -> Labelled:
        left, top, right, bottom = (float(entry.findtext(f"bndbox/{x}")) for x in ("xmin", "ymin", "xmax", "ymax"))
        return Labelled(entry.findtext("name"), (left, top, right, bottom))

    home, nested = next(path.parents[name.count("/")] for name, path in files.items()), "/" in "".join(files)
    homes = [root] if root else [home, *(home / ".." / name for name in ("JPEGImages", "images", ""))]
    folder = next((own for own in homes if _listed(own, IMAGE_SUFFIXES, nested)), homes[0])
    images, photographs = _listed(folder, IMAGE_SUFFIXES, nested), []
    by_name = {image.relative_to(folder).as_posix(): image for image in images}
    by_name = {name.rpartition(".")[0]: image for name, image in by_name.items()} | by_name
    for name, path in files.items():
        photograph = Photograph(by_name.get(name, folder / f"{name}.jpg"), f"{name}{path.suffix}")
        try:
            tree = ElementTree.parse(path).getroot()
            if tree.tag != "annotation":
                raise ValueError("it has no <annotation>")
            photograph.size = _size(tree.findtext("size/width"), tree.findtext("size/height"))
            # The name inside goes stale when files are renamed, so it decides only where the stem does not.
            named = by_name.get((tree.findtext("filename") or "").strip())
            if named and (named.stem == name or (name not in by_name and named.stem not in files)):
                photograph.image = named
            for number, entry in enumerate(tree.findall("object"), 1):
                photograph.add(f"object {number}", read, entry)
        except (OSError, ElementTree.ParseError, *_FAULTS) as error:
            photograph.fault = f"it cannot be read as Pascal VOC: {error}"
        photographs.append(photograph)
    if folder == home and (left_out := len({*images} - {x.image for x in photographs})):
        logger.warning("%s: %d images have no annotation file, and are left out.", home, left_out)
    return LabelSet(photographs)


def read_yolo(path: Path, split: str | None, root: Path | None) -> LabelSet:
    def read(line: str) -> Labelled:
        number, *numbers = map(float, line.split())
        label = _class_name(names, int(number) if number.is_integer() else number)
        if len(numbers) == 4 or "kpt_shape" in settings:
            x, y, width, height = numbers[:4]
            return Labelled(label, BoxConvention("cxcywh").corners((x, y, width, height), (1, 1)))
        xs, ys = zip(*zip(numbers[::2], numbers[1::2], strict=True), strict=True)  # a polygon, or a rotated box
        return Labelled(label, (min(xs), min(ys), max(xs), max(ys)))

    with parsing_yaml(path):
        settings = yaml.load(read_text(path), yaml.BaseLoader)  # all text, or a class called "no" would be False
    names = _yolo_classes(path, settings)
    if not (entries := settings.get(split := split or "train")):
        known = ", ".join(
            name for name in settings if settings[name] and name.lower().startswith(("train", "val", "test"))
        )
        raise PoliaError(f"{path} has no split {split} (it has: {known or 'none'}); give one as {path.name}:val")
    bases = [root] if root else [path.parent / (settings.get("path") or ""), path.parent]
    photographs, unlabelled = [], 0
    for image in (x for entry in ([entries] if isinstance(entries, str) else entries) for x in _images(entry, bases)):
        before, found, after = image.absolute().as_posix().rpartition("/images/")
        labels = Path(f"{before}/labels/{after}" if found else after).with_suffix(".txt")
        labels = labels if labels.is_file() else image.with_suffix(".txt")
        photographs.append(Photograph(image, labels.name))
        unlabelled += not labels.is_file()
        for number, line in enumerate(read_text(labels).split("\n") if labels.is_file() else (), 1):  # or a background
            if line.strip():
                photographs[-1].add(f"line {number}", read, line, _FRACTIONS)
    if unlabelled == len(photographs):
        raise PoliaError(f"{path}: no image of {split} has labels, in a 'labels' folder beside 'images' or next to it")
    if unlabelled:
        logger.warning("%s: %d of %d images have no label file, so no objects.", path, unlabelled, len(photographs))
    return LabelSet(photographs, _FRACTIONS)


def _yolo_classes(path: Path, settings: Any) -> dict[int, str]:
    try:
        listed = dict(enumerate(settings["names"])) if isinstance(settings["names"], list) else settings["names"]
        names = {int(number): name.strip() for number, name in listed.items()}
    except _FAULTS:
        raise PoliaError(f"{path} is not a YOLO data file: it must be YAML with the classes under 'names'") from None
    if settings.get("nc", str(len(names))) != str(len(names)):  # a missing comma would shift every later class
        raise PoliaError(f"{path}: 'nc' is {settings['nc']!s:.40}, but 'names' has {len(names)}")
    return names


def _images(entry: str, bases: list[Path]) -> list[Path]:
    entry = str(entry).replace("\\", "/")
    # Roboflow writes ../train/images for a folder that lies beside the file.
    places = [base / name for name in (entry, entry.removeprefix("../")) for base in bases]
    if (place := next(filter(Path.exists, places), None)) is None:
        raise PoliaError(f"{places[0]} does not exist; --image_root says where a YOLO file's paths start")
    if place.is_dir():
        return _listed(place, IMAGE_SUFFIXES, nested=True)
    # CVAT starts each line with data/, a folder that its export lacks.
    has_data = (place.parent / "data").exists()
    return [place.parent / (name if has_data else name.removeprefix("data/")) for name in _paths_in(place)]
