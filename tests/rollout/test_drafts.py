"""Drafts save decode steps, and change nothing that is sampled."""

import itertools
from collections import Counter

import pytest
import torch
from scipy import stats

from polia import PoliaError
from polia.rollout import drafts, transformers_backend
from polia.rollout.interface import Partial, PartialGroup
from polia_kernels._native import DraftIndex
from tests import tiny
from tests.backends import Setup
from tests.trainers import logged, make_trainer

END, WORDS = 40, (40, 41, 42)


def few_words(**options):
    """A real model that may write three tokens, of which one ends it."""
    setup = Setup(**options)
    excluded = tuple(set(range(setup.model.lm_head.out_features)) - set(WORDS))
    return setup, {"excluded_ids": excluded, "stop_ids": frozenset([END]), "temperature": 1.0}


def p_value(draft_tokens):
    """Of the whole sequences that are sampled, against the model's own probability for each."""
    setup, sampling = few_words(draft_tokens=draft_tokens)
    setup.prompts, length = setup.prompts[1:2], 4
    seen = Counter()
    for seed in range(20):
        (group,) = setup.generate(**sampling, group_size=150, max_tokens=length, seed=seed)
        seen.update(tuple(one.token_ids) for one in group)
    every = {ids[: (*ids, END).index(END) + 1] for ids in itertools.product(WORDS, repeat=length)}
    with torch.no_grad():
        segments, excluded = [setup.prompts[0].segment], sampling["excluded_ids"]
        shares = {ids: tiny.plain_logprobs(setup.model, segments, ids, 1.0, excluded).sum().exp() for ids in every}
    assert set(seen) <= every
    expected = torch.tensor(list(shares.values())).double()
    return stats.chisquare([seen[ids] for ids in shares], expected / expected.sum() * seen.total()).pvalue


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_whole_sequences_follow_the_models_distribution(draft_tokens):
    assert p_value(draft_tokens) > 0.001


def test_that_test_fails_when_acceptance_is_lenient(monkeypatch):
    accept = transformers_backend._accept

    def lenient(rollout, tokens, logprobs, fed, stops):
        """Takes the first draft whenever the token that was drawn is unlikely anyway."""
        return accept(
            rollout, [fed[0], *tokens[1:]] if logprobs[0] < -1.2 and fed[0] in WORDS else tokens, logprobs, fed, stops
        )

    monkeypatch.setattr(transformers_backend, "_accept", lenient)
    assert p_value(3) < 1e-6


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "idefics3"])
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_the_same_tokens_come_in_fewer_steps(family, temperature, device):
    results = []
    for draft_tokens in (0, 4):
        setup, sampling = few_words(family=family, place=device, draft_tokens=draft_tokens)
        sampling |= {"stop_ids": frozenset(), "temperature": temperature, "group_size": 3, "max_tokens": 30}
        groups = [one for seed in (0, 1) for group in setup.generate(**sampling, seed=seed) for one in group]
        results.append(([one.token_ids for one in groups], [x for one in groups for x in one.logprobs]))
        results[-1] += (setup.sampler.decode_steps,)
    (plain_tokens, plain_logprobs, plain_steps), (tokens, logprobs, steps) = results
    assert tokens == plain_tokens
    assert logprobs == pytest.approx(plain_logprobs, abs=1e-4)
    assert steps < plain_steps == 60


def test_the_longest_suffix_decides_and_then_the_majority():
    index = DraftIndex()
    assert index.guess([5], 2) == [0, 0]
    for tokens in ([1, 2, 3, 4], [9, 2, 7], [9, 2, 7], [9, 2, 8]):
        index.learn(tokens, 1)
    assert index.guess([1], 3) == [2, 3, 4]
    assert index.guess([9], 2) == [2, 7]
    assert index.learn([1, 2, 3, 5], 1) == 2


@pytest.mark.parametrize(
    ("device", "rollouts", "repeats", "expected"),
    [("cuda", 8, True, 7), ("cuda", 8, False, 0), ("cuda", 2000, True, 0), ("cpu", 1, True, 7), ("cpu", 128, True, 0)],
)
def test_left_unset_they_are_on_where_they_pay(device, rollouts, repeats, expected):
    history = [list(range(start * (not repeats), start * (not repeats) + 50)) for start in range(0, 2000, 50)]
    group = PartialGroup(Setup().prompts[1], [Partial(key, 50, [0]) for key in range(rollouts)])
    guesses = drafts.Drafter([group], history, (), None, torch.device(device)).guess(group.members)
    assert len(guesses[0] if guesses else ()) == expected


def test_the_history_is_bounded():
    group = PartialGroup(None, [Partial(0, 100, [number] * 100) for number in range(400)])
    history = drafts.newest([[1] * 9], [group])
    assert drafts.HISTORY_TOKENS - 100 < sum(map(len, history)) <= drafts.HISTORY_TOKENS
    assert history[-1] == [399] * 100


def test_a_run_logs_its_decode_steps_and_resumes_bit_for_bit(tmp_path):
    settings = {"draft_tokens": 3, "max_steps": 3, "save_steps": 1, "max_completion_length": 12}
    unbroken, resumed = (make_trainer(tmp_path / name, **settings) for name in ("unbroken", "resumed"))
    unbroken.train()
    resumed.train(str(tmp_path / "unbroken/checkpoint-1"))
    assert all(map(torch.equal, unbroken.model.parameters(), resumed.model.parameters()))
    ours, theirs = (logged(tmp_path / name)[:3] for name in ("unbroken", "resumed"))
    assert all(0 < step["decode_steps"] <= 12 and step["sampler_gap"] < 1e-4 for step in ours)
    assert [(x["decode_steps"], x["sampler_gap"]) for x in ours] == [
        (x["decode_steps"], x["sampler_gap"]) for x in theirs
    ]


@pytest.mark.parametrize("family", ["qwen3_5", "llava"])
def test_a_number_that_cannot_be_obeyed_is_refused(tmp_path, family):
    with pytest.raises(PoliaError, match="cannot take back a rejected token"):
        make_trainer(tmp_path, family, draft_tokens=2)
