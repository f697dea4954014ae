import gc
import json
import multiprocessing
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from polia import PoliaConfig, PoliaError, PoliaTrainer, files, run_folder
from polia.demo import scenes
from polia.demo.model import make_model
from polia.demo.run import _WORDS
from polia.report.samples import read_snapshots
from tests import victim
from tests.trainers import ROWS, length_reward, logged, make_trainer


def without_times(folder):
    return [{name: x for name, x in line.items() if "second" not in name} for line in logged(folder) if "loss" in line]


@pytest.mark.parametrize("method", ["polia", "vzero"])
def test_a_run_killed_ten_times_ends_as_an_unbroken_one(tmp_path, method):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.victim"])

    def run(name, **death):
        process = processes.Process(target=victim.train, args=(tmp_path / name, method), kwargs=death)
        process.start()
        process.join()
        assert process.exitcode == (-signal.SIGKILL if death else 0)

    run("unbroken")
    rng, steps, during_a_save = random.Random(0), [0], 0
    for kill in range(10):
        run("killed", **{"seconds": rng.uniform(0, 0.15)} if kill % 2 else {"file_operations": rng.randrange(1, 250)})
        during_a_save += (tmp_path / "killed" / ".staging").exists()
        states = (tmp_path / "killed").glob("checkpoint-*/trainer_state.json")
        steps.append(max((json.loads(path.read_text())["global_step"] for path in states), default=0))
    run("killed")

    assert steps == sorted(steps) and len(set(steps)) > 2 and during_a_save
    last = f"checkpoint-{victim.STEPS}"
    for name in ["model.safetensors", *[f"{last}/teacher/model.safetensors"] * (method == "vzero")]:
        assert (tmp_path / "killed" / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()
    assert without_times(tmp_path / "killed") == without_times(tmp_path / "unbroken")
    killed, unbroken = (read_snapshots(tmp_path / name) for name in ("killed", "unbroken"))
    assert killed == unbroken and len(killed[0]) == 8 and not list(tmp_path.rglob("*.draft"))


def test_a_kill_while_a_checkpoint_is_replaced_leaves_the_old_one(tmp_path, monkeypatch):
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1" / "old").touch()
    (tmp_path / files.STAGING / "checkpoint-1").mkdir(parents=True)
    rename = Path.rename
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "rename", lambda path, to: sys.exit() if to.parent == tmp_path else rename(path, to))
        run_folder.publish(tmp_path / "checkpoint-1")
    run_folder.clear_staging(tmp_path)
    assert (tmp_path / "checkpoint-1" / "old").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 42, now 1"),
        ({"rows": ROWS[::-1]}, "row digest was"),
        ({"rows": [row | {"answer": "9"} for row in ROWS]}, "row digest was"),
        ({"gradient_accumulation_steps": 1}, "prompts per step was 4, now 2"),
    ],
)
def test_another_run_cannot_resume_or_restart_in_a_folder(tmp_path, change, message):
    make_trainer(tmp_path).train()
    with pytest.raises(PoliaError, match=message):
        make_trainer(tmp_path, **change).train("latest")
    for path in [tmp_path / "config.json", *tmp_path.glob("checkpoint-*")]:
        path.rename(path.with_name(f"moved-{path.name}"))
    with pytest.raises(PoliaError, match=message):
        make_trainer(tmp_path, **change).train("latest")


def test_resuming_a_finished_run_trains_no_further(tmp_path):
    settings = {"max_steps": 3, "gradient_accumulation_steps": 1}  # it ends in mid-epoch
    make_trainer(tmp_path, **settings).train("latest")
    finished = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").unlink()
    assert make_trainer(tmp_path, **settings).train("latest").global_step == 3
    assert (tmp_path / "model.safetensors").read_bytes() == finished


