"""POLIA's rule-based reward, as a `custom_reward_function` of verl's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...data.parsing import parse_row
from ...errors import PoliaError
from ...method.reward_calls import Case
from ...method.rewards import DEFAULT_REWARDS
from ...method.weighted_rewards import WeightedRewards


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any, reward_weights: list[float] | None = None
) -> dict[str, float]:
    """verl trains on "score", logs the rest, and reports "acc" at validation."""
    # verl hands a reward no prompt, so a question's options are known only if the row repeats it here.
    question = extra_info.get("question") if isinstance(extra_info, Mapping) else None
    row = parse_row({"question": question or "?", "answer": ground_truth}, Path())
    if row.answer is None:
        raise PoliaError(f"a row of {data_source} has no reward_model.ground_truth, which the answer reward needs")
    totals, terms = WeightedRewards(DEFAULT_REWARDS, reward_weights)([Case(solution_str, row)])
    return {"score": totals[0], "acc": terms["answer"][0], "format": terms["format"][0]}
