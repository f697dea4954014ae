"""What released versions wrote still opens. Each archive was made by its release, with small random models."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

import vzero.cli
from polia.cli import main
from polia.models.loading import load_model
from polia.report.samples import read_snapshots
from polia.rollout.transformers_backend import TransformersRollout
from polia.run_folder import read_record
from tests import ROOT
from tests.trainers import logged
from tests.vzero import trainers as vzero_trainers

COMMON = "--model model --data rows.jsonl --max_pixels 1024 --instruction Look. --max_completion_length 4"
TRAIN = f"train {COMMON} --group_size 4 --eval_share 0.2 --learning_rate 1e-3 --freeze_vision --save_steps 3"
TRAIN += " --resume_from_checkpoint latest --rollout transformers --use_cpu"
PREPARE = "prepare --model model --data questions.parquet --max_pixels 1024 --max_completion_length 2"


def extract(name, folder):
    with tarfile.open(ROOT / "tests" / "released" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    extract("format-1", tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_run_folder_of_release_0_1_0_resumes(tmp_path):
    extract("run-0.1.0", tmp_path)
    folder = tmp_path / "vzero"
    first = logged(folder)[0]
    trainer = vzero_trainers.make_trainer(folder, "idefics3", teacher="self", teacher_decay=0.5, max_steps=2)
    trainer.train(True)
    student, teacher = (load_model(folder / "checkpoint-1" / name).state_dict() for name in ("", "teacher"))
    torch.testing.assert_close(trainer.recorder.weights, [student], rtol=0, atol=0)
    followed = {name: teacher[name].lerp(value, 0.5) for name, value in trainer.model.state_dict().items()}
    torch.testing.assert_close(trainer.method.teacher.model.state_dict(), followed)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2}
    assert logged(folder)[0] == first


def test_a_run_goes_on_with_the_rows_that_it_would_have_had(format_1):
    before = logged(Path("run"))[:3]
    assert main(f"{TRAIN} --output_dir run --max_steps 7".split()) == 0
    order = [[group.question for group in groups] for groups in read_snapshots(Path("run"))[0].values()]
    assert order == json.loads(Path("order.json").read_text())
    assert logged(Path("run"))[:3] == before
    assert read_record(Path("run"))["settings"]["unmatched_penalty"] == 0  # the default when it began
    assert {int(state["step"]) for state in torch.load("run/checkpoint-7/optimizer.pt")["state"].values()} == {7}


@pytest.mark.parametrize(("flags", "message"), [("--instruction Count.", "instruction was"), ("", "row digest was")])
def test_a_run_is_still_told_from_another(format_1, capsys, flags, message):
    if not flags:
        Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("Row", "Line"))
    assert main(f"{TRAIN} --output_dir run --max_steps 7 {flags}".split()) == 2
    assert message in capsys.readouterr().err


def test_an_adapter_merges_and_resumes(format_1):
    assert main(["merge", "--model", "adapter", "--output_dir", "merged"]) == 0
    torch.testing.assert_close(load_model("merged").state_dict(), load_model("adapter/checkpoint-3").state_dict())
    assert main(f"{TRAIN} --output_dir adapter --max_steps 4 --lora_rank 2".split()) == 0
    assert [line["step"] for line in logged(Path("adapter")) if "loss" in line] == [1, 2, 3, 4]


def test_an_evaluation_opens_and_needs_no_row_answered_again(format_1, monkeypatch):
    shutil.copytree("evaluation", "before")
    monkeypatch.setattr(TransformersRollout, "extend", None)
    assert main(f"eval {COMMON} --output_dir evaluation --rollout transformers".split()) == 0
    now, before = (Path(name, "rows", "predictions.jsonl").read_text() for name in ("evaluation", "before"))
    for own, old in zip(*(map(json.loads, text.splitlines()) for text in (now, before)), strict=True):
        assert own.items() >= old.items()
    assert main(["compare", "before", "evaluation"]) == 0


@pytest.mark.parametrize("lacks", ["nothing", "model weights"])  # 0.1.0 did not record those
def test_a_prepared_folder_is_taken_up_where_it_stopped(format_1, capsys, lacks):
    progress, command = Path("prepared/progress.jsonl"), [*PREPARE.split(), "--output_dir", "prepared"]
    job = json.loads(progress.read_text().splitlines()[0])
    job.pop(lacks, None)
    progress.write_text(json.dumps(job) + '\n{"boxes": [[1, 1, 9, 9]]}\n')
    assert vzero.cli.main(command) == 0
    lines = Path("prepared/train.jsonl").read_text().splitlines()
    assert len(lines) == 4 and json.loads(lines[0])["boxes"] == [[1, 1, 9, 9]]
    assert (
        vzero.cli.main([*command, "--data", "rows.jsonl"])
        == vzero.cli.main([*command, "--model", "run/checkpoint-3"])
        == 2
    )
    errors = capsys.readouterr().err
    assert "other rows" in errors and "other model weights" in errors