def test_after_going_back_latest_follows_the_new_path(tmp_path):
    make_trainer(tmp_path, max_steps=4, save_steps=1).train()
    make_trainer(tmp_path, max_steps=2, save_steps=1, temperature=0.5).train(str(tmp_path / "checkpoint-1"))
    assert make_trainer(tmp_path, max_steps=3, temperature=0.5).train("latest").global_step == 3
    assert sorted(path.name for path in tmp_path.glob("superseded-*/*")) == ["checkpoint-3", "checkpoint-4"]


def test_latest_leaves_a_finished_run_with_no_checkpoint_alone(tmp_path):
    make_trainer(tmp_path, save_strategy="no").train("latest")
    with pytest.raises(PoliaError, match="already holds a run"):
        make_trainer(tmp_path, save_strategy="no").train("latest")


def test_a_resume_may_cut_its_steps_differently(tmp_path):
    unbroken = make_trainer(tmp_path, rows=ROWS * 2, save_steps=1)
    unbroken.train()
    smaller = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "micro_batch_tokens": 50}
    resumed = make_trainer(tmp_path, rows=ROWS * 2, **smaller)
    resumed.train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.recorder.gradients, unbroken.recorder.gradients[1:])


def test_checkpoints_that_cannot_be_resumed_say_why(tmp_path):
    make_trainer(tmp_path, save_only_model=True).train()
    with pytest.raises(PoliaError, match=r"it has no optimizer\.pt"):
        make_trainer(tmp_path).train(True)
    assert json.loads((tmp_path / "run.json").read_text())["format"] == 1
    (tmp_path / "checkpoint-1" / "run.json").write_text('{"format": 2}')
    with pytest.raises(PoliaError, match="from a newer polia"):
        make_trainer(tmp_path).train(True)


def test_two_processes_cannot_train_in_one_folder(tmp_path):
    hold = f"import fcntl; fcntl.lockf(f := open({str(tmp_path / '.lock')!r}, 'w'), fcntl.LOCK_EX); input('held\\n')"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(PoliaError, match="another process is working"):
            make_trainer(tmp_path).train()
        other.communicate(b"\n")


@pytest.mark.parametrize(
    ("phase", "advice"),
    [
        ("rollout", "lower gradient_accumulation_steps"),
        ("reference", "lower micro_batch_tokens"),
        ("update", r"lower micro_batch_tokens \(now 16384\).*gradient_checkpointing"),
        ("optimizer", "set lora_rank"),
    ],
)
def test_running_out_of_memory_names_the_setting(tmp_path, phase, advice, device):
    trainer = make_trainer(tmp_path, use_cpu=device.type == "cpu")

    def allocate(*_):
        if trainer.meter.phase == phase:
            torch.empty(2**50, device=device)

    for model in (trainer.model, trainer.method.reference):
        model.get_input_embeddings().register_forward_pre_hook(allocate)
    trainer.create_optimizer().register_step_pre_hook(allocate)
    with pytest.raises(PoliaError, match=f"out of memory; .*{advice}"):
        trainer.train()


def test_memory_stays_flat_over_200_steps(tmp_path, device):
    usage = []

    class Watcher(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (50, 200):
                gc.collect()
                tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
                held = torch.cuda.memory_allocated() if device.type == "cuda" else sum(one.nbytes for one in tensors)
                usage.append((held, len(tensors), sys.getallocatedblocks()))

    model, processor = make_model(_WORDS)
    settings = {"max_steps": 200, "group_size": 2, "gradient_accumulation_steps": 1, "max_completion_length": 3}
    settings |= {"instruction": "", "logging_steps": 50, "save_strategy": "no", "eval_strategy": "no"}
    config = PoliaConfig(
        str(tmp_path), use_cpu=device.type == "cpu", disable_tqdm=True, rollout="transformers", **settings
    )
    parts = {"rewards": [length_reward], "processing_class": processor, "callbacks": [Watcher()]}
    PoliaTrainer(model, config, scenes.make_rows(20, "memory"), **parts).train()
    (held, tensors, blocks), (held_later, tensors_later, blocks_later) = usage
    assert held_later <= held * 1.001 and tensors_later <= tensors
    assert blocks_later - blocks < 150 * 20
