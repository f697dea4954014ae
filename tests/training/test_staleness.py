"""`max_staleness`, and rewards that start while others are sampled."""

import threading
from collections import Counter
from itertools import islice, repeat

import pytest
import torch

from bench.lengths import LONGEST, polia_writes, real_lengths
from polia import PoliaError
from tests import reference, tiny
from tests.trainers import TRUE_BOXES, expected_gradient, logged, make_trainer
from tests.vzero import trainers as vzero

ROWS = [{"image": tiny.noise(64, 64), "question": f"Row {n}?", "answer": "1", "boxes": TRUE_BOXES} for n in range(13)]
BACK_ENDS = ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]


def stale_trainer(folder, family="qwen3_vl", **settings):
    defaults = {"rows": ROWS, "max_staleness": 2, "max_completion_length": 30, "gradient_accumulation_steps": 1}
    return make_trainer(folder, family, **defaults | settings)


def questions(trainer):
    return [group[0].prompt.row.question for group in trainer.sampled]


def steps_of(folder):
    return [line for line in logged(folder) if "decode_steps" in line]


@pytest.mark.parametrize("rollout", BACK_ENDS)
def test_each_token_is_weighed_by_its_recorded_logprob(tmp_path, rollout):
    trainer = stale_trainer(tmp_path, rollout=rollout, max_steps=4, importance_cap=1.1, learning_rate=3e-3)
    trainer.train()
    weights, steps = trainer.recorder.weights, steps_of(tmp_path)
    for step, actual in enumerate(trainer.recorder.gradients):
        groups = trainer.sampled[2 * step : 2 * step + 2]
        expected = expected_gradient(trainer, groups, current=weights[step], old=weights[step], initial=weights[0])
        assert reference.relative_error(actual, expected) < 1e-5
    assert any(0 < one.completion.carried < len(one.completion.token_ids) for x in trainer.sampled for one in x)
    assert all(step.get("sampler_gap", 0) < 1e-4 and "seconds/old_policy" not in step for step in steps)


@pytest.mark.parametrize("family", ["qwen3_5", "llava"])
@pytest.mark.parametrize("limit", [1, 3])
def test_every_row_is_trained_on_once_an_epoch_and_none_is_too_old(tmp_path, family, limit):
    """The first group is so long that it would wait to the end."""
    trainer = stale_trainer(tmp_path, family, max_staleness=limit, num_train_epochs=2, group_size=2, kl_coef=0)
    trainer.sampler.stop_ids, lags, add_all = frozenset(), [], trainer.meter.add_all
    trainer.meter.add_all = lambda metrics: (lags.extend(metrics.get("lag", ())), add_all(metrics))
    with polia_writes(iter([30, 30, *repeat(2, 100)])):
        trainer.train()
    every = Counter(row["question"] for row in ROWS)
    assert Counter(questions(trainer)[:13]) == Counter(questions(trainer)[13:]) == every
    assert max(lags) == (limit if family == "qwen3_5" else 1)  # a plain family finishes its groups one by one
    assert len(steps_of(tmp_path)) == 14


@pytest.mark.parametrize("changes", [{}, {"max_staleness": 0}, {"group_size": 4}], ids=str)
def test_a_resume_takes_up_the_groups_in_flight(tmp_path, changes):
    unbroken, resumed = (
        stale_trainer(tmp_path / "unbroken", save_steps=2),
        stale_trainer(tmp_path / "resumed", **changes),
    )
    unbroken.train()
    resumed.train(str(tmp_path / "unbroken/checkpoint-2"))
    assert sorted(questions(unbroken)[:4] + questions(resumed)) == sorted(row["question"] for row in ROWS)
    assert {len(group) for group in resumed.sampled} == {resumed.args.group_size}
    if not changes:
        assert all(map(torch.equal, unbroken.model.parameters(), resumed.model.parameters()))


def test_a_failure_saves_the_groups_as_the_last_step_left_them(tmp_path):
    def failing(completions, rows):
        return 1 / (trainer.state.global_step - 3) and [len(text) % 5 for text in completions]

    unbroken, trainer = stale_trainer(tmp_path / "unbroken"), stale_trainer(tmp_path / "run", rewards=[failing])
    unbroken.train()
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    resumed = stale_trainer(tmp_path / "run")
    resumed.train("latest")
    assert all(map(torch.equal, unbroken.model.parameters(), resumed.model.parameters()))


@pytest.mark.parametrize("loss", ["sampled", "exact"])
def test_vzero_carries_groups_with_their_crops(tmp_path, loss):
    rows = [{"image": tiny.noise(64, 64), "question": f"Row {n}?", "boxes": [[4, 4, 30, 30]]} for n in range(8)]
    settings = {"rows": rows, "loss": loss, "max_staleness": 2, "max_completion_length": 30, "save_steps": 1}
    unbroken, resumed = (vzero.make_trainer(tmp_path / name, **settings) for name in ("unbroken", "resumed"))
    unbroken.train()
    resumed.train(str(tmp_path / "unbroken/checkpoint-1"))
    assert sorted(questions(unbroken)) == sorted(questions(unbroken)[:2] + questions(resumed))
    assert len(set(questions(unbroken))) == 8
    assert max(step["lag"] for step in steps_of(tmp_path / "unbroken")) > 0


def test_a_step_decodes_only_until_its_groups_have_finished(tmp_path):
    """Against a model of the schedule: four groups in flight, and each step waits for the second to end."""
    lengths = list(islice(real_lengths(8), 12 * 8))
    waiting, in_flight, expected = [max(lengths[start : start + 8]) for start in range(0, 96, 8)], [], []
    while waiting or in_flight:
        in_flight, waiting = sorted(in_flight + waiting[: 4 - len(in_flight)]), waiting[4 - len(in_flight) :]
        expected.append(in_flight[1])
        in_flight = [left - expected[-1] for left in in_flight[2:]]
    settings = {"max_staleness": 8, "max_completion_length": LONGEST, "group_size": 8, "kl_coef": 0, "draft_tokens": 0}
    trainer = stale_trainer(tmp_path, rows=[{"question": "?", "answer": "1"}] * 12, **settings)
    trainer.sampler.stop_ids = frozenset()
    with polia_writes(iter(lengths)):
        trainer.train()
    assert [step["decode_steps"] for step in steps_of(tmp_path)] == expected
    assert sum(step["lag"] for step in steps_of(tmp_path)) == 5  # each step but the last carries one step's groups


def test_it_does_not_go_with_several_updates_per_batch(tmp_path):
    with pytest.raises(PoliaError, match="updates_per_batch has no effect with max_staleness"):
        stale_trainer(tmp_path, updates_per_batch=2)


@pytest.mark.parametrize("limit", [0, 2])
def test_a_reward_that_overlaps_starts_before_the_last_group_ends(tmp_path, limit):
    started, scored = threading.Event(), []

    def slow(completions, rows):
        started.set()
        scored.extend(completions)
        return [len(text) % 5 for text in completions]

    slow.overlaps_sampling = True
    plain, early = (
        stale_trainer(tmp_path / name, max_staleness=limit, max_steps=3, **rewards)
        for name, rewards in (("plain", {}), ("early", {"rewards": [slow]}))
    )
    plain.train()
    sleep = early.sampler.sleep
    early.sampler.sleep = lambda: (sleep(), started.wait(10) or pytest.fail("it had not started when sampling ended"))
    early.train()
    assert all(map(torch.equal, plain.model.parameters(), early.model.parameters()))
    assert len(scored) == 3 * 2 * 6
