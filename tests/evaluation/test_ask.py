"""`polia ask`, and the same output from nothing but a model's card."""

import json
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import urlopen

import pytest
from huggingface_hub import ModelCard
from PIL import Image

from polia import Asker, Row, WarmupConfig, WarmupTrainer
from polia.cli import main
from tests import tiny
from tests.evaluation.parrot import SAID
from tests.trainers import ROWS, logged, make_trainer

TOKENS = 12


def ask(model, *flags):
    return main(["ask", "--model", str(model), "--question", "Why?", "--max_completion_length", "1", *map(str, flags)])


def test_it_answers_and_draws_in_the_images_own_pixels(parrot, tmp_path, capsys):
    Image.new("RGB", (400, 200)).save(image := tmp_path / "a.png")
    assert ask(parrot, "--image", image, "--draw", tmp_path / "drawn.png") == 0
    assert "  answer: B\n  boxes: [0, 0, 200, 100]\n  reasoning: [0, 0, 500, 500]\n" in capsys.readouterr().out
    assert Image.open(tmp_path / "drawn.png").getbbox() == pytest.approx((0, 0, 200, 100), abs=1)
    reply = Asker(parrot, max_completion_length=1).ask(tiny.noise(60, 80), "Why?")
    assert (reply.answer, reply.boxes, reply.output) == ("B", [(0, 0, 30, 40)], SAID)


def test_it_takes_a_folder(parrot, tmp_path, capsys):
    for name, width in (("a.png", 100), ("b.JPG", 200)):
        tiny.noise(width, 60).save(tmp_path / name)
    (tmp_path / "a.xml").touch()
    assert ask(parrot, "--image", tmp_path, "--json", "--draw", tmp_path / "drawn") == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [(x["image"][-5:], x["boxes"]) for x in lines] == [("a.png", [[0, 0, 50, 30]]), ("b.JPG", [[0, 0, 100, 30]])]
    assert sorted(path.name for path in (tmp_path / "drawn").iterdir()) == ["a.png", "b.JPG"]
    assert ask(parrot, "--image", tmp_path, "--draw", tmp_path) == ask(parrot, "--image", tmp_path / "gone.png") == 2
    assert re.search("would be overwritten.*\n.*gone.png", capsys.readouterr().err)


def test_the_card_has_the_settings_and_scores_and_no_path(tmp_path):
    make_trainer(tmp_path, eval_rows=ROWS, max_steps=1, omega=0.5, instruction="A | `b`").train()
    card = ModelCard.load(tmp_path / "README.md")
    (scores,) = (line for line in logged(tmp_path) if line["step"] == 1 and "eval_iou" in line)
    assert card.data.pipeline_tag == "image-text-to-text" and "| `omega` | `0.5` |" in card.text
    assert f"| IoU | {scores['eval_iou']:.1%} |" in card.text and str(tmp_path) not in card.text


def test_a_model_is_asked_with_the_system_prompt_of_its_rows(tmp_path):
    trainer = make_trainer(tmp_path, rows=[row | {"system": "Use <answer></answer>."} for row in ROWS], max_steps=1)
    trainer.train()
    row = Row("Why?", (tiny.noise(64, 64),))
    system, _ = tiny.make_encoder(trainer.model, trainer.processing_class).turns(row)
    assert system.text == json.loads((tmp_path / "config.json").read_text())["polia"]["system_prompt"]
    assert repr("Use <answer></answer>.") in (tmp_path / "README.md").read_text()


def trained_model(folder, family, wide=False, **settings):
    """Returns the card's blocks of code, and what `polia ask` says to their question."""
    model, processor = tiny.make_model(family, wide=wide)
    # A server holds back bytes that are half a character, so the model is to write whole ones.
    halves = [token for token in range(len(processor.tokenizer)) if "\ufffd" in processor.decode([token])]
    model.lm_head.weight.data[halves] = 0
    options = {"max_steps": 1, "eval_share": 0, "use_cpu": True, "rollout": "transformers"}
    config = WarmupConfig(str(folder / "MODEL"), **options | tiny.prompt_settings(family) | settings)
    WarmupTrainer(model, config, ROWS[:1], processing_class=processor).train()
    tiny.noise(150, 90).save(folder / "photo.jpg")
    reply = Asker(folder / "MODEL", max_completion_length=TOKENS).ask(folder / "photo.jpg", "What is there?")
    card = (folder / "MODEL" / "README.md").read_text().replace("2048", str(TOKENS))
    return re.findall(r"^```\w+\n(.*?)^```", card, re.M | re.S), reply.output


CASES = [
    ("qwen2_5_vl", {"system_prompt": 'Say "why".\nBe brief.'}),
    ("qwen3_vl", {"instruction": None}),
    ("idefics3", {"instruction": ""}),
    ("qwen3_5", {}),
    ("qwen3_5", {"thinking": False}),
]


@pytest.mark.parametrize(("family", "settings"), CASES, ids=str)
def test_the_cards_code_for_transformers_gives_the_same_output(tmp_path, monkeypatch, family, settings):
    (_, code, *_), expected = trained_model(tmp_path, family, **settings)
    monkeypatch.chdir(tmp_path)
    exec(code, {"print": (printed := []).append})
    assert printed == [expected] and len(expected) > 3


@pytest.mark.vllm
@pytest.mark.parametrize(("family", "settings"), CASES[:3:2], ids=str)
def test_the_cards_request_to_a_vllm_server_gives_the_same_output(tmp_path, monkeypatch, family, settings):
    (_, _, serve, code), expected = trained_model(tmp_path, family, wide=True, **settings)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    small = "--dtype float32 --enforce-eager --max-model-len 512 --gpu-memory-utilization 0.1"
    flags = [*shlex.split(serve)[2:], *f"{small} --host {address.replace(':', ' --port ')}".split()]
    # What `vllm serve` starts. That command itself fails where the distribution has another name, as CPU builds do.
    with subprocess.Popen([sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", *flags]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://{address}/health"):
                    break
                time.sleep(1)
            exec(code.replace("localhost:8000", address), {"print": (printed := []).append})
        finally:
            server.terminate()
    assert printed == [expected] and len(expected) > 3
