"""One set of labelled photographs, written as COCO, Pascal VOC and YOLO."""

import json
import random

from PIL import Image

CLASSES = ["cup", "no", "tea pot"]


def random_scenes(count, most=3):
    """By file name: the image's size, and its objects' labels and corners."""
    rng, scenes = random.Random(0), {}
    for number in range(count):
        size = rng.randint(80, 200), rng.randint(80, 200)
        corners = [[rng.randrange(side - 30) for side in size] for _ in range(number % (most + 1))]
        objects = [(rng.choice(CLASSES), [x, y, x + rng.randint(5, 30), y + rng.randint(5, 30)]) for x, y in corners]
        scenes[f"{number:03}.png"] = size, objects
    return scenes


def coco(scenes):
    found = [(i, label, box) for i, (_, objects) in enumerate(scenes.values()) for label, box in objects]
    return {
        "images": [
            {"id": i, "file_name": name, "width": size[0], "height": size[1]}
            for i, (name, (size, _)) in enumerate(scenes.items())
        ],
        "categories": [{"id": 7 + i, "name": name} for i, name in enumerate(CLASSES)],
        "annotations": [
            {"id": n, "image_id": i, "category_id": 7 + CLASSES.index(label), "bbox": [x, y, right - x, bottom - y]}
            for n, (i, label, (x, y, right, bottom)) in enumerate(found, 1)
        ],
    }


def voc(name, size, objects):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    listed = "".join(f"<object><name>{label}</name>{box.format(*corners)}</object>\n" for label, corners in objects)
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation><filename>{name}</filename>{sides}\n{listed}</annotation>\n"


def yolo(size, objects):
    def line(label, x, y, right, bottom):
        numbers = (x + right) / 2, (y + bottom) / 2, right - x, bottom - y
        return " ".join([str(CLASSES.index(label)), *(f"{n / size[i % 2]:.6f}" for i, n in enumerate(numbers))])

    return "".join(f"{line(label, *box)}\n" for label, box in objects)


def write_sets(folder, scenes):
    """Returns each format's source."""
    for name in ("images", "labels", "Annotations"):
        (folder / name).mkdir(parents=True)
    for number, (name, (size, objects)) in enumerate(scenes.items()):
        Image.new("RGB", size, (number % 256, 90, 90)).save(folder / "images" / name)
        (folder / "Annotations" / name).with_suffix(".xml").write_text(voc(name, size, objects))
        (folder / "labels" / name).with_suffix(".txt").write_text(yolo(size, objects))
    (folder / "coco.json").write_text(json.dumps(coco(scenes), indent=1))
    (folder / "data.yaml").write_text(f"train: images\nnames: [{', '.join(CLASSES)}]\n")
    return {"coco": folder / "coco.json", "voc": folder, "yolo": folder / "data.yaml"}
