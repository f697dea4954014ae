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
from ..files import read_text
from .boxes import BoxConvention
from .cells import MAX_BOXES_PER_ROW
from .images import IMAGE_SUFFIXES, Size
from .rows import Box

logger = logging.getLogger(__name__)

_PIXELS, _FRACTIONS = BoxConvention("xyxy", "pixels"), BoxConvention("xyxy", "1")
_ANY_SIZE = (2**31, 2**31)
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
            if not (found.label and all(map(math.isfinite, found.box))):
                raise ValueError
            size = (1000, 1000) if convention.full_side else self.size or _ANY_SIZE
            fault = (convention.fault((found.box,), size) or "").partition(" as ")[0].partition(", which")[0]
            fault = fault.replace("the 1000 x 1000", "the") if convention.full_side else fault
            self.objects.append(found)
        except _FAULTS:
            fault = "it needs a known class, and four numbers for its box"
        if len(self.objects) > MAX_BOXES_PER_ROW:
            fault = f"the limit is {MAX_BOXES_PER_ROW:,} objects in an image"
        self.fault = self.fault or (f"{name}: {fault}" if fault else None)


class LabelSet(NamedTuple):
    photographs: list[Photograph]
    convention: BoxConvention = _PIXELS


def is_coco(content: object) -> bool:
    return isinstance(content, dict) and all(
        isinstance(content.get(name), list) for name in ("images", "annotations", "categories")
    )


def read_coco(path: Path, content: dict[str, Any], root: Path | None) -> LabelSet:
    def read(entry: Any) -> Labelled:
        x, y, width, height = map(float, entry["bbox"])
        return Labelled(names[entry["category_id"]], (x, y, x + width, y + height), bool(entry.get("iscrowd")))

    try:
        names = {category["id"]: str(category["name"]).strip() for category in content["categories"]}
        files = [image["file_name"].replace("\\", "/") for image in content["images"]]
        split = path.stem.rpartition("_")[2]  # instances_train2017.json is for the images in train2017
        homes = [base / inner for base in (path.parent, path.parent / "..") for inner in ("", split, f"images/{split}")]
        homes += [path.parent / "images", path.parent / "../images"]
        root = root or next((home for home in homes if any((home / name).is_file() for name in files[:20])), homes[0])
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


def voc_files(folder: Path, split: str | None) -> list[Path]:
    """The folder's own annotations, or its split's. Empty if it is no VOC folder."""
    for home in (folder / (split or "train"), folder):
        homes = (home / name for name in ("Annotations", "annotations", ""))
        if not (files := next(filter(None, (_listed(own, (".xml",)) for own in homes)), None)):
            continue
        if (listing := home / "ImageSets" / "Main" / f"{split or 'train'}.txt").is_file():
            return [
                files[0].with_name(f"{line.strip()}.xml") for line in read_text(listing).split("\n") if line.strip()
            ]
        if split and home == folder:
            raise PoliaError(f"{folder} has no split {split}: neither a folder of that name nor {listing}")
        return files
    return []


def _listed(folder: Path, suffixes: Iterable[str]) -> list[Path]:
    return sorted(x for x in folder.glob("*") if x.suffix.lower() in suffixes and not x.name.startswith("."))


