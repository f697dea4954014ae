import random
from collections import UserDict

import pytest
import torch
from transformers import AutoModelForImageTextToText

from polia import PoliaError
from polia.demo.model import make_tokenizer
from tests import reference, tiny
from tests.trainers import logged
from tests.vzero.trainers import ROWS, expected_gradient, make_trainer, talkative
from vzero.views import make_views


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_checkpointing": True, "gate": "token", "gamma": 2.0},
        {"family": "qwen2_5_vl", "alpha": 0.5, "aggregation": "token_mean", "updates_per_batch": 2},
        {"family": "qwen3_vl", "teacher_family": "qwen2_5_vl", "negative": "nearby", "temperature": 0.8},
        {"family": "idefics3", "gate": "off"},
        {"family": "qwen3_vl", "micro_batch_tokens": 32, "loss": "exact", "lora_rank": 2},
        {"family": "qwen2_vl", "mask_truncated": True, "group_size": 6},
        {"loss": "exact", "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1},
        {"family": "qwen3_vl", "loss": "exact", "updates_per_batch": 2, "temperature": 1.3},
    ],
    ids=str,
)
def test_each_steps_gradient_is_the_methods(tmp_path, settings, device):
    trainer = make_trainer(tmp_path, use_cpu=device.type == "cpu", **settings)
    trainer.train()
    weights, updates = trainer.recorder.weights, trainer.args.updates_per_batch
    assert len(weights) == 2
    for step, actual in enumerate(trainer.recorder.gradients):
        if step % updates == 0:
            rng = random.Random(f"views {trainer.args.seed} {step}")
        groups = trainer.sampled[2 * step : 2 * step + 2]
        crops = [make_views(group[0].prompt.row, trainer.args.negative, rng) for group in groups]
        expected = expected_gradient(trainer, groups, crops, current=weights[step], old=weights[step - step % updates])
        assert reference.relative_error(actual, expected) < 1e-5


@pytest.mark.parametrize(("side", "warns"), [(60, True), (30, False)])
def test_evidence_that_fills_the_image_is_pointed_out(tmp_path, caplog, side, warns):
    make_trainer(tmp_path, rows=[{"image": tiny.noise(64, 64), "question": "?", "boxes": [[0, 0, side, side]]}] * 2)
    assert ("In 2 of 2 rows the region around the boxes fills most of the image" in caplog.text) == warns


class Sealed(UserDict):
    def __getitem__(self, name):
        assert name != "answer", "training read an answer"
        return super().__getitem__(name)


def test_training_never_reads_an_answer(tmp_path, device):
    rows = [Sealed(row | {"answer": "7"}) for row in ROWS]
    trainer = make_trainer(tmp_path, rows=rows, use_cpu=device.type == "cpu", bf16=True)
    trainer.train()
    first = logged(tmp_path)[0]
    assert {"evidence_score", "gate_spread", "reverse_kl", "seconds/teacher"} <= first.keys()
    assert not {"accuracy", "iou"} & first.keys()
    with pytest.raises(AssertionError, match="read an answer"):
        trainer.evaluate(rows)


@pytest.mark.parametrize("decay", [None, 0.9])
def test_a_self_teacher_is_frozen_or_a_moving_average(tmp_path, decay):
    trainer = make_trainer(tmp_path, teacher="self", teacher_decay=decay)
    trainer.train()
    start, middle = trainer.recorder.weights
    end = trainer.model.state_dict()
    expected = {name: 0.81 * start[name] + 0.09 * middle[name] + 0.1 * end[name] for name in start} if decay else start
    torch.testing.assert_close(trainer.method.teacher.model.state_dict(), expected, rtol=1e-6, atol=1e-7)


def test_a_resume_restores_the_moving_average(tmp_path):
    settings = {"teacher": "self", "teacher_decay": 0.5, "max_steps": 3, "save_steps": 1}
    whole = make_trainer(tmp_path, **settings)
    whole.train()
    make_trainer(tmp_path, **settings).train(str(tmp_path / "checkpoint-1"))
    saved = AutoModelForImageTextToText.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    with pytest.raises(PoliaError, match="another teacher"):
        make_trainer(tmp_path, max_steps=3).train(str(tmp_path / "checkpoint-1"))


def test_a_word_sampled_letter_by_letter_reaches_the_teacher_as_it_was(tmp_path):
    trainer = make_trainer(tmp_path, max_steps=1)
    read = []
    trainer.method.teacher.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: read.extend(ids[0][0].tolist())
    )
    trainer.train()
    # Random bytes are rarely valid UTF-8, so text could not carry these ids.
    longest = max((one.completion.token_ids for one in trainer.sampled[0]), key=len)[:-1]
    assert trainer.encoder.vocabulary.encode(trainer.encoder.vocabulary.decode(longest)) != longest
    assert sum(read[start : start + len(longest)] == longest for start in range(len(read))) == 2


def test_a_teacher_with_another_tokenizer_is_refused_with_the_reason(tmp_path):
    teacher, processor = talkative("qwen3_5")
    processor.tokenizer = make_tokenizer(["door"])
    with pytest.raises(PoliaError, match=r"same tokenizer; they differ on \d+ tokens, such as .* for the teacher"):
        make_trainer(tmp_path, teacher=teacher, teacher_processor=processor)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": [{"image": tiny.noise(9, 9), "question": "?"}]}, "row 1: missing field 'boxes'"),
        ({"max_prompt_length": 40}, "row 1: the teacher's prompt has"),
        ({"rows": [ROWS[0] | {"negative_crop": tiny.noise(9, 9)}], "negative": "black"}, "negative has no effect"),
        ({"teacher_decay": 0.9}, "needs the teacher to be `self`"),
        ({"gate": "off", "alpha": 0.5}, "alpha has no effect"),
        ({"loss": "exact", "clip_low": 0.1}, "clip_low has no effect"),
        ({"negative": "grey"}, "negative must be one of"),
        ({"family": "qwen3_vl", "thinking": True}, "has no such mode"),
    ],
)
def test_bad_settings_are_refused_before_training(tmp_path, settings, message):
    with pytest.raises(PoliaError, match=message):
        make_trainer(tmp_path, **settings)
