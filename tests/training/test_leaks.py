"""What must not get out of a run, and what must not get into its training."""

import base64
import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from polia.report.samples import read_snapshots
from tests import tiny
from tests.pages import Page
from tests.trainers import ROWS, make_trainer

TOKEN, QUESTION, ANSWER = "hf_plantedToken", "A planted question?", "a planted answer"


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_no_file_of_a_run_holds_a_secret_or_training_data(tmp_path, lora_rank):
    rows, run = [row | {"question": QUESTION, "answer": ANSWER} for row in ROWS], tmp_path / "my run"
    make_trainer(run, rows=rows, eval_rows=rows, hub_token=TOKEN, lora_rank=lora_rank).train()
    pictures = [picture.base64 for group in read_snapshots(run)[0][1] for picture in group.pictures]
    planted = [text.encode() for text in (TOKEN, QUESTION, ANSWER, *pictures)] + list(map(base64.b64decode, pictures))
    contents = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    assert pictures and len(contents) > 15 and not any(secret in content for secret in planted for content in contents)
    (link,) = Page(run / "_report.html").values("a", "href")
    assert QUESTION in Page(run / unquote(link.partition("#")[0])).text


def test_a_new_run_keeps_the_samples_of_one_that_had_its_name(tmp_path):
    make_trainer(tmp_path / "run", max_steps=2).train()
    (tmp_path / "run").rename(tmp_path / "first")
    make_trainer(tmp_path / "run", max_steps=1).train()
    assert list(read_snapshots(tmp_path / "run")[0]) == [1]
    assert len(list(tmp_path.glob("run.samples/superseded-*/step-*.json"))) == 2


def test_push_to_hub_leaves_what_was_set_aside(tmp_path, monkeypatch):
    uploaded = set()

    def upload_folder(_, folder_path, ignore_patterns=None, **__):
        files = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()]
        uploaded.update(filter_repo_objects(files, ignore_patterns=ignore_patterns))

    monkeypatch.setattr(HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="me/model"))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    make_trainer(tmp_path, max_steps=3, save_steps=1).train()
    (trainer := make_trainer(tmp_path, max_steps=2)).train(str(tmp_path / "checkpoint-1"))
    trainer.push_to_hub(tags=["mine"])
    assert list(tmp_path.glob("superseded-*/*/optimizer.pt")) and "mine" in (tmp_path / "README.md").read_text()
    assert {"model.safetensors", "README.md"} <= uploaded and not any("/" in name for name in uploaded)


def test_copies_of_a_photograph_stay_on_one_side(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    rows = []
    for index in range(40):
        tiny.noise(30 + index, 30).save(path := tmp_path / f"{index}.png")
        copies = (
            path,
            shutil.copy(path, tmp_path / f"copy of {index}.png"),
            tmp_path / "link" / path.name,
            path.read_bytes(),
        )
        rows += [{"image": image, "question": str(index), "answer": "1"} for image in copies]
    trainer = make_trainer(tmp_path / "run", rows=rows, eval_share=0.3)
    trained, held = ({row.question for row in part} for part in (trainer.train_dataset, trainer.eval_dataset))
    assert trained and held and not trained & held


def test_evaluation_rows_that_were_trained_on_are_counted(tmp_path, caplog):
    eval_rows = [ROWS[0], ROWS[3] | {"question": "Another?"}, ROWS[3] | {"image": tiny.noise(33, 33)}]
    make_trainer(tmp_path, eval_rows=eval_rows).train()
    note = "Of 3 evaluation rows, 1 repeat a training row, and 2 show an image that is trained on."
    assert note in caplog.text and note in Page(tmp_path / "_report.html").text
    assert json.loads((tmp_path / "run.json").read_text())["notes"] == [note]
