"""Finding boxes in completions and the tokens that spell them. It runs on the CPU, once per rollout."""

import random

import pytest

from polia.rollout.interface import Completion
from polia.rollout.reading import read_rollout
from polia.scoring.boxes import find_boxes
from tests import tiny

BOXES = 4
SENTENCE = "The cup stands to the left of the plate, so its handle is what the question is about. "


@pytest.fixture(scope="module")
def encoder():
    return tiny.make_encoder(*tiny.make_model(words=SENTENCE.replace(",", "").replace(".", "").split()))


def completion_text(seed):
    corners = random.Random(seed).sample(range(400), 2 * BOXES)
    boxes = [[x, y, x + 90, y + 60] for x, y in zip(corners[::2], corners[1::2], strict=True)]
    return "<think>" + "".join(f'{SENTENCE}{{"bbox_2d": {box}}} ' for box in boxes) + "</think><answer>2</answer>"


@pytest.mark.parametrize("row", ["boxes in text", "decoding, boxes and spans"])
@pytest.mark.parametrize("rollouts", [32, 4096])
def test_parsing(rollouts, row, encoder, measure):
    prompt, vocabulary = encoder.encode(tiny.mixed_rows()[0]), encoder.vocabulary
    texts = [completion_text(seed) for seed in range(rollouts)]
    completions = [Completion(ids, [0.0] * len(ids), truncated=True) for ids in map(vocabulary.encode, texts)]
    group = f"Parsing: {rollouts:,} rollouts of {sum(len(one.token_ids) for one in completions) // rollouts} tokens"
    if row == "boxes in text":
        found = measure(group, lambda: [find_boxes(text) for text in texts], 5, row=row)
        assert {len(boxes) for boxes in found} == {BOXES}
        return
    last = measure(group, lambda: [read_rollout(prompt, one, vocabulary) for one in completions], 5, row=row)[-1]
    spelled = [vocabulary.decode(last.completion.token_ids[start:stop]) for start, stop in last.spans]
    assert spelled == [texts[-1][box.start : box.stop] for box in find_boxes(texts[-1])]
    assert len(spelled) == BOXES
