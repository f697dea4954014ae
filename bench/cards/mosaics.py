"""Mosaics of photographs, in which a card is too small to read and its crop is not."""

import random
from collections import Counter

from PIL import Image, ImageDraw

from polia import load_rows
from polia.data.images import load_image
from vzero.teacher import AFTER_CROP, BEFORE_CROP
from vzero.views import evidence_region

QUESTION = "Which playing card is in the red frame: nine, ten, jack, queen, king or ace? Answer with one word."
_GRID, _CELL, _FRAME = 3, 400, 12


def single_cards(source):
    """The photographs with exactly one card, shuffled."""
    rows = list(load_rows(source, questions=["locate"]))
    counts = Counter(row.images[0] for row in rows for _ in row.boxes)
    cards = [row for row in rows if counts[row.images[0]] == 1]
    return random.Random(0).sample(cards, len(cards))


def mosaic_rows(cards, repeats=1):
    """Each photograph is the framed one in turn. `category` names it, since its rows are not independent."""
    rng, rows = random.Random(0), []
    for asked in cards * repeats:
        image, place = Image.new("RGB", (_GRID * _CELL,) * 2), rng.randrange(_GRID**2)
        for cell, card in enumerate(rng.choices([card for card in cards if card is not asked], k=_GRID**2)):
            photograph, corner = load_image((asked if cell == place else card).images[0]), divmod(cell, _GRID)
            image.paste(photograph.resize((_CELL, _CELL)), [_CELL * x for x in corner])
            if cell == place:
                box = [_CELL * (corner[i % 2] + x / photograph.size[i % 2]) for i, x in enumerate(asked.boxes[0])]
        frame = [x + (_FRAME if i > 1 else -_FRAME) for i, x in enumerate(box)]
        ImageDraw.Draw(image).rectangle(frame, outline="red", width=_FRAME)
        truth = {"answer": asked.labels[0], "boxes": [box], "category": asked.images[0].name}
        rows.append({"image": image, "question": QUESTION} | truth)
    return rows


def with_crop(row):
    """The row as the teacher sees it, and learns it."""
    crop = row["image"].crop(evidence_region(row["boxes"], row["image"].size))
    text = f"<image>{QUESTION}{BEFORE_CROP}<image>{AFTER_CROP}"
    return row | {"image": [row["image"], crop], "question": text, "completion": row["answer"]}
