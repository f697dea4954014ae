"""Tags that a completion quotes, spells otherwise, or repeats."""

import pytest

from polia import Row, answer_reward, format_reward
from polia.models.prompts import DEFAULT_INSTRUCTION
from polia.scoring.answers import final_answer

BOX = '{"bbox_2d": [1, 2, 3, 4]}'


def verdicts(text):
    rows = [Row("How many?", answer="2")]
    return answer_reward([text], rows)[0], format_reward([text], rows)[0], final_answer(text)


@pytest.mark.parametrize("tag", ["think", "thinking"])
@pytest.mark.parametrize(
    "quote",
    [
        "",
        "It goes inside <answer></answer>.",
        "<answer></answer>",
        "Use `<answer>` and `</answer>` after `</think>`.",
        "It goes between <answer> and </answer>, after the <think> tag.",
        "A draft: <answer>3</answer>",
        DEFAULT_INSTRUCTION,
    ],
    ids=lambda quote: quote[:20],
)
def test_reasoning_may_quote_the_tags(tag, quote):
    assert verdicts(f"<{tag}>{quote} {BOX}</{tag}><rethink>{quote} Fine.</rethink><answer>2</answer>") == (1, 1, "2")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I reply inside <answer></answer>. <answer>2</answer>", (1, 0.25, "2")),
        ("A draft: <answer>3</answer></think><answer>2</answer>", (1, 0.375, "2")),
        ("<think>Use <answer></answer> later.</think> The answer is 2", (0, 0.25, "2")),
        ("<think>.</think><answer>3</answer><answer>2</answer>", (0, 0.25, None)),
        ("<think>.</think><answer>2</answer> or <answer>3</answer>", (0, 0.25, None)),
        ("<think>.</think><answer>3</answer><rethink>.</rethink><answer>2</answer>", (0, 0.5, None)),
        ("<think>.</think><answer>3</answer></think><answer>2</answer>", (0, 0.25, None)),
        ("<think><answer>2</answer></think><answer>3</answer>", (0, 0.5, "3")),
        ("<think><answer>3</answer><answer>2</answer></think>", (0, 0.25, None)),
        ("<thinking>The answer is 2", (0, 0.125, None)),
        ("<thinking>The answer is 3</thinking>2", (0, 0.25, "2")),
    ],
)
def test_only_one_answer_counts(text, expected):
    assert verdicts(text) == expected


@pytest.mark.parametrize(("again", "score"), [("", 1), ("<think>", 0.875), ("\n<thinking>", 0.875)])
def test_a_template_may_open_the_reasoning_once(again, score):
    assert verdicts(f"<think>{again}{BOX}</think><rethink>.</rethink><answer>2</answer>") == (1, score, "2")
