"""The model is made to draw a better or a worse box after each step, so the held-out IoU really differs."""

import json

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from polia.models.loading import load_model
from tests.trainers import BOXES, ROWS, logged, make_trainer, saved_start

IOUS = {BOXES[0]: 0.5, BOXES[1]: 0.414, BOXES[2]: 0.378, BOXES[5]: 0}
GOOD, FAIR, POOR, WRONG = IOUS


class Draws(TrainerCallback):
    def __init__(self, boxes):
        self.boxes, self.weights = boxes, {}

    def on_step_end(self, args, state, control, model, processing_class, **_):
        ids = processing_class.tokenizer.convert_tokens_to_ids
        model.lm_head.weight.data[ids(BOXES), 0] = 1.4
        model.lm_head.weight.data[ids(self.boxes[state.global_step - 1]), 0] = 9
        self.weights[state.global_step] = {name: value.clone() for name, value in model.state_dict().items()}


def train(folder, boxes, resume=None, callbacks=(), **settings):
    defaults = {"load_best_model_at_end": True, "metric_for_best_model": "iou", "eval_steps": 1, "eval_on_start": False}
    trainer = make_trainer(folder, eval_rows=ROWS[:1], max_steps=len(boxes), **defaults | settings)
    for callback in (draws := Draws(boxes), *callbacks):
        trainer.add_callback(callback)
    trainer.train(resume)
    return trainer, draws.weights


def names(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("settings", "best", "kept"),
    [
        ({}, 2, [2, 4]),  # no checkpoint is due before the last step
        ({"save_steps": 1}, 2, [1, 2, 3, 4]),
        ({"save_strategy": "best"}, 2, [2]),
        ({"greater_is_better": False}, 4, [4]),
    ],
    ids=str,
)
def test_the_best_model_is_the_one_that_is_saved(tmp_path, settings, best, kept):
    boxes, folder = [FAIR, GOOD, POOR, WRONG], tmp_path / "run"
    _, weights = train(folder, boxes, family="qwen2_5_vl", model=saved_start(tmp_path, "qwen2_5_vl"), **settings)
    scores = [line["eval_iou"] for line in logged(folder) if "eval_iou" in line]
    assert scores == pytest.approx([IOUS[box] for box in boxes], abs=1e-3)
    torch.testing.assert_close(load_model(folder).state_dict(), weights[best], rtol=0, atol=0)
    assert names(folder) == kept


def test_the_newest_and_the_best_checkpoints_are_kept(tmp_path):
    train(tmp_path, [POOR, GOOD, FAIR, WRONG, FAIR], save_steps=1, save_total_limit=3)
    assert names(tmp_path) == [2, 4, 5]
    state = json.loads((tmp_path / "checkpoint-5" / "trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(tmp_path / "checkpoint-2")


def test_the_best_checkpoint_survives_a_move_of_the_folder(tmp_path):
    boxes = [GOOD, POOR, FAIR, WRONG]
    train(tmp_path / "old", boxes[:2], save_steps=1, save_total_limit=2)
    folder = (tmp_path / "old").rename(tmp_path / "new")
    train(folder, boxes, "latest", save_steps=1, save_total_limit=2)
    assert (folder / "model.safetensors").read_bytes() == (folder / "checkpoint-1" / "model.safetensors").read_bytes()


def test_the_best_evaluation_has_a_checkpoint_when_saves_wait_for_a_batchs_end(tmp_path):
    settings = {"save_steps": 1, "gradient_accumulation_steps": 1, "updates_per_batch": 2}
    trainer, _ = train(tmp_path, [GOOD, FAIR, GOOD, POOR], **settings)
    assert [line["step"] for line in logged(tmp_path) if "eval_accuracy" in line] == [2, 4]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")


def test_early_stopping_keeps_its_count_over_a_resume(tmp_path):
    boxes, settings = [FAIR, GOOD, POOR, FAIR, WRONG], {"restore_callback_states_from_checkpoint": True}
    train(tmp_path, boxes[:3], callbacks=[EarlyStoppingCallback(2)], **settings)
    trainer, _ = train(tmp_path, boxes, "latest", callbacks=[EarlyStoppingCallback(2)], **settings)
    assert (trainer.state.global_step, trainer.state.best_global_step) == (4, 2)


def test_a_scheduled_checkpoint_stays_when_it_is_no_longer_the_best(tmp_path):
    train(tmp_path, [POOR, FAIR, GOOD], save_steps=1, eval_strategy="epoch", load_best_model_at_end=False)
    assert names(tmp_path) == [1, 2, 3]


def test_scores_by_another_metric_do_not_count_after_a_resume(tmp_path):
    train(tmp_path, [GOOD])
    trainer, _ = train(tmp_path, [GOOD, POOR, FAIR], "latest", metric_for_best_model="accuracy")
    assert (trainer.state.best_global_step, trainer.state.best_metric) == (2, 0)
