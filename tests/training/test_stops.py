"""However a run ends, what it has learned is kept, and it says what happened."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch
from transformers import TrainerCallback

from polia import Judge, PoliaError, WarmupConfig, WarmupTrainer
from polia.cli import main
from polia.models.loading import load_model
from polia.run_folder import checkpoints, has_logged_steps
from tests import ROOT, tiny, victim
from tests.judge_server import judge_server
from tests.trainers import ROWS, TRUE_BOXES, length_reward, logged, make_trainer, saved_start


class At(TrainerCallback):
    def __init__(self, step, action, event="on_step_end"):
        def act(args, state, *_, **__):
            if state.global_step == step:
                action()

        setattr(self, event, act)


def steps(folder):
    return [int(path.name.removeprefix("checkpoint-")) for path in checkpoints(folder)]


def state(folder):
    return (folder / "_report.html").read_text().partition("<dt>state</dt><dd>")[2].partition("<")[0]


def mistake():
    raise KeyError("a mistake")


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("action", "raised", "settings"),
    [
        (terminate, SystemExit, {}),
        (terminate, SystemExit, {"enable_jit_checkpoint": True}),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, {}),
        (mistake, KeyError, {}),
    ],
)
def test_a_stop_in_mid_step_saves_the_last_finished_one(tmp_path, caplog, action, raised, settings):
    def noisy_reward(completions, rows):
        scores = victim.noisy_reward(completions, rows)
        if trainer.state.global_step == 2 and stops:
            stops.pop()()
        return scores

    handlers, stops = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)], []
    (trainer := make_trainer(tmp_path / "unbroken", max_steps=4, rewards=[noisy_reward])).train()
    stops.append(action)
    with pytest.raises(raised) as stop:
        (trainer := make_trainer(tmp_path / "run", max_steps=4, rewards=[noisy_reward], **settings)).train()
    said = caplog.text + "".join(getattr(stop.value, "__notes__", ()))
    assert "Stopped after step 2" in said and "--resume_from_checkpoint latest" in said
    assert (steps(tmp_path / "run"), state(tmp_path / "run")) == ([2], "stopped")
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    trainer.train("latest")  # as in a notebook
    assert state(tmp_path / "run") == "finished"
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "unbroken")}) == 1


@pytest.mark.parametrize(("event", "step"), [("on_pre_optimizer_step", 0), ("on_step_end", 1), ("on_log", 2)])
def test_a_signal_waits_until_the_sampled_steps_are_done(tmp_path, event, step):
    trainer = make_trainer(tmp_path, max_steps=4, gradient_accumulation_steps=1, updates_per_batch=2)
    trainer.add_callback(At(step, terminate, event))
    with pytest.raises(SystemExit, match="143"):
        trainer.train()
    assert steps(tmp_path) == [2]


def test_after_an_error_in_mid_batch_every_row_is_still_trained_on(tmp_path):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "updates_per_batch": 2}
    first = make_trainer(tmp_path, **settings)
    first.add_callback(At(1, mistake, "on_step_begin"))
    with pytest.raises(KeyError):
        first.train()
    (second := make_trainer(tmp_path, **settings)).train("True")
    questions = [group[0].prompt.row.question for group in first.sampled[:1] + second.sampled]
    assert sorted(questions) == sorted(row["question"] for row in ROWS)


def test_half_an_optimiser_step_is_never_saved(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=4, save_steps=2)
    trainer.create_optimizer().register_step_post_hook(lambda *_: trainer.state.global_step == 3 and mistake())
    with pytest.raises(KeyError, match=r"To go on from .*checkpoint-2"):
        trainer.train()
    assert steps(tmp_path) == [2]


def test_the_command_saves_on_sigterm_and_exits_with_its_status(tmp_path):
    flags = f"--model {saved_start(tmp_path, 'qwen3_vl')} --data {ROOT}/examples/photos.jsonl --max_pixels 4096"
    flags += f" --output_dir {tmp_path}/run --max_steps 10000 --max_completion_length 2 --rollout transformers"
    with subprocess.Popen([sys.executable, "-m", "polia", "train", *flags.split()], stderr=subprocess.PIPE) as process:
        while process.poll() is None and not has_logged_steps(tmp_path / "run"):
            time.sleep(0.05)
        process.terminate()
        errors = process.communicate()[1].decode()
    assert process.returncode == 143 and "Traceback" not in errors
    assert steps(tmp_path / "run") == [logged(tmp_path / "run")[-1]["step"]]


def test_timed_checkpoints_keep_two_and_leave_the_scheduled_ones(tmp_path):
    make_trainer(tmp_path, max_steps=9, save_steps=4, save_minutes=1e-9).train()
    assert steps(tmp_path) == [4, 6, 7, 8, 9]


def test_with_no_checkpoint_latest_says_that_it_starts_again_and_keeps_the_log(tmp_path, caplog):
    trainer = make_trainer(tmp_path, max_steps=3, save_strategy="no")
    trainer.add_callback(At(2, mistake, "on_step_begin"))
    with pytest.raises(KeyError, match="There is no checkpoint"):
        trainer.train()
    make_trainer(tmp_path, max_steps=3).train("latest")
    assert "starts again" in caplog.text
    assert len(logged(next(tmp_path.glob("superseded-*")))) == 2


def rows_on_disk(folder, count):
    folder.mkdir()
    for index in range(count):
        tiny.noise(64 + index, 64).save(folder / f"{index}.png")
    return [ROWS[0] | {"image": folder / f"{i}.png", "question": f"{i}?", "boxes": TRUE_BOXES} for i in range(count)]


def test_a_failed_evaluation_costs_only_itself(tmp_path, caplog):
    held_out, folder = rows_on_disk(tmp_path / "images", 1), tmp_path / "run"
    trainer = make_trainer(folder, eval_rows=held_out, max_steps=3, eval_steps=1)
    trainer.add_callback(At(2, held_out[0]["image"].unlink))
    trainer.train()
    torch.testing.assert_close(load_model(folder).state_dict(), trainer.model.state_dict())
    assert [line["step"] for line in logged(folder) if "eval_failed" in line] == [2, 3]
    assert "0.png does not exist" in caplog.text and steps(folder) == [3]


def test_the_model_is_saved_before_the_last_evaluation_which_a_resume_makes_up_for(tmp_path):
    def stop():
        assert (tmp_path / "config.json").is_file()
        terminate()

    trainer = make_trainer(tmp_path, eval_rows=ROWS, max_steps=2)
    sample = trainer.sampler.sample
    trainer.sampler.sample = lambda *arguments: stop() if trainer.state.global_step == 2 else sample(*arguments)
    with pytest.raises(SystemExit):
        trainer.train()
    make_trainer(tmp_path, eval_rows=ROWS, max_steps=2).train("latest")
    assert [line["step"] for line in logged(tmp_path) if "eval_iou" in line] == [0, 2]


SPOILERS = {
    "deleted": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "resized": lambda path: tiny.noise(128, 128).save(path),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_an_image_that_goes_bad_is_skipped_and_the_run_resumes_with_its_split(tmp_path, spoil):
    rows, folder = rows_on_disk(tmp_path / "images", 32), tmp_path / "run"
    settings = {"rows": rows, "eval_share": 0.2, "train_sampling_strategy": "sequential", "group_size": 2}
    first = make_trainer(folder, **settings)
    kept, held_out = ([row.question for row in part] for part in (first.train_dataset, first.eval_dataset))
    first.add_callback(At(1, lambda: spoil(rows[int(kept[-1][:-1])]["image"])))
    with pytest.raises(
        PoliaError, match=rf"row \d+: .*skip_bad_rows\nStopped after step {(done := (len(kept) - 1) // 4)}"
    ):
        first.train()

    spoil(rows[int(held_out[0][:-1])]["image"])
    (second := make_trainer(folder, skip_bad_rows=True, **settings)).train("latest")
    assert [group[0].prompt.row.question for group in second.sampled] == kept[4 * done : -1] + held_out[1:]
    *_, last_step, evaluation, _ = logged(folder)
    assert last_step["skipped_rows"] == evaluation["eval_skipped_rows"] == 1


def test_a_run_whose_images_are_all_gone_does_not_go_on_with_nothing(tmp_path):
    trainer = make_trainer(tmp_path / "run", rows=rows_on_disk(tmp_path / "images", 4), skip_bad_rows=True, max_steps=9)
    trainer.add_callback(At(1, lambda: (tmp_path / "images").rename(tmp_path / "moved")))
    with pytest.raises(PoliaError, match="have all gone bad"):
        trainer.train()


@pytest.mark.parametrize("broken", ["lm_head.weight", "model.visual.patch_embed.proj.weight"])
@pytest.mark.parametrize("step", [3, 4, 5])  # between checkpoints, at one, and the last
def test_a_divergence_between_log_lines_stops_there_and_leaves_the_last_good_checkpoint(tmp_path, step, broken):
    model, processor = tiny.make_model()
    settings = {"max_steps": 5, "logging_steps": 100, "save_steps": 2, "save_total_limit": 1, "use_cpu": True}
    config = WarmupConfig(str(tmp_path), **settings, **tiny.prompt_settings("qwen"))
    spoil = At(step, lambda: model.get_parameter(broken).data.fill_(torch.nan))
    trainer = WarmupTrainer(model, config, ROWS, processing_class=processor, callbacks=[spoil])
    with pytest.raises(PoliaError, match="diverged"):
        trainer.train()
    assert trainer.state.global_step == step and steps(tmp_path) == [2 if step < 5 else 4]
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("status", [401, 503])
def test_a_judge_that_is_gone_saves_and_stops_the_run(tmp_path, monkeypatch, status):
    model, processor = tiny.make_model("qwen3_vl", words=["<answer>1</answer>"])
    model.get_input_embeddings().weight.data[:, 0] = 6
    model.lm_head.weight.data[processor.tokenizer.convert_tokens_to_ids("<answer>1</answer>"), 0] = 9
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "rows.json").write_text(json.dumps([{"question": f"{i}?", "answer": "1"} for i in range(8)]))
    with judge_server(monkeypatch) as server:
        server.reply = lambda _: "1" if len(server.requests) <= 5 else status  # the trial, and two steps
        monkeypatch.setitem(Judge.__init__.__kwdefaults__, "retries", 0)
        flags = f"--model {tmp_path}/model --data {tmp_path}/rows.json --output_dir {tmp_path}/run --rewards judge"
        flags += f" --max_completion_length 1 --rollout transformers --judge_url {server.url} --judge_model m"
        assert main(["train", *flags.split()]) == 2
    assert steps(tmp_path / "run") == [2]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"instruction": "Count."}, "instruction was 'Look.', now 'Count.'"), ({"box_frame": "pixels"}, "box_frame was")],
)
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_resume_may_not_change_what_the_data_means(tmp_path, change, message, lora_rank):
    make_trainer(tmp_path, lora_rank=lora_rank).train()
    with pytest.raises(PoliaError, match=message):
        make_trainer(tmp_path, max_steps=2, lora_rank=lora_rank, **change).train("latest")


def test_a_resume_names_every_other_change(tmp_path, caplog):
    make_trainer(tmp_path, hub_token="hf_secret").train()
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["omega"] == 1
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    make_trainer(tmp_path).train("latest")
    assert "other settings" not in caplog.text
    make_trainer(tmp_path, max_steps=2, omega=0.5, group_size=3, rewards=[length_reward] * 2).train("latest")
    for change in ("omega was 1.0, now 0.5", "group_size was 6, now 3", "rewards was ["):
        assert change in caplog.text and change in (tmp_path / "_report.html").read_text()


@pytest.mark.parametrize(
    "name", ["run.json", "tokenizer.json", "chat_template.jinja", "model-00001-of-00002.safetensors"]
)
@pytest.mark.parametrize("resume", [None, "latest"])
def test_a_users_own_file_is_not_overwritten(tmp_path, name, resume):
    (tmp_path / name).write_text('{"format": 1}')
    with pytest.raises(PoliaError, match=name):
        make_trainer(tmp_path).train(resume)
    assert (tmp_path / name).read_text() == '{"format": 1}'


@contextmanager
def room_for(size):
    """Writes past this size fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("size", [100_000, 450_000])  # too little for the weights, or for the optimiser
