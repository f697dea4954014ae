"""POLIA's two advantages, from rewards and the boxes that the rollouts wrote."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polia_kernels import ObjectAdvantages, Spans, group_normalize, object_advantages

from ..rollout.reading import Rollout
from .options import AdvantageSettings


class Advantages(NamedTuple):
    per_rollout: Tensor  # [B]
    spans: Spans  # the intrinsic advantage, weighted, on each box's tokens
    metrics: dict[str, list[float]]  # for the log
    matches: ObjectAdvantages

    def per_token(self, length: int) -> Tensor:
        """Both advantages as one [B, length], for a trainer that takes no spans."""
        dense = self.per_rollout[:, None].float().repeat(1, length)
        for row, start, stop, value in zip(*(part.tolist() for part in self.spans), strict=True):
            dense[row, start:stop] += value
        return dense


def compute_advantages(
    groups: Sequence[Sequence[Rollout]], rewards: Sequence[float], config: AdvantageSettings
) -> Advantages:
    """On the CPU, where the boxes were parsed. `rewards` has one entry per rollout, NaN where it is missing."""
    prompts = [group[0].prompt for group in groups]
    rollouts = [rollout for group in groups for rollout in group]
    group_ids = _owners([len(group) for group in groups])
    box_rollout = _owners([len(rollout.boxes) for rollout in rollouts])
    true_counts = [len(prompt.row.boxes) for prompt in prompts]
    reward = torch.tensor(rewards, dtype=torch.float64)
    matches = object_advantages(
        torch.tensor([box for rollout in rollouts for box in rollout.boxes], dtype=torch.float64).view(-1, 4),
        box_rollout,
        torch.tensor([box for prompt in prompts for box in prompt.row.boxes], dtype=torch.float64).view(-1, 4),
        _owners(true_counts),
        torch.tensor([prompt.image_size for prompt in prompts]),
        reward,
        group_ids,
        match_iou=config.match_iou,
    )

    matched = torch.bincount(box_rollout[matches.object >= 0], minlength=len(rollouts))
    written = torch.bincount(box_rollout, minlength=len(rollouts))
    grounded = torch.tensor(true_counts) > 0  # [groups]; the others train as plain GRPO
    unmatched = (written - matched) * (grounded[group_ids] & ~reward.isnan())
    extrinsic = group_normalize(reward, group_ids) if config.scale_rewards else _centred(reward, groups)
    per_rollout = config.extrinsic_weight * extrinsic - config.penalty_per_box * unmatched

    bounds = torch.tensor([span for rollout in rollouts for span in rollout.spans], dtype=torch.int64).view(-1, 2)
    values = config.omega * matches.advantage
    live = values != 0
    spans = Spans(box_rollout[live], bounds[live, 0], bounds[live, 1], values[live])

    # The penalty alone teaches no answer, so it must not hide that a group's rewards are all alike.
    signal = extrinsic if config.extrinsic_weight else per_rollout
    has_signal = torch.cat([group_ids[signal != 0], group_ids[spans.row]])
    metrics = {
        "boxes": written,
        "matched_boxes": matched[grounded[group_ids]],
        "true_boxes": torch.tensor(true_counts)[grounded],
        "object_groups": matches.object_groups[grounded],
        "extrinsic_advantage": per_rollout.abs(),
        "intrinsic_advantage": matches.advantage[matches.object >= 0].abs(),
        "no_signal_share": torch.bincount(has_signal, minlength=len(groups)) == 0,
    }
    return Advantages(per_rollout, spans, {name: values.tolist() for name, values in metrics.items()}, matches)


def _centred(reward: Tensor, groups: Sequence[Sequence[Rollout]]) -> Tensor:
    """Less the group's mean. From its least reward first, so that equal ones give exactly 0."""
    parts = (part - part.nan_to_num(torch.inf).min() for part in reward.split(list(map(len, groups))))
    return torch.cat([part - part.nanmean() for part in parts]).nan_to_num(0.0).float()


def _owners(counts: list[int]) -> Tensor:
    """[2, 0, 1] -> [0, 0, 2]."""
    return torch.repeat_interleave(torch.tensor(counts))
