"""Calls a reward as its signature asks: by name as TRL does, as verl does, or with `(completions, rows)`."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import cache
from threading import Thread
from typing import Any, NamedTuple

from ..data.rows import Row
from ..errors import PoliaError
from ..models.prompts import as_messages
from ..rollout.reading import Rollout
from .rewards import Reward

logger = logging.getLogger(__name__)


class Case(NamedTuple):
    """One completion to score."""

    text: str
    row: Row
    rollout: Rollout | None = None
    plain_text: str | None = None  # without special tokens, as other trainers decode it

    @property
    def sampled(self) -> Rollout:
        if self.rollout is None:
            raise PoliaError("this reward needs the sampled rollouts")
        return self.rollout

    @property
    def plain(self) -> str:
        return self.text if self.plain_text is None else self.plain_text


def _prompt(case: Case) -> Any:
    if not case.row.is_chat:
        return case.row.question
    messages, images = as_messages(case.row.chat), iter(case.sampled.prompt.images)
    for message in messages:
        if not case.row.images:  # TRL makes typed parts only where there are images
            message["content"] = "".join(part["text"] for part in message["content"])
        for part in message["content"] if case.row.images else ():
            part |= {"image": next(images)} if part["type"] == "image" else {}
    return messages


def _ground_truth(case: Case) -> Any:
    details = case.row.record.get("reward_model")
    return details["ground_truth"] if isinstance(details, Mapping) and "ground_truth" in details else case.row.answer


# One value for each completion. `**kwargs` gets these, and every column.
_ARGUMENTS: dict[str, Callable[[Case], Any]] = {
    "prompts": _prompt,
    "completions": lambda x: [{"role": "assistant", "content": x.plain}] if x.row.is_chat else x.plain,
    "completion_ids": lambda x: list(x.sampled.completion.token_ids),
    "predicted_boxes": lambda x: list(x.sampled.boxes),
    "images": lambda x: list(x.sampled.prompt.images),
    "image": lambda x: next(iter(x.sampled.prompt.images), None),
    "boxes": lambda x: list(x.row.boxes),
}
# These come only when they are named, and a column of the same name comes first.
_ON_REQUEST: dict[str, Callable[[Case], Any]] = {
    "question": lambda x: x.row.question,
    "answer": lambda x: x.row.answer,
    "solution": lambda x: x.row.answer,
    "ground_truth": _ground_truth,
    "data_source": lambda _: None,
    "extra_info": lambda _: {},
}
_OURS: dict[str, Callable[[Case], Any]] = {
    "rows": lambda x: x.row,
    "rollouts": lambda x: x.rollout,
    "solution_str": lambda x: x.plain,
}
_VERL_BATCH = {f"{name}s": name for name in ("solution_str", "ground_truth", "data_source", "extra_info")}
_SHARED = ("trainer_state", "log_metric", "log_extra", "match_iou")  # one value for the whole call
_LIKE_COLUMNS = ("answers", "solutions", "label", "labels", "target", "targets", "reference", "references", "gt")
_KNOWN = {*_ARGUMENTS, *_ON_REQUEST, *_OURS, *_VERL_BATCH, *_SHARED}


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a reward's client stays bound to the loop that it was first used in."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


class RewardCall:
    def __init__(self, name: str, function: Reward) -> None:
        if not callable(function) or hasattr(function, "forward"):
            raise PoliaError(f"reward {name} must be a function; to use a reward model, call it in one")
        self.name, self._function = name, function
        every = inspect.signature(function).parameters.values()
        self._takes_any = any(x.kind == x.VAR_KEYWORD for x in every)
        self._named = [x for x in every if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
        self._has_star = any(x.kind == x.VAR_POSITIONAL for x in every)
        self.use_columns(())

    @property
    def wanted_columns(self) -> list[str]:
        return [x.name for x in self._named if x.name not in {*_KNOWN} - {*_ON_REQUEST, *_VERL_BATCH}]

    def use_columns(self, columns: Sequence[str]) -> None:
        """`columns` are those of `wanted_columns` that the data has."""
        self._columns, names = columns, [x.name for x in self._named]
        positional = [x for x in self._named if x.kind != x.KEYWORD_ONLY]
        second = positional[1].name if positional[1:] else "_" if self._has_star and not self._takes_any else None
        if positional[1:] and second != "rows" and positional[1].default is not inspect.Parameter.empty:
            second = None  # a setting of the reward's own
        is_own_name = second and not self._takes_any and second not in (*_KNOWN, *columns, *_LIKE_COLUMNS)
        self.is_positional = names[:1] != ["predicted_boxes"] and (second == "rows" or bool(is_own_name))
        self.takes_rows = self.is_positional or "rows" in names

    def check(self) -> None:
        """Before any model is loaded."""
        for parameter in self._named[2 * self.is_positional :]:
            is_served = parameter.name in (*_KNOWN, *self._columns) and parameter.kind != parameter.POSITIONAL_ONLY
            if not is_served and parameter.default is parameter.empty:
                raise PoliaError(
                    f"reward {self.name} takes '{parameter.name}', which is no column of the data, nor one of "
                    f"{', '.join([*_ARGUMENTS, 'rows', 'trainer_state', 'solution_str'])}"
                )
        if not (self._named or self._takes_any or self._has_star):
            raise PoliaError(f"reward {self.name} takes no arguments; it needs at least 'completions'")
        if self.is_positional and self._named[1:] and (second := self._named[1].name) not in ("rows", "_"):
            logger.warning("Reward %s gets the rows as '%s', since the data has no such column.", self.name, second)

    @property
    def needs_answers(self) -> bool:
        asked = {self._source(x.name) for x in self._named if x.default is x.empty}
        return bool(asked & {"answer", "solution", "ground_truth"} - {*self._columns})

    def start(self, cases: Sequence[Case], shared: Mapping[str, Any]) -> Callable[[], list[float]]:
        """Returns what waits for the scores, so that async rewards run side by side. NaN is a missing score."""
        own = [x.name for x in self._named[2 * self.is_positional :] if x.name in (*_KNOWN, *self._columns)]
        is_single = "solution_str" in own
        if self._takes_any and not is_single and "solution_strs" not in own:
            columns = {str(name) for case in cases for name in case.row.record} - {"prompt", "completion"}
            extra = [*_ARGUMENTS, *_SHARED[:3], *sorted(columns)] if cases[0].rollout else []
            own += [x for x in extra if x not in [parameter.name for parameter in self._named]]
        values = {x: [self._value(self._source(x), case) for case in cases] for x in own if x not in _SHARED}
        values = {name: [] if name == "rollouts" and not cases[0].rollout else x for name, x in values.items()}
        fixed = {name: shared[name] for name in own if name in _SHARED and name in shared}
        if is_single:
            calls = [self._function(**{x: values[x][i] for x in values}, **fixed) for i in range(len(cases))]
        else:
            first = ([x.text for x in cases], [x.row for x in cases]) if self.is_positional else ()
            calls = [self._function(*first, **values, **fixed)]
        futures = {i: _in_background(call) for i, call in enumerate(calls) if inspect.isawaitable(call)}

        def finish() -> list[float]:
            returned = [futures[i].result() if i in futures else call for i, call in enumerate(calls)]
            return self._checked(returned if is_single else returned[0], len(cases), shared)

        return finish

    def _source(self, name: str) -> str:
        return name if name in self._columns else _VERL_BATCH.get(name, name)

    def _value(self, name: str, case: Case) -> Any:
        if name == "completions" and self.takes_rows:
            return case.text
        if serve := _ARGUMENTS.get(name) or _OURS.get(name):
            return serve(case)
        return (
            case.row.record.get(name) if name in case.row.record or name not in _ON_REQUEST else _ON_REQUEST[name](case)
        )

    def _checked(self, returned: Any, count: int, shared: Mapping[str, Any]) -> list[float]:
        def read(score: Any) -> float:
            if isinstance(score, Mapping):  # verl's way to log more
                for name, value in score.items():
                    if name != "score" and isinstance(value, int | float) and "log_metric" in shared:
                        shared["log_metric"](f"{self.name}/{name}", value)
                score = score["score"]
            return math.nan if score is None else float(score)

        try:
            if isinstance(returned, Mapping | Set | str | bytes):  # each can be iterated, but not as scores in order
                raise TypeError
            scores = list(map(read, returned))
        except (TypeError, ValueError, KeyError):
            raise PoliaError(f"reward {self.name} must return a list of numbers, not {returned!r:.80}") from None
        if len(scores) != count:
            raise PoliaError(f"reward {self.name} returned {len(scores)} scores for {count} completions")
        if any(map(math.isinf, scores)):
            raise PoliaError(f"reward {self.name} returned an infinite score; return None for one that is missing")
        return scores


def _in_background(awaitable: Any) -> Any:
    async def wait() -> Any:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop())