def test_a_full_disk_leaves_the_last_checkpoint_and_a_retry_works(tmp_path, size):
    make_trainer(tmp_path, max_steps=1).train()
    before = contents(tmp_path / "checkpoint-1")
    with room_for(size), pytest.raises(PoliaError, match=r"checkpoint-2.* cannot be written: .*File too large"):
        make_trainer(tmp_path, max_steps=3, save_steps=2).train("latest")
    assert contents(tmp_path / "checkpoint-1") == before and not (tmp_path / ".staging").exists()
    assert make_trainer(tmp_path, max_steps=3).train("latest").global_step == 3


def test_a_timed_checkpoint_that_finds_no_room_does_not_end_the_run(tmp_path, caplog):
    trainer, full = make_trainer(tmp_path, max_steps=2, save_minutes=1e-9), room_for(100_000)
    trainer.add_callback(At(1, lambda: full.__exit__(None, None, None), "on_step_begin"))
    full.__enter__()
    trainer.train()
    assert "Training goes on" in caplog.text and steps(tmp_path) == [2]


def test_merge_and_eval_on_a_full_disk_say_one_line_and_lose_nothing(tmp_path, capsys):
    make_trainer(tmp_path / "run", model=saved_start(tmp_path, "qwen3_vl"), lora_rank=2).train()
    merge = f"merge --model {tmp_path}/run --output_dir {tmp_path}/merged".split()
    evaluate = (
        f"eval --model {tmp_path}/merged --data {ROOT}/examples/photos.jsonl --output_dir {tmp_path}/eval".split()
    )
    evaluate += ["--max_completion_length", "2", "--rollout", "transformers"]
    with room_for(100_000):
        assert main(merge) == 2
    assert main(merge) == main(evaluate) == 0
    before = contents(tmp_path / "eval")
    with room_for(1000):
        assert main(evaluate) == 2
    assert contents(tmp_path / "eval") == before
    first, second = (line for line in capsys.readouterr().err.splitlines() if line.startswith("polia:"))
    assert "merged cannot be written" in first and "predictions.jsonl cannot be written: File too large" in second


