"""Does a real teacher give a right answer a higher evidence score than a wrong one?

Usage: python -m bench.evidence
"""

import random
from pathlib import Path

from polia import load_rows
from polia.models.loading import config_and_processor, load_model
from polia.models.prompts import PromptEncoder, PromptSettings
from polia.replay.tree import completion_tokens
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

if __name__ == "__main__":
    config, processor = config_and_processor(TEACHER)
    encoder = PromptEncoder(processor, config, PromptSettings(), VZeroConfig.method_prompt)
    teacher, rng, wins = Teacher(load_model(TEACHER), encoder, ()), random.Random(0), 0
    for row, answers in zip(load_rows(Path(__file__).parents[1] / "examples" / "details.jsonl"), ANSWERS, strict=True):
        completions = [
            [*encoder.vocabulary.encode(f" {answer}."), processor.tokenizer.eos_token_id] for answer in answers
        ]
        tree = teacher.tree(row, make_views(row, "downsampled", rng), completions)
        mask = completion_tokens(tree.children[:1])[1]
        right, wrong = evidence_scores(*teacher.score([tree]).logprobs, mask).tolist()
        wins += right > wrong
        print(f"{right:+.3f} {answers[0]:<10}{wrong:+.3f} {answers[1]:<10}{row.question}", flush=True)
    print(f"The right answer scores higher in {wins} of {len(ANSWERS)} rows.")
