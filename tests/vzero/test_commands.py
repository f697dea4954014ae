import json

import pytest
from PIL import Image

from polia import PoliaError, load_rows
from polia.evaluation.config import DecodingConfig
from polia.rollout.transformers_backend import TransformersRollout
from polia.settings.parser import parse_settings
from tests import ROOT, tiny
from tests.trainers import logged
from vzero import VZeroConfig, VZeroTrainer
from vzero.cli import main
from vzero.commands import TrainInputs
from vzero.demo import distil, unlabelled_rows, warm_up
from vzero.prepare import propose_boxes

RECIPES = ROOT / "recipes"


@pytest.mark.parametrize(
    ("name", "alpha", "aggregation"), [("paper", 1, "sequence_mean"), ("release", 0.5, "token_mean")]
)
def test_the_recipes(name, alpha, aggregation):
    arguments = ["--recipe", str(RECIPES / f"vzero-{name}.yaml"), "--data", "train.parquet"]
    inputs, config = parse_settings("vzero train", arguments, TrainInputs, VZeroConfig)
    assert (inputs.teacher, config.alpha, config.aggregation, config.thinking) == (
        "Qwen/Qwen3.5-27B",
        alpha,
        aggregation,
        False,
    )
    assert config.per_device_train_batch_size * config.gradient_accumulation_steps * config.updates_per_batch == 32


@pytest.fixture
def grounder(tmp_path):
    """A model that writes one box, whatever it sees. On a very flat image the box is less than a pixel high."""
    model, processor = tiny.make_model("qwen3_vl", words=["bbox: [250, 500, 1200, 540]"])
    model.get_input_embeddings().weight.data[:, 0] = 60
    model.lm_head.weight.data[processor.tokenizer.convert_tokens_to_ids("bbox: [250, 500, 1200, 540]"), 0] = 9
    for part in (model, processor):
        part.save_pretrained(tmp_path / "grounder")
    return tmp_path / "grounder"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "my data").mkdir()
    rows = []
    for index, size in enumerate([(100, 100), (200, 4), (80, 200), (120, 100), (40, 50)]):
        tiny.noise(*size).save(tmp_path / "my data" / f"{index}.png")
        rows.append({"image": f"{index}.png", "question": f"What is {index}?", "id": index})
    rows[3]["boxes"] = [[1, 2, 30, 40]]
    (tmp_path / "my data" / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "my data" / "rows.jsonl"


def test_prepare_then_train(tmp_path, grounder, data):
    shared = ["--model", str(grounder), "--max_completion_length", "2", "--max_pixels", "9000"]
    assert main(["prepare", *shared, "--data", str(data), "--output_dir", str(tmp_path / "ready")]) == 0
    rows = load_rows(tmp_path / "ready" / "train.jsonl")
    expected = {0: (25, 50, 100, 54), 2: (20, 100, 80, 108), 3: (1, 2, 30, 40), 4: (10, 25, 40, 27)}
    assert {row.extra["id"]: row.boxes for row in rows} == {index: (box,) for index, box in expected.items()}
    (failed,) = map(json.loads, (tmp_path / "ready" / "ungrounded.jsonl").read_text().splitlines())
    assert failed["source"] == f"{data}, row 2"
    assert (255, 0, 255) > Image.open(tmp_path / "ready" / "contact-sheet.jpg").getpixel((120, 101)) > (180, 0, 0)

    train = [
        "--teacher",
        "self",
        "--data",
        str(tmp_path / "ready" / "train.jsonl"),
        "--output_dir",
        str(tmp_path / "out"),
    ]
    assert main(["train", *shared, *train]) == 0
    assert "reverse_kl" in logged(tmp_path / "out")[1]
    # What V-Zero chose by itself must not become a later POLIA run's prompt.
    assert json.loads((tmp_path / "out" / "config.json").read_text())["polia"] == {
        "box_frame": "thousandths",
        "max_pixels": 9000,
        "method": "vzero",
    }


def test_prepare_resumes_after_a_stop(tmp_path, grounder, data, monkeypatch):
    def prepare(name, **changes):
        propose_boxes(
            grounder,
            data,
            DecodingConfig(str(tmp_path / name), **{"max_completion_length": 2, "batch_size": 2} | changes),
        )

    prepare("whole")
    generate, asked = TransformersRollout.generate, []

    def stopping_once(self, prompts, *sampling):
        asked.append([prompt.row.extra["id"] for prompt in prompts])
        if len(asked) == 2:
            raise KeyboardInterrupt
        return generate(self, prompts, *sampling)

    monkeypatch.setattr(TransformersRollout, "generate", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        prepare("broken")
    with (tmp_path / "broken" / "progress.jsonl").open("a") as log:
        log.write('{"boxes": [[1, ')
    prepare("broken")
    assert asked == [[0, 1], [2], [2], [4]]
    for name in ("train.jsonl", "ungrounded.jsonl", "progress.jsonl"):
        assert (tmp_path / "broken" / name).read_text() == (tmp_path / "whole" / name).read_text()
    with pytest.raises(PoliaError, match="made with other instruction"):
        prepare("broken", instruction="Point.")


def test_prepare_accounts_for_every_row_and_writes_only_what_trains(tmp_path, grounder, caplog):
    row = {"image": tiny.noise(100, 100), "question": "What?"}
    rows = [
        row | {"width": 640, "height": 480, "answer": ["a", "b"], "thumbnail": b"\x89PNG"},
        row | {"positive_crop": tiny.noise(8, 8)},
        row | {"positive_crop": "gone.png"},
    ]
    config = DecodingConfig(str(tmp_path / "ready"), max_completion_length=2, skip_bad_rows=True)
    propose_boxes(grounder, rows, config)
    assert "JSON cannot hold thumbnail" in caplog.text
    assert "row 3: image gone.png does not exist" in (tmp_path / "ready" / "ungrounded.jsonl").read_text()
    ready = load_rows(tmp_path / "ready" / "train.jsonl")
    assert ready.column(0, "answer") == ["a", "b"]
    trainer = VZeroTrainer(grounder, VZeroConfig(output_dir=str(tmp_path / "out")), ready, teacher="self")
    assert len(trainer.train_dataset) == 2

    tiny.make_model("qwen3_vl", words=["other"], seed=1)[0].save_pretrained(grounder)
    with pytest.raises(PoliaError, match="made with other model"):
        propose_boxes(grounder, rows, config)


def test_prepare_does_not_overwrite_a_file_that_it_did_not_write(grounder, data):
    data = data.rename(data.with_name("train.jsonl"))
    with pytest.raises(PoliaError, match="already holds other files"):
        propose_boxes(grounder, data, DecodingConfig(str(data.parent)))


@pytest.mark.parametrize("command", ["train", "prepare", "demo"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--output_dir" in capsys.readouterr().out


def test_vzero_raises_full_image_accuracy(tmp_path):
    before = warm_up(tmp_path / "warmup", seed=0)
    after = distil(tmp_path / "warmup", tmp_path / "vzero", 0, unlabelled_rows(0, steps=150))
    assert after["eval_accuracy"] > before["eval_accuracy"] + 0.1