def test_an_early_score_does_not_beat_a_model_that_could_not_be_scored(tmp_path, caplog):
    held_out, folder = rows_on_disk(tmp_path / "images", 1), tmp_path / "run"
    trainer = make_trainer(folder, eval_rows=held_out, max_steps=3, eval_steps=1, load_best_model_at_end=True)
    trainer.add_callback(At(2, held_out[0]["image"].unlink))
    trainer.train()
    assert (folder / "model.safetensors").read_bytes() == (folder / "checkpoint-3/model.safetensors").read_bytes()
    assert "The last model has no score" in caplog.text


def test_an_epochs_evaluation_that_was_stopped_is_made_up_for(tmp_path):
    trainer = make_trainer(tmp_path, eval_rows=ROWS, eval_strategy="epoch")
    trainer.add_callback(At(1, terminate, "on_epoch_end"))
    with pytest.raises(SystemExit):
        trainer.train()
    make_trainer(tmp_path, eval_rows=ROWS, eval_strategy="epoch").train("latest")
    assert [line["step"] for line in logged(tmp_path) if "eval_iou" in line] == [0, 1]


@pytest.mark.parametrize(("event", "step"), [("on_optimizer_step", 1), ("on_log", 2), ("on_evaluate", 2)])
def test_a_callbacks_error_saves_the_step_that_was_applied(tmp_path, event, step):
    trainer = make_trainer(tmp_path, eval_rows=ROWS, eval_steps=1, max_steps=4)
    trainer.add_callback(At(step, mistake, event))
    with pytest.raises(KeyError):
        trainer.train()
    assert steps(tmp_path) == [2]


def test_a_second_signal_ends_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr("polia.training.stops._PATIENCE_SECONDS", -1)
    trainer = make_trainer(tmp_path, max_steps=4)
    trainer.add_callback(At(2, lambda: [terminate(), terminate(), pytest.fail("it still hangs")], "on_log"))
    with pytest.raises(SystemExit):
        trainer.train()
    assert steps(tmp_path) == [2]


def test_a_forked_worker_does_not_inherit_the_signal_handlers(tmp_path):
    def fork():
        if not (child := os.fork()):
            os._exit(signal.getsignal(signal.SIGTERM) != before)
        statuses.append(os.waitpid(child, 0)[1])

    before, statuses, trainer = signal.getsignal(signal.SIGTERM), [], make_trainer(tmp_path)
    trainer.add_callback(At(1, fork))
    trainer.train()
    assert statuses == [0]
