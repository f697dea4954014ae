"""The built-in rewards. Without `rollouts` they take polia's own format, and boxes as they are written."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..data.images import Size
from ..data.rows import Box, Row, is_proper
from ..models.formats import ReplyFormat
from ..rollout.reading import Rollout
from ..scoring.answers import final_answer, same_answer
from ..scoring.boxes import USUAL_FRAME, answer_iou, find_boxes
from ..scoring.judge import Judge
from ..scoring.matching import USUAL_IOU, match_boxes
from ..scoring.tags import after_reasoning, extract_answer, unquoted

# It returns a score for each completion. `reward_calls` says which arguments it may take.
Reward = Callable[..., Any]


def _each(completions: list[str], rows: list[Row], rollouts: Sequence[Rollout]) -> Iterator[tuple[str, Row, Any]]:
    prompts: list[Any] = [x.prompt for x in rollouts] if rollouts else [None] * len(rows)
    return zip(completions, rows, prompts, strict=True)


def _given_answer(completion: str, asked: ReplyFormat) -> str | None:
    return extract_answer(completion) if asked.answer == "tag" else final_answer(completion)


def answer_reward(completions: list[str], rows: list[Row], rollouts: Sequence[Rollout] = ()) -> list[float | None]:
    """1 where the answer matches one of the row's. An answer that is a box gets its IoU."""
    scores: list[float | None] = []
    for completion, row, prompt in _each(completions, rows, rollouts):
        given = _given_answer(completion, prompt.reply_format if prompt else ReplyFormat())
        if row.answer_box:
            scores.append(answer_iou(given, row.answer_box, prompt.scale if prompt else (1, 1)))
        else:
            is_right = given is not None and any(same_answer(given, own, row.question) for own in row.answers)
            scores.append(float(is_right) if row.answers else None)
    return scores


def judged(judge: Judge) -> Reward:
    """The judge scores text. An answer that is a box needs no call."""

    def judge_reward(completions: list[str], rows: list[Row], rollouts: Sequence[Rollout] = ()) -> list[float | None]:
        scores, cases = answer_reward(completions, rows, rollouts), {}
        for index, (completion, row, prompt) in enumerate(_each(completions, rows, rollouts)):
            if row.answers and not row.answer_box:
                given = _given_answer(completion, prompt.reply_format if prompt else ReplyFormat())
                cases[index] = row.question, " or ".join(row.answers), given
        graded = dict(zip(cases, judge.grade(list(cases.values())), strict=True))
        if None in graded.values():
            judge.check()  # a lost call costs only its rollout, but a judge that is gone ends the run
        return [graded.get(index, score) for index, score in enumerate(scores)]

    return judge_reward


def format_reward(completions: list[str], rows: list[Row], rollouts: Sequence[Rollout] = ()) -> list[float | None]:
    """The share of the asked format that is there. Each pair of tags, the answer and a valid box count alike."""
    return [
        _format_score(completion, row, *((prompt.reply_format, prompt.frame_size) if prompt else ()))
        for completion, row, prompt in _each(completions, rows, rollouts)
    ]


def _format_score(completion: str, row: Row, asked: ReplyFormat = ReplyFormat(), frame: Size = USUAL_FRAME) -> float:  # noqa: B008
    text, names = unquoted(completion), ["think" if name == "thinking" else name for name in asked.tags]
    # A model whose template has opened the reasoning earns nothing by opening it again.
    score, position = -0.5 * (text.count("<think>") > 1 and "think" in names), 0
    for tag in (f"<{end}{name}>" for name in names for end in ("", "/")):
        if (found := text.find(tag, position)) >= 0:
            score, position = score + 0.5, found + len(tag)
    parts = []
    if asked.answer != "plain":
        is_marked = asked.answer == "tag" or "\\boxed" in after_reasoning(completion)
        parts.append(is_marked and _given_answer(completion, asked) is not None)
    if asked.boxes:  # or it would pay to invent one
        parts.append(row.nothing_to_box or any(is_proper(found.box) for found in find_boxes(completion, frame)))
    return (score + sum(parts)) / (len(names) + len(parts))


def boxes_reward(predicted_boxes: list[list[Box]], rows: list[Row], match_iou: float = USUAL_IOU) -> list[float | None]:
    """F1 of the one-to-one matches, each counting as much as its IoU. With nothing to box, 1 for writing none."""
    return [
        2 * sum(iou for _, iou in match_boxes(written, row.boxes, match_iou).values()) / (len(written) + len(row.boxes))
        if row.boxes
        else (float(not written) if row.nothing_to_box else None)
        for written, row in zip(predicted_boxes, rows, strict=True)
    ]


BUILT_IN_REWARDS: dict[str, Reward] = {"answer": answer_reward, "format": format_reward, "boxes": boxes_reward}
DEFAULT_REWARDS = (answer_reward, format_reward)
