"""The rewards of a run, and their weighted total."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from ..data.rows import Row
from ..data.sources import Rows, column_names
from ..errors import PoliaError
from ..scoring.judge import Judge
from .early_scores import EarlyScores
from .reward_calls import Case, RewardCall
from .rewards import Reward, answer_reward, boxes_reward, format_reward, judged


class _Term(NamedTuple):
    function: Reward
    call: RewardCall
    weight: float

    @property
    def scores_answers(self) -> bool:
        return self.function is answer_reward or isinstance(self.function, Judge)

    def may_skip(self, row: Row) -> bool:
        """Whether its None means that it does not apply, as in TRL, and not that the score could not be had."""
        return row.answer is None if self.scores_answers else self.function is boxes_reward or not self.call.takes_rows


class WeightedRewards:
    def __init__(self, functions: Sequence[Reward], weights: Sequence[float] | None, **shared: Any) -> None:
        """`shared` are values for the whole of a call, which a reward may ask for by name."""
        if not functions:
            raise PoliaError("at least one reward is needed")
        if weights is None:
            weights = [1.5 if x is answer_reward or isinstance(x, Judge) else 1.0 for x in functions]
        if len(weights) != len(functions) or not all(map(math.isfinite, weights)):
            raise PoliaError(f"reward_weights must be {len(functions)} finite numbers, one per reward, not {weights}")
        if not any(weights):
            raise PoliaError("reward_weights are all 0, so there is nothing to learn from")
        self.terms: dict[str, _Term] = {}
        for number, (function, weight) in enumerate(zip(functions, weights, strict=True)):
            called = judged(function) if isinstance(function, Judge) else function
            name = getattr(getattr(called, "func", called), "__name__", type(called).__name__).removesuffix("_reward")
            name = f"{name}_{number}" if name in self.terms else name
            self.terms[name] = _Term(function, RewardCall(name, called), weight)
        self.logged: dict[str, list[float]] = defaultdict(list)  # what the rewards have added to the log
        self.shared = shared | {"log_metric": self._log, "log_extra": lambda *_: None}
        overlapped = {name: x for name, x in self.terms.items() if getattr(x.function, "overlaps_sampling", False)}
        self.early = {name: EarlyScores(partial(self._score, term)) for name, term in overlapped.items()}

    def _log(self, name: str, value: float) -> None:
        self.logged[f"logged/{name}"].append(float(value))

    def _score(self, term: _Term, cases: list[Case]) -> list[float]:
        return term.call.start(cases, self.shared)()

    def check_columns(self, rows: Rows) -> list[str]:
        """Refuses a signature that cannot be served. Returns the columns that the rewards name."""
        found = list(column_names(rows, {name for term in self.terms.values() for name in term.call.wanted_columns}))
        for term in self.terms.values():
            term.call.use_columns(found)
            term.call.check()
        return found

    def check_row(self, row: Row) -> None:
        terms = [term for term in self.terms.values() if term.weight]
        has_boxes = bool(row.boxes or row.nothing_to_box)
        if row.answer is None and not (has_boxes and any(term.function is boxes_reward for term in terms)):
            for term in (term for term in terms if term.scores_answers or term.call.needs_answers):
                advice = "; to score its boxes, add boxes to the rewards" * has_boxes
                raise PoliaError(f"missing field 'answer', which the {term.call.name} reward needs{advice}")
            if {term.function is boxes_reward for term in terms if term.function is not format_reward} == {True}:
                raise PoliaError("missing field 'boxes', which the boxes reward needs")

    def start(self, group: list[Case]) -> None:
        for early in self.early.values():
            early.start(id(group[0].sampled.prompt), group)

    def __call__(self, cases: Sequence[Case]) -> tuple[list[float], dict[str, list[float]]]:
        """Each completion's total, NaN where a term is missing, and the unweighted terms by name."""
        early = self.early if cases[0].rollout else {}
        waiting = {name: x.call.start(cases, self.shared) for name, x in self.terms.items() if name not in early}
        groups = [(key, list(own)) for key, own in groupby(cases, lambda x: id(x.sampled.prompt))] if early else []
        scores = {name: early[name].take(groups) if name in early else waiting[name]() for name in self.terms}

        def total(index: int, row: Row) -> float:
            own = [(term, scores[name][index]) for name, term in self.terms.items() if term.weight]
            counted = [term.weight * score for term, score in own if not (math.isnan(score) and term.may_skip(row))]
            return sum(counted) if counted else math.nan

        return [total(index, case.row) for index, case in enumerate(cases)], scores
