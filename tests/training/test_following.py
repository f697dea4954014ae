"""What a run shows while it goes on."""

import json

import pytest

from polia.training import run
from tests.pages import Page
from tests.trainers import ROWS, logged, make_trainer


def test_a_pipe_gets_lines_and_the_report_refreshes(tmp_path, monkeypatch, capsys):
    def reward(completions, rows):
        seen.append((tmp_path / "_report.html").exists() and Page(tmp_path / "_report.html").text)
        return list(map(len, completions))

    monkeypatch.setattr(run, "_REPORT_SECONDS", 0)
    seen = []
    make_trainer(tmp_path, eval_rows=ROWS, rewards=[reward], max_steps=2, disable_tqdm=False).train()
    out, err = capsys.readouterr()
    assert "step 0, held out: accuracy" in out and "step 2 of 2, 00:00 left: loss" in err
    assert seen[0] is False and "Reward" in seen[1]


def test_a_run_that_fails_in_its_first_step_leaves_its_folder_free(tmp_path):
    with pytest.raises(ZeroDivisionError):
        make_trainer(tmp_path, eval_rows=ROWS, rewards=[lambda completions, rows: 1 / 0]).train()
    assert [line["step"] for line in logged(tmp_path)] == [0]
    make_trainer(tmp_path, eval_rows=ROWS, max_steps=1, per_device_train_batch_size=1).train()
    assert [line["step"] for line in logged(tmp_path) if "eval_iou" in line] == [0, 1]


def test_completions_reach_tensorboard_and_wandb(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "TENSORBOARD_LOGGING_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    trainer = make_trainer(tmp_path / "run", report_to=["tensorboard", "wandb"], log_completions=True, max_steps=1)
    try:
        trainer.train()
    finally:
        wandb.teardown()
    group = trainer.sampled[2]
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/completions*.json")
    assert [row[:2] for row in json.loads(table.read_text())["data"]] == [
        [x.prompt.row.question, x.text] for x in group
    ]
    (event,) = events.EventAccumulator(str(tmp_path)).Reload().Tensors("completions/text_summary")
    text = event.tensor_proto.string_val[0].decode()
    assert event.step == 1 and text.count("[reward ") == len(group) and group[0].prompt.row.question in text
