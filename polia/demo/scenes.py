"""Generated scenes of coloured shapes, with counting and spatial questions and their true boxes."""

import random
from typing import Any

from PIL import Image, ImageDraw

SIDE = 40  # pixels
STEP = 2  # every edge lies on a multiple of this
COLOURS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
_CELL = 20
_SIZES = (12, 16)

Box = list[int]


def make_rows(count: int, seed: str) -> list[dict[str, Any]]:
    rng = random.Random(seed)
    return [rng.choice((_counting, _relation))(rng) for _ in range(count)]


def loosen(rows: list[dict[str, Any]], seed: str) -> list[dict[str, Any]]:
    """Rows that teach the format and roughly where to look: boxes are drawn loosely, and answers guessed."""
    rng = random.Random(seed)
    return [_demonstration(row, rng) for row in rows]


def with_stray_boxes(rows: list[dict[str, Any]], share: float, seed: str) -> list[dict[str, Any]]:
    """This `share` of the rows get one or two more boxes, each around any quarter's place."""
    rng = random.Random(seed)

    def strays() -> list[Box]:
        count = rng.randint(1, 2) * (rng.random() < share)
        return [_loose(_place(rng.randrange(4), rng), rng) for _ in range(count)]

    return [row | {"boxes": row["boxes"] + strays()} for row in rows]


def _demonstration(row: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    guess = rng.choice(("yes", "no") if row["answer"] in ("yes", "no") else ("1", "2", "3"))
    return row | {"answer": guess, "boxes": [_loose(box, rng) for box in row["boxes"]]}


def _loose(box: Box, rng: random.Random) -> Box:
    return [
        min(max(edge + outward * STEP * rng.choice((0, 1, 1)), 0), SIDE)
        for edge, outward in zip(box, (-1, -1, 1, 1), strict=True)
    ]


def _counting(rng: random.Random) -> dict[str, Any]:
    colour, *others = rng.sample(list(COLOURS), len(COLOURS))
    count = rng.randint(1, 3)
    # Every quarter is filled, or the model could settle for boxing whatever is there.
    colours = [colour] * count + rng.choices(others, k=4 - count)
    image, boxes = _draw(colours, rng.sample(range(4), len(colours)), rng)
    in_reading_order = sorted(boxes[:count], key=lambda box: (box[1] // _CELL, box[0]))
    question = f"How many shapes are {colour}?"
    return {"image": image, "question": question, "answer": str(count), "boxes": in_reading_order}


def _relation(rng: random.Random) -> dict[str, Any]:
    first, second, third = rng.sample(list(COLOURS), len(COLOURS))
    relation, axis, bit = rng.choice((("left of", 0, 1), ("above", 1, 2)))
    cell = rng.randrange(4)
    cells = [cell, rng.choice((cell ^ bit, cell ^ 3))]  # the second lies in the other column, or row
    cells += rng.sample([free for free in range(4) if free not in cells], rng.randint(0, 1))
    image, boxes = _draw([first, second, third][: len(cells)], cells, rng)
    question = f"Is the {first} shape {relation} the {second} one?"
    answer = "yes" if boxes[0][axis] < boxes[1][axis] else "no"
    return {"image": image, "question": question, "answer": answer, "boxes": boxes[:2]}


def _draw(colours: list[str], cells: list[int], rng: random.Random) -> tuple[Image.Image, list[Box]]:
    """One shape of each colour, somewhere in its quarter of the image."""
    image = Image.new("RGB", (SIDE, SIDE))
    canvas = ImageDraw.Draw(image)
    boxes = []
    for colour, cell in zip(colours, cells, strict=True):
        boxes.append(box := _place(cell, rng))
        canvas.rectangle((box[0], box[1], box[2] - 1, box[3] - 1), fill=COLOURS[colour])
    return image, boxes


def _place(cell: int, rng: random.Random) -> Box:
    width, height = rng.choices(_SIZES, k=2)
    x = cell % 2 * _CELL + rng.randrange(STEP, _CELL - width, 2 * STEP)
    y = cell // 2 * _CELL + rng.randrange(STEP, _CELL - height, 2 * STEP)
    return [x, y, x + width, y + height]