def read_voc(files: list[Path], root: Path | None) -> LabelSet:
    def read(entry: Any) -> Labelled:
        left, top, right, bottom = (float(entry.findtext(f"bndbox/{x}")) for x in ("xmin", "ymin", "xmax", "ymax"))
        return Labelled(entry.findtext("name").strip(), (left, top, right, bottom))

    home, photographs = files[0].parent, []
    homes = [root] if root else [home, home / "../JPEGImages", home / "../images"]
    images = next(filter(None, (_listed(own, IMAGE_SUFFIXES) for own in homes)), [])
    by_name = {image.stem: image for image in images} | {image.name: image for image in images}
    for path in files:
        photograph = Photograph(by_name.get(path.stem, homes[0] / f"{path.stem}.jpg"), path.name)
        try:
            tree = ElementTree.parse(path).getroot()
            if tree.tag != "annotation":
                raise ValueError("it has no <annotation>")
            photograph.size = _size(tree.findtext("size/width"), tree.findtext("size/height"))
            # The name inside goes stale when files are renamed, so it decides only where the stem does not.
            if (named := by_name.get((tree.findtext("filename") or "").strip())) and (
                path.stem not in by_name or named.stem == path.stem
            ):
                photograph.image = named
            for number, entry in enumerate(tree.findall("object"), 1):
                photograph.add(f"object {number}", read, entry)
        except (OSError, ElementTree.ParseError, *_FAULTS) as error:
            photograph.fault = f"it cannot be read as Pascal VOC: {error}"
        photographs.append(photograph)
    if images and images[0].parent == home and (left_out := len({*images} - {x.image for x in photographs})):
        logger.warning("%s: %d images have no annotation file, and are left out.", home, left_out)
    return LabelSet(photographs)


def read_yolo(path: Path, split: str | None, root: Path | None) -> LabelSet:
    def read(line: str) -> Labelled:
        label, *numbers = map(float, line.split())
        if len(numbers) == 4 or "kpt_shape" in settings:
            x, y, width, height = numbers[:4]
            return Labelled(names[label], BoxConvention("cxcywh").corners((x, y, width, height), (1, 1)))
        xs, ys = zip(*zip(numbers[::2], numbers[1::2], strict=True), strict=True)  # a polygon, or a rotated box
        return Labelled(names[label], (min(xs), min(ys), max(xs), max(ys)))

    try:
        settings = yaml.load(read_text(path), yaml.BaseLoader)  # all text, or a class called "no" would be False
        listed = settings["names"].items() if isinstance(settings["names"], dict) else enumerate([*settings["names"]])
        names: dict[float, str] = {int(number): name.strip() for number, name in listed}
        entries = settings.get(split := split or "train")
    except PoliaError:
        raise
    except (yaml.YAMLError, *_FAULTS):
        raise PoliaError(f"{path} is not a YOLO data file: it must be YAML with the classes under 'names'") from None
    if not entries:
        raise PoliaError(f"{path} has no split {split}; name one as {path.name}:val")
    bases = [root] if root else [path.parent / (settings.get("path") or ""), path.parent]
    photographs, has_labels = [], False
    for image in (x for entry in ([entries] if isinstance(entries, str) else entries) for x in _images(entry, bases)):
        before, found, after = image.absolute().as_posix().rpartition("/images/")
        labels = Path(f"{before}/labels/{after}" if found else after).with_suffix(".txt")
        labels = labels if labels.is_file() else image.with_suffix(".txt")
        photographs.append(Photograph(image, labels.name))
        has_labels |= labels.is_file()
        for number, line in enumerate(read_text(labels).split("\n") if labels.is_file() else (), 1):  # or a background
            if line.strip():
                photographs[-1].add(f"line {number}", read, line, _FRACTIONS)
    if not has_labels:
        raise PoliaError(f"{path}: no image of {split} has labels, in a 'labels' folder beside 'images' or next to it")
    return LabelSet(photographs, _FRACTIONS)


def _images(entry: str, bases: list[Path]) -> list[Path]:
    entry = str(entry).replace("\\", "/")
    # Roboflow writes ../train/images for a folder that lies beside the file.
    places = [base / name for name in (entry, entry.removeprefix("../")) for base in bases]
    if (place := next(filter(Path.exists, places), None)) is None:
        raise PoliaError(f"{places[0]} does not exist; --image_root says where a YOLO file's paths start")
    if place.is_dir():
        return [image for folder in sorted(place.glob("**/")) for image in _listed(folder, IMAGE_SUFFIXES)]
    return [place.parent / line.strip() for line in read_text(place).split("\n") if line.strip()]
