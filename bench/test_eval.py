"""A whole evaluation, from a model's name to its answers, against transformers' batched `generate` on the same rows."""

import json
from itertools import count
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from bench.conftest import DEVICE
from polia import EvalConfig, evaluate, load_rows
from polia.demo import run as demo
from polia.demo.harness import save_held_out
from polia.demo.model import make_model
from polia.demo.scenes import make_rows
from polia.models.loading import config_and_processor
from polia.models.prompts import VZERO_PROMPT, PromptEncoder, PromptSettings
from polia.models.vocabulary import excluded_ids
from tests import tiny

BATCH, TOKENS, PIXELS = 16, 32, 262_144


def _saved(folder, parts):
    for part in parts:
        part.save_pretrained(folder / "model")
    return folder / "model"


def smolvlm(_):
    return "HuggingFaceTB/SmolVLM-256M-Instruct", Path(__file__).parents[1] / "examples" / "photos.jsonl"


def many_small_images(folder):
    torch.manual_seed(0)
    save_held_out(make_rows(1000, "bench"), folder, folder / "model")
    return _saved(folder, make_model(demo._WORDS)), folder / "held-out.jsonl"


def large_images(folder):
    for index in range(32):
        tiny.noise(400 + index, 300).resize((4032, 3024)).save(folder / f"{index}.jpg")
    rows = (json.dumps({"image": f"{index}.jpg", "question": "What?", "answer": "a"}) for index in range(32))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    return _saved(folder, tiny.make_model("qwen3_vl")), folder / "rows.jsonl"


@pytest.fixture(
    scope="module", params=[pytest.param(smolvlm, marks=pytest.mark.download), many_small_images, large_images]
)
def case(request, tmp_path_factory):
    return request.param.__name__, *request.param(tmp_path_factory.mktemp("case")), {}


def with_generate(name, data):
    """It neither checks the rows first, nor scores or saves anything."""
    config, processor = config_and_processor(name)
    PromptEncoder(processor, config, PromptSettings(max_pixels=PIXELS), VZERO_PROMPT)  # sets the processor's sizes
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    model, rows = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(DEVICE), list(load_rows(data))
    options = {"max_new_tokens": TOKENS, "do_sample": False, "suppress_tokens": list(excluded_ids(model, processor))}
    outputs = []
    for batch in (rows[start : start + BATCH] for start in range(0, len(rows), BATCH)):
        chats = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row.question}]}] for row in batch
        ]
        texts = [processor.apply_chat_template(chat, add_generation_prompt=True) for chat in chats]
        images = [[Image.open(row.images[0]).convert("RGB")] for row in batch]
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
        written = model.generate(**inputs.to(DEVICE, dtype), **options)[:, inputs["input_ids"].shape[1] :]
        outputs += processor.batch_decode(written, skip_special_tokens=True)
    return outputs


@pytest.mark.parametrize("row", ["polia", "generate"])
def test_eval(case, row, measure, tmp_path):
    title, name, data, results = case
    folders = (tmp_path / str(number) for number in count())

    def with_polia():
        settings = {"prompt": "vzero", "max_pixels": PIXELS, "max_completion_length": TOKENS, "batch_size": BATCH}
        evaluate(name, data, EvalConfig(str(folder := next(folders)), rollout="transformers", **settings))
        return [json.loads(line)["output"] for line in (folder / data.stem / "predictions.jsonl").open()]

    outputs = measure(f"eval, {title}", with_polia if row == "polia" else lambda: with_generate(name, data), 1)
    # Rounding may send a few rows another way, and only one side keeps control tokens in its text.
    same = [own[:8] == other[:8] for own, other in zip(outputs, results.setdefault("first", outputs), strict=True)]
    assert sum(same) >= 0.8 * len(same)
