import json
import re
import shlex
import subprocess
import sys

import pytest
import torch

from polia import PoliaConfig
from polia.cli import main
from polia.method.options import TrainInputs
from polia.settings.parser import parse_settings
from tests import ROOT, tiny
from tests.pages import Page
from tests.trainers import logged

PHOTOS = str(ROOT / "examples" / "photos.jsonl")


def parse(*arguments):
    return parse_settings("train", [str(argument) for argument in arguments], TrainInputs, PoliaConfig)


@pytest.mark.parametrize(("size", "group_size"), [("3b", 16), ("7b", 9)])
def test_the_papers_recipes(size, group_size):
    inputs, config = parse("--recipe", ROOT / "recipes" / f"polia-{size}.yaml")
    assert inputs.model == f"Qwen/Qwen2.5-VL-{size.upper()}-Instruct"
    assert (config.group_size, config.learning_rate, config.max_completion_length) == (group_size, 2e-6, 1500)
    assert (config.min_pixels, config.max_pixels, config.reward_weights) == (3136, 200_704, [1.5, 1.0])


def test_a_recipe_as_people_type_it_and_flags_that_override_it(tmp_path):
    lines = ["model: m", "data: my rows.jsonl", "output-dir: o", "learning_rate: 2e-6  # low", "eval_strategy: no"]
    lines += ["omega: -1", "mask_truncated: yes", "max_pixels:", "group_size: 4", "instruction: '--be brief'"]
    lines += ["max_prompt_length: 25_000", "lr_scheduler_kwargs: {num_cycles: 2}"]
    (tmp_path / "r.yaml").write_text("\ufeff" + "\r\n".join(lines), encoding="utf-8")
    inputs, config = parse("--group_size", 6, "--bf16", "--recipe", tmp_path / "r.yaml")
    assert config.bf16
    assert (inputs.data, config.learning_rate, config.eval_strategy) == (["my rows.jsonl"], 2e-6, "no")
    assert (config.omega, config.mask_truncated, config.group_size, config.instruction) == (-1, True, 6, "--be brief")
    assert (config.max_prompt_length, config.lr_scheduler_kwargs) == (25_000, {"num_cycles": 2})


