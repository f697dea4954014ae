"""Does a real teacher give a right answer a higher evidence score than a wrong one?

Usage: python -m bench.evidence
"""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

from PIL import Image

from polia import load_rows
from polia.models.loading import config_and_processor, load_model
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.segments import completion_tokens
from polia_kernels import evidence_scores
from vzero import VZeroConfig
from vzero.teacher import Teacher
from vzero.views import make_views

TEACHER = "HuggingFaceTB/SmolVLM-500M-Instruct"
# A right and a wrong answer for each row of examples/details.jsonl; model-labelled.
ANSWERS = [
    ("Blue", "Green"),
    ("White", "Yellow"),
    ("Brown", "Blue"),
    ("Yes", "No"),
    ("Rectangle", "Circle"),
    ("Gloves", "Rings"),
    ("White", "Black"),
    ("Dome", "Triangle"),
    ("Building", "Tree"),
    ("Pink", "Black"),
    ("Green", "Blue"),
    ("Pink", "Grey"),
    ("Spoon", "Biscuit"),
    ("Red", "White"),
    ("Yellow", "Blue"),
    ("Yes", "No"),
    ("Man", "Ship"),
    ("Face", "Horse"),
]


def in_mosaic(rows):
    """The same questions on one picture of all six photographs, in which the model sees each detail far smaller."""
    paths = sorted({row.images[0] for row in rows})
    corners = {path: (index % 3 * 640, index // 3 * 512) for index, path in enumerate(paths)}
    mosaic = Image.new("RGB", (3 * 640, 2 * 512))
    for path, corner in corners.items():
        mosaic.paste(Image.open(path), corner)
    moved = [tuple(edge + corners[row.images[0]][i % 2] for i, edge in enumerate(row.boxes[0])) for row in rows]
    return [replace(row, images=(mosaic,), boxes=(box,)) for row, box in zip(rows, moved, strict=True)]


def compare(teacher, rows):
    """In how many rows the right answer has the higher evidence score, and the higher likelihood under each view."""
    rng, wins, encoder = random.Random(0), Counter(), teacher.encoder
    for row, answers in zip(rows, ANSWERS, strict=True):
        end = encoder.processor.tokenizer.eos_token_id
        completions = [[*encoder.vocabulary.encode(f" {answer}."), end] for answer in answers]
        tree = teacher.prompt(teacher.encoder.encode(row), make_views(row, "downsampled", rng)).followed_by(completions)
        positive, negative = teacher.score([tree]).logprobs
        scores = evidence_scores(positive, negative, completion_tokens(tree.children[:1])[1])
        measures = {"evidence score": scores, "positive view": positive.sum(1), "negative view": negative.sum(1)}
        wins.update({name: int(right > wrong) for name, (right, wrong) in measures.items()})
    return dict(wins)


if __name__ == "__main__":
    config, processor = config_and_processor(TEACHER)
    encoder = PromptEncoder(processor, config, PromptSettings(), VZeroConfig.method_prompt)
    teacher = Teacher(load_model(TEACHER), encoder, ())
    rows = list(load_rows(Path(__file__).parents[1] / "examples" / "details.jsonl"))
    for name, version in (("photographs", rows), ("mosaic", in_mosaic(rows))):
        print(f"{name}, right answer ahead in {len(rows)} rows: {compare(teacher, version)}", flush=True)
