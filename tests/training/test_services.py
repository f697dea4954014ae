"""What users of `transformers.Trainer` count on."""

import inspect
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects

from polia import EvalConfig, PoliaConfig, PoliaTrainer, WarmupConfig, WarmupTrainer, evaluate
from polia.training.trainer import Trainer
from tests import tiny
from tests.trainers import ROWS, boxy_model, length_reward, logged, make_trainer
from vzero import VZeroTrainer


def test_no_private_method_of_trainer_is_overridden():
    for kind in (Trainer, PoliaTrainer, WarmupTrainer, VZeroTrainer):
        assert not [name for name in vars(kind) if name[0] == "_" != name[1] and hasattr(transformers.Trainer, name)]


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []
        for name, _ in inspect.getmembers(transformers.TrainerCallback, inspect.isfunction):
            if name not in ("on_substep_end", "on_prediction_step"):
                setattr(
                    self, name, lambda args, state, *_, name=name, **__: self.seen.append((name, state.global_step))
                )


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_callbacks_rows_and_rates_come_as_in_transformers_own_loop(tmp_path, strategy):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    settings |= dict.fromkeys(("logging_strategy", "eval_strategy", "save_strategy"), strategy)
    settings |= {"logging_steps": 1, "eval_steps": 2, "save_steps": 3, "warmup_steps": 2, "learning_rate": 1e-3}
    settings |= {"use_cpu": True, "disable_tqdm": True, "data_seed": 5, "eval_on_start": strategy == "steps"}
    orders = [], []

    class Line(torch.nn.Linear):
        def forward(self, index, labels):
            orders[0].extend(index.tolist() * self.training)
            return {"loss": self.weight.sum()}

    data, expected = [{"index": index, "labels": 0} for index in range(9)], Events()
    arguments = transformers.TrainingArguments(str(tmp_path / "theirs"), **settings)
    theirs = transformers.Trainer(Line(1, 1), arguments, train_dataset=data, eval_dataset=data, callbacks=[expected])
    theirs.train()

    rows, events = [{"question": str(index), "answer": "1"} for index in range(9)], Events()
    model, processor = tiny.make_model()
    config = WarmupConfig(str(tmp_path / "ours"), max_completion_length=1, **settings)
    ours = WarmupTrainer(model, config, rows, rows, processing_class=processor, callbacks=[events])
    prepare = ours.method.prepare
    ours.method.prepare = lambda prompt, rng: orders[1].append(int(prompt.row.question)) or prepare(prompt, rng)
    assert ours.train().global_step == 6

    assert events.seen == expected.seen and orders[1] == orders[0]
    for own, other in zip(ours.state.log_history, theirs.state.log_history, strict=True):
        assert (own["epoch"], own.get("learning_rate")) == (other["epoch"], other.get("learning_rate"))


def test_an_optimiser_and_a_schedule_of_ones_own_with_clipping(tmp_path):
    model, processor = boxy_model()
    optimizer, before = (
        torch.optim.SGD(model.parameters(), lr=0.5),
        torch.nn.utils.parameters_to_vector(model.parameters()),
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (2 + step))
    config = PoliaConfig(
        str(tmp_path), max_steps=1, max_completion_length=4, max_grad_norm=0.01, rollout="transformers"
    )
    parts = {"rewards": [length_reward], "processing_class": processor, "optimizers": (optimizer, schedule)}
    PoliaTrainer(model, config, ROWS, **parts).train()
    moved = torch.nn.utils.parameters_to_vector(model.parameters()).cpu() - before
    assert moved.norm().item() == pytest.approx(0.25 * 0.01, rel=1e-2) and logged(tmp_path)[0]["grad_norm"] > 0.1


@pytest.mark.parametrize(
    ("strategy", "places"), [("end", []), ("every_save", ["", ""]), ("checkpoint", ["", "last-checkpoint"] * 2)]
)
def test_push_to_hub_uploads_checkpoints_and_then_the_model(tmp_path, monkeypatch, strategy, places):
    uploads = []

    def upload_folder(_, folder_path, path_in_repo=None, ignore_patterns=None, **__):
        files = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()]
        uploads.append((path_in_repo, set(filter_repo_objects(files, ignore_patterns=ignore_patterns))))
        (done := Future()).set_result(None)
        return done

    monkeypatch.setattr(HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="me/model"))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    make_trainer(tmp_path, max_steps=2, save_steps=1, push_to_hub=True, hub_strategy=strategy).train()
    assert [place for place, _ in uploads] == [*places, None]
    for place, files in uploads:
        assert {"model.safetensors", "tokenizer.json"} <= files and ("optimizer.pt" in files) == bool(place)


@pytest.mark.parametrize(("thinking", "accuracy"), [(False, 1), (True, 0)])
def test_training_and_polia_eval_score_alike(tmp_path, thinking, accuracy):
    """Where the template has opened the reasoning, a completion that never closes it has no answer."""
    model, processor = tiny.make_model("qwen3_vl", words=[said := "[0,0,500,500] so the answer is 1"])
    model.get_input_embeddings().weight.data[:, 0] = 60
    model.lm_head.weight.data[processor.tokenizer.convert_tokens_to_ids(said), 0] = 9
    processor.chat_template += "{% if enable_thinking %}<think>\n{% endif %}"
    settings = {"thinking": thinking, "max_completion_length": 1, "rollout": "transformers", "max_pixels": 4096}
    trainer = PoliaTrainer(model, PoliaConfig(str(tmp_path / "run"), **settings), ROWS, processing_class=processor)
    trainer.save_model()
    ours, theirs = (
        trainer.evaluate(ROWS[:1]),
        evaluate(tmp_path / "run", ROWS[:1], EvalConfig(str(tmp_path / "e"), **settings)),
    )
    assert (
        (ours["eval_accuracy"], ours["eval_iou"])
        == (theirs["accuracy"]["mean"], theirs["iou"]["mean"])
        == (accuracy, 0.5)
    )


def test_loading_uses_one_core_per_thread_and_leaves_the_main_threads_alone(tmp_path):
    before, seen, trainer = torch.get_num_threads(), set(), make_trainer(tmp_path, max_steps=2)
    encode, sample = trainer.encoder.encode, trainer.sampler.sample
    trainer.encoder.encode = lambda *given: seen.add(("loading", torch.get_num_threads())) or encode(*given)
    trainer.sampler.sample = lambda *given: seen.add(("sampling", torch.get_num_threads())) or sample(*given)
    torch.set_num_threads(2)
    try:
        trainer.train()
    finally:
        torch.set_num_threads(before)
    assert seen == {("loading", 1), ("sampling", 2)}