def test_every_value_in_a_recipe_means_what_was_typed(tmp_path):
    lines = ["---", "model: 007", "data: [-a.csv, 'é b.csv']", "output_dir: o", "", "max_pixels: 12e6", "seed: 010"]
    lines += ["mask_truncated: on", "correct_mismatch: off", "reward_weights: [1, -1e-3]", "report_to: []"]
    lines += ["lr_scheduler_kwargs:", "  min_lr: 2e-7", "  name: '1e3'", "instruction: >-", "  Be: brief", "  # now"]
    (tmp_path / "r.yaml").write_text("\n".join(lines), encoding="utf-8")
    inputs, config = parse("--recipe", tmp_path / "r.yaml")
    assert (inputs.model, inputs.data, config.instruction) == ("007", ["-a.csv", "é b.csv"], "Be: brief # now")
    assert (config.max_pixels, config.seed, config.reward_weights) == (12_000_000, 10, [1, -0.001])
    assert (config.mask_truncated, config.correct_mismatch, config.report_to) == (True, False, [])
    assert config.lr_scheduler_kwargs == {"min_lr": 2e-7, "name": "1e3"}
    inputs, config = parse("--recipe", tmp_path / "r.yaml", "--data", "c.csv", "--correct_mismatch")
    assert (inputs.data, config.correct_mismatch) == (["c.csv"], True)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("omgea: 1", [], "line 1: unknown key omgea; did you mean omega?"),
        ("omega: 1\nomega: 2", [], "line 2: omega is set twice"),
        ("omega: [1", [], "not valid YAML"),
        ("omega: much", [], "line 1: omega must be a number, not 'much'"),
        ("omega: 0,5", [], "omega must be a number, not '0,5'"),
        ("max_steps: 25.000", [], "max_steps must be a whole number"),
        ("Omega: 1", [], "unknown key Omega; did you mean omega?"),
        ("omega: [1, 2]", [], "line 1: omega has a sequence where one value belongs"),
        ("instruction: {brief}", [], "instruction has a mapping where one value belongs"),
        ("box_frame: pixel", [], "box_frame must be one of resized, thousandths"),
        ("omega: 1\n\tseed: 2", [], "at line 2"),
        ("omega: 1", ["--groupsize", "4"], "unknown option --groupsize; did you mean group_size?"),
        ("beta: 0.1", [], "that is TRL's name, and ours is kl_coef"),
        ("omega: 1", ["--num_generations", "4"], "that is TRL's name, and ours is group_size"),
        ("omega: 1", ["--rewards", "length"], "reward length is not one of answer, format"),
        ("omega: 1", ["--rewards", "judge"], "needs judge_url and judge_model"),
        ("omega: 1", ["--data", "gone.jsonl"], "gone.jsonl does not exist"),
        ("omega: 1", [], "cannot be loaded"),
    ],
)
def test_a_mistake_gets_one_line_and_no_traceback(tmp_path, capsys, recipe, flags, message):
    (tmp_path / "r.yaml").write_text(recipe)
    required = ["--model", str(tmp_path), "--data", PHOTOS, "--output_dir", str(tmp_path / "out")]
    assert main(["train", "--recipe", str(tmp_path / "r.yaml"), *required, *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("command", ["train", "warmup", "demo"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--output_dir" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("polia train --help", r"(?s)Model and data:.*Rewards and advantages:.*--loss_type.*--max_steps"),
        ("vzero train --help", "The teacher and the gate:"),
        ("polia eval --help", "--benchmark"),
        ("polia ask --model ./gone --image a.png --question Why", "there is no such folder"),
        ("polia warmup --model m --data gone.jsonl --output_dir o", "gone.jsonl does not exist"),
        ("polia train --lerning_rate 1", "did you mean learning_rate"),
    ],
)
def test_help_and_a_wrong_flag_or_path_load_no_heavy_library(command, expected):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", *command.split()], capture_output=True, text=True
    )
    assert re.search(expected, result.stdout + result.stderr)
    assert not re.search(r"\| +(torch|transformers|datasets|scipy|numpy)$", result.stderr, re.M)


@pytest.fixture
def saved_model(tmp_path):
    for part in tiny.make_model("qwen2_5_vl"):
        part.save_pretrained(tmp_path / "start")
    return tmp_path / "start"


def test_warmup_then_train_with_a_reward_from_a_file(tmp_path, saved_model):
    (tmp_path / "mine.py").write_text("def short(completions, rows):\n    return [-len(c) for c in completions]\n")
    shared = ["--data", PHOTOS, "--max_steps", "2", "--max_completion_length", "6"]
    warm = ["--model", str(saved_model), "--output_dir", str(tmp_path / "warm"), "--max_pixels", "9000"]
    assert main(["warmup", *warm, "--instruction", "Look.", "--system_prompt", "Be brief.", *shared]) == 0
    train = ["--model", str(tmp_path / "warm"), "--output_dir", str(tmp_path / "out"), "--dataloader_num_workers", "1"]
    assert main(["train", *train, "--rewards", "answer", f"{tmp_path}/mine.py:short", *shared]) == 0

    lines = logged(tmp_path / "out")
    assert lines[1]["reward/short"] == lines[1]["reward"] < 0
    assert [line["step"] for line in lines if "eval_iou" in line] == [0, 2]
    saved = json.loads((tmp_path / "out" / "config.json").read_text())["polia"]
    assert (saved["instruction"], saved["max_pixels"], saved["box_frame"]) == ("Look.", 9000, "resized")
    assert saved["system_prompt"] == "Be brief."
    settings = Page(tmp_path / "out" / "_report.html").text
    assert "Be brief." in settings and "dataloader_num_workers" in settings

    assert main(["report", str(tmp_path / "warm"), str(tmp_path / "out"), "--output", str(tmp_path / "both.html")]) == 0
    both = Page(tmp_path / "both.html").text
    assert re.search(r"method\s*warmup\s*polia", both) and "Be brief." not in both and "Held out" in both


def test_the_demo_runs_offline_as_a_program(tmp_path):
    command = [sys.executable, "-m", "polia", *shlex.split("demo --warmup_steps 3 --steps 2")]
    environment = {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert re.search(r"before POLIA +[\d.]+% +[\d.]+%\nafter POLIA +[\d.]+% +[\d.]+%", result.stdout)
    assert len(list(tmp_path.glob("runs/demo-*/*/model.safetensors"))) == 2


def test_info_names_versions_and_fast_paths(capsys):
    assert main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)
    assert lines["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert ("Triton" in lines["losses"]) == torch.cuda.is_available()
