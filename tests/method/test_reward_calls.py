"""Rewards in the forms that people bring."""

import asyncio
import math
import sys

import pytest

from polia import PoliaError, PoliaTrainer, Row, boxes_reward, format_reward
from polia.method.commands import reward_functions
from polia.method.options import TrainInputs
from polia.method.warmup import demonstration
from polia.rollout.reading import Rollout
from tests import tiny
from tests.trainers import ROWS, TRUE_BOXES, logged, make_trainer

CHAT = {"prompt": [{"role": "user", "content": "<image>Why?"}], "images": [tiny.noise(64, 64)], "boxes": TRUE_BOXES}
CHAT |= {"data_source": "cups", "reward_model": {"ground_truth": 3}, "level": 7}
ONE_STEP = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_steps": 1}


def test_arguments_come_by_name(tmp_path):
    seen = {}

    def by_name(prompts, completions, completion_ids, predicted_boxes, level, **others):
        seen.update(locals())
        return [None, *range(5)]

    async def waiting(completions, solution, **_):
        await asyncio.sleep(0)
        return list(map(float, solution))

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": ground_truth + len(data_source), "length": len(solution_str)}

    def plain(texts, examples):
        return [len(row.boxes) + isinstance(text, str) for text, row in zip(texts, examples, strict=True)]

    trainer = make_trainer(tmp_path, rows=[CHAT], rewards=[by_name, waiting, compute_score, plain], **ONE_STEP)
    trainer.train()
    (group,), line = trainer.sampled, logged(tmp_path)[0]
    assert seen["completions"] == [[{"role": "assistant", "content": rollout.text}] for rollout in group]
    assert seen["completion_ids"] == [rollout.completion.token_ids for rollout in group]
    assert seen["predicted_boxes"] == [rollout.boxes for rollout in group]
    assert 0 < max(edge for boxes in seen["predicted_boxes"] for box in boxes for edge in box) <= 64
    assert seen["prompts"][0][0]["content"][1] == {"type": "text", "text": "Why?"}
    assert (seen["level"], seen["others"]["data_source"]) == ([7] * 6, ["cups"] * 6)
    assert seen["others"]["trainer_state"] is trainer.state
    assert [line[f"reward/{name}"] for name in ("by_name", "waiting", "compute_score", "plain")] == [2, 3, 7, 3]
    assert line["reward"] == pytest.approx(13 + 10 / 6)  # as in TRL, None leaves only that term out
    assert line["logged/compute_score/length"] == pytest.approx(sum(len(x.text) for x in group) / 6)


def test_a_default_and_a_column_are_not_replaced(tmp_path):
    def with_default(completions, worth=4):
        return [worth] * len(completions)

    def with_column(completions, ground_truths):
        return list(map(len, ground_truths))

    rows = [ROWS[0] | {"ground_truths": ["x", "y", "z"]}]
    make_trainer(tmp_path, rows=rows, rewards=[with_default, with_column], **ONE_STEP).train()
    assert [logged(tmp_path)[0][f"reward/with_{name}"] for name in ("default", "column")] == [4, 3]


def test_completions_are_text_where_the_rows_are(tmp_path):
    def same(completions, answer, **_):
        return [float(isinstance(text, str) and own == "1") for text, own in zip(completions, answer, strict=True)]

    make_trainer(tmp_path, rows=ROWS[:1], rewards=[same], **ONE_STEP).train()
    assert logged(tmp_path)[0]["reward"] == 1


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions, gold, **_: [], "takes 'gold', which is no column"),
        (lambda completions, labels: [], "takes 'labels', which is no column"),
        (lambda: [], "takes no arguments"),
        (lambda completions, solution: [], "missing field 'answer'"),
        (boxes_reward, "missing field 'boxes'"),
    ],
)
def test_a_reward_that_cannot_be_served_is_refused_before_the_weights_load(tmp_path, reward, message):
    model, processor = tiny.make_model()
    for part in (model.config, processor):
        part.save_pretrained(tmp_path / "no weights")
    config = make_trainer(tmp_path / "out").args
    with pytest.raises(PoliaError, match=message):
        PoliaTrainer(tmp_path / "no weights", config, [{"question": "?"}] * 4, rewards=[reward])


def test_a_reward_file_imports_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "grading_rules.py").write_text("WORTH = 4\n")
    (tmp_path / "mine.py").write_text("from grading_rules import WORTH\ndef compute_score(**_):\n    return WORTH\n")
    (found,) = reward_functions(TrainInputs("m", ["d"], rewards=[str(tmp_path / "mine.py")]))
    assert found() == 4


def test_the_boxes_reward_matches_one_to_one():
    first, second, near = (0, 0, 10, 10), (20, 20, 30, 30), (0, 0, 10, 8)
    row = Row("?", boxes=(first, second))
    written = [[second, first], [near], [first, first, first], [first, second, (50, 50, 60, 60)], [(0, 0, 10, 4)], []]
    assert boxes_reward(written, [row] * 6) == pytest.approx([1, 1.6 / 3, 2 / 5, 4 / 5, 0, 0])
    assert boxes_reward(written[4:5], [row], match_iou=0.3) == pytest.approx([0.8 / 3])
    empty = Row("?", nothing_to_box=True)
    assert boxes_reward([[], [first], [first]], [empty, empty, Row("?")]) == [1, 0, None]


def test_rows_with_boxes_and_no_answer_train_on_the_boxes_reward(tmp_path):
    rows = [{"image": tiny.noise(64, 64), "question": "Locate every cup.", "boxes": TRUE_BOXES}]
    lines = []
    for match_iou in (0.5, 0.99):
        folder = tmp_path / str(match_iou)
        make_trainer(folder, rows=rows, rewards=[boxes_reward], match_iou=match_iou, **ONE_STEP).train()
        lines.append(logged(folder)[0])
    for name in ("reward", "matched_boxes"):
        assert lines[0][name] > lines[1][name] > 0
    assert not math.isnan(lines[0]["f1"])


@pytest.mark.parametrize(
    ("settings", "whole", "part"),
    [
        ({"instruction": "Use <think> </think>, then <answer> </answer>."}, "<think>a</think><answer>2</answer>", 0.5),
        ({"instruction": r"Use <reason></reason> and \boxed{}."}, r"<reason>a</reason>\boxed{2}", 0),
        ({"instruction": "Put <number> of <kind> in <answer> tags."}, "<answer>2</answer>", 1),
        ({"instruction": None, "system_prompt": "Reply in <answer></answer>."}, "<answer>2</answer>", 1),
        ({"instruction": "Give its bbox_2d, then <answer></answer>."}, "[1, 2, 30, 40]<answer>2</answer>", 0.5),
    ],
)
def test_the_format_reward_and_the_warm_start_follow_the_instruction(settings, whole, part):
    row = Row("?", (tiny.noise(64, 64),), "2", ((4, 4, 30, 30),))
    prompt = tiny.make_encoder(*tiny.make_model(), **settings).encode(row)
    texts = [whole, demonstration(prompt), "<answer>2</answer>"]
    assert format_reward(texts, [row] * 3, [Rollout(prompt, None, text, [], []) for text in texts]) == [1, 1, part]
