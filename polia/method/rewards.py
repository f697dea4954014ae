"""Rewards are plain functions: given completions and their rows, they return one score for each."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from itertools import groupby
from typing import Any

from ..data.images import Size
from ..data.rows import Row, is_proper
from ..errors import PoliaError
from ..models.prompts import Prompt
from ..scoring.answers import is_correct
from ..scoring.boxes import USUAL_FRAME, answer_iou, find_boxes
from ..scoring.judge import Judge
from ..scoring.tags import extract_answer, unquoted
from .early_scores import EarlyScores

# None or NaN is a score that could not be computed. Its rollout stays out of the group's statistics.
Reward = Callable[[list[str], list[Row]], Sequence[float | None]]

_REASONING_TAGS = ("<think>", "</think>", "<rethink>", "</rethink>")


def answer_reward(completions: list[str], rows: list[Row]) -> list[float | None]:
    """1 where the text in `<answer>` matches the row's answer. An answer that is a box gets its IoU."""
    return list(map(_answer_score, completions, rows))


def _answer_score(completion: str, row: Row, scale: Sequence[float] = (1, 1)) -> float | None:
    if row.answer_box:
        return answer_iou(extract_answer(completion), row.answer_box, scale)
    return None if row.answer is None else float(is_correct(completion, row.answer, question=row.question))


def format_reward(completions: list[str], rows: list[Row], frames: Sequence[Size] | None = None) -> list[float | None]:
    """0.125 for each reasoning tag in its order, 0.25 for exactly one `<answer>`, 0.25 for a valid box.

    `frames` gives each image's size in the model's coordinates, within which a box with no key must lie.
    """
    return [_format_score(*pair) for pair in zip(completions, frames or [USUAL_FRAME] * len(completions), strict=True)]


def _format_score(completion: str, frame: Size) -> float:
    text = unquoted(completion)
    # A model whose template has opened the reasoning earns nothing by opening it again.
    score, position = -0.125 * (text.count("<think>") > 1), 0
    for tag in _REASONING_TAGS:
        if (found := text.find(tag, position)) >= 0:
            score, position = score + 0.125, found + len(tag)
    has_box = any(is_proper(found.box) for found in find_boxes(completion, frame))
    return score + 0.25 * (extract_answer(completion) is not None) + 0.25 * has_box


BUILT_IN_REWARDS: dict[str, Reward] = {"answer": answer_reward, "format": format_reward}


class WeightedRewards:
    def __init__(self, functions: Sequence[Reward], weights: Sequence[float] | None) -> None:
        if not functions:
            raise PoliaError("at least one reward is needed")
        if weights is None:
            weights = [1.5 if _scores_answers(function) else 1.0 for function in functions]
        if len(weights) != len(functions) or not all(map(math.isfinite, weights)):
            raise PoliaError(f"reward_weights must be {len(functions)} finite numbers, one per reward, not {weights}")
        if not any(weights):
            raise PoliaError("reward_weights are all 0, so there is nothing to learn from")
        self.terms: dict[str, tuple[Reward, float]] = {}
        for number, (function, weight) in enumerate(zip(functions, weights, strict=True)):
            name = getattr(
                function, "__name__", "judge" if isinstance(function, Judge) else type(function).__name__
            ).removesuffix("_reward")
            self.terms[f"{name}_{number}" if name in self.terms else name] = function, weight
        overlapped = {name: x for name, (x, _) in self.terms.items() if getattr(x, "overlaps_sampling", False)}
        self.early = {name: EarlyScores(partial(_score_pairs, name, x)) for name, x in overlapped.items()}

    @property
    def needs_answers(self) -> bool:
        return any(_scores_answers(function) and weight for function, weight in self.terms.values())

    def start(self, completions: list[str], prompt: Prompt) -> None:
        for early in self.early.values():
            early.start(id(prompt), [(completion, prompt.row) for completion in completions])

    def __call__(
        self, completions: list[str], rows: list[Row], prompts: Sequence[Prompt] = ()
    ) -> tuple[list[float], dict[str, list[float]]]:
        """Each completion's total, NaN where a term is missing, and the unweighted terms by name."""
        terms, frames = {}, [prompt.frame_size for prompt in prompts]
        for name, (function, _) in self.terms.items():
            own = list(completions), list(rows)  # a reward may edit them
            if name in self.early and prompts:
                groups = groupby(zip(prompts, completions, strict=True), key=lambda pair: id(pair[0]))
                returned: Any = self.early[name].take([(key, [(y, x.row) for x, y in group]) for key, group in groups])
            else:
                returned = format_reward(*own, frames) if function is format_reward else function(*own)
            terms[name] = _checked(name, returned, len(rows))
            for index, prompt in enumerate(prompts if _scores_answers(function) else ()):
                if prompt.row.answer_box:  # only the prompt tells what the model's coordinates count
                    terms[name][index] = _answer_score(completions[index], prompt.row, prompt.scale) or 0.0
            if isinstance(function, Judge) and any(map(math.isnan, terms[name])):
                function.check()  # a lost call costs only its rollout, but a judge that is gone ends the run
        weighted = [(terms[name], weight) for name, (_, weight) in self.terms.items() if weight]
        return [sum(weight * scores[i] for scores, weight in weighted) for i in range(len(rows))], terms


def _score_pairs(name: str, function: Reward, pairs: list[tuple[str, Row]]) -> list[float]:
    return _checked(name, function([text for text, _ in pairs], [row for _, row in pairs]), len(pairs))


def _scores_answers(function: Reward) -> bool:
    return function is answer_reward or isinstance(function, Judge)


def _checked(name: str, returned: Sequence[float | None], count: int) -> list[float]:
    try:
        if isinstance(returned, Mapping | Set | str | bytes):  # each can be iterated, but not as scores in order
            raise TypeError
        scores = [math.nan if score is None else float(score) for score in returned]
    except (TypeError, ValueError):
        raise PoliaError(f"reward {name} must return a list of numbers, not {returned!r:.80}") from None
    if len(scores) != count:
        raise PoliaError(f"reward {name} returned {len(scores)} scores for {count} completions")
    if any(map(math.isinf, scores)):
        raise PoliaError(f"reward {name} returned an infinite score; return None for one that is missing")
    return scores
