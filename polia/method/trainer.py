"""POLIA: GRPO, plus an advantage per object on the tokens of each bounding box."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor
from transformers import PreTrainedModel

from polia_kernels import LossOutput, Spans, linear_policy_loss

from ..data.images import Size
from ..data.rows import Row
from ..data.sources import RowSource
from ..errors import PoliaError
from ..models.adapters import adapters_off
from ..models.fingerprint import fingerprint
from ..models.loading import frozen_copy
from ..report.samples import Group, WrittenBox
from ..scoring.reading import Rollout
from ..training.rollout_trainer import Batch, RolloutTrainer
from ..training.snapshots import corners, make_sample, row_pictures
from .advantages import Advantages, compute_advantages
from .config import PoliaConfig
from .rewards import BUILT_IN_REWARDS, Reward, WeightedRewards

logger = logging.getLogger(__name__)

_SILENT_BATCHES_BEFORE_WARNING = 5
_LEGEND = (
    "A box's tokens are coloured by its intrinsic advantage, times omega. "
    "The loss adds that to the rollout's extrinsic advantage, which all its tokens get."
)


class PoliaTrainer(RolloutTrainer):
    """Trains a vision-language model with POLIA.

    Args:
        model: a hub id, a folder, or a loaded image-text model, which is converted to fp32 in place.
        args: the settings.
        train_dataset: anything that `load_rows` takes.
        eval_dataset: likewise. By default a share of the training rows is held out.
        rewards: functions of `(completions, rows)`. By default the answer and format rewards.
        options: `processing_class`, `callbacks` and `optimizers`, as in `transformers.Trainer`.
    """

    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        args: PoliaConfig,
        train_dataset: RowSource,
        eval_dataset: RowSource | None = None,
        *,
        rewards: Sequence[Reward] = tuple(BUILT_IN_REWARDS.values()),
        **options: Any,
    ) -> None:
        self._rewards = WeightedRewards(rewards, args.reward_weights)
        self._objective = args.objective()
        self._silent_batches = 0
        super().__init__(model, args, train_dataset, eval_dataset, **options)

    def make_aux_models(self, policy: PreTrainedModel) -> list[PreTrainedModel]:
        self.reference: PreTrainedModel | None = None
        if not self.args.kl_coef or self.args.kl_target != "reference":
            return []
        if self.args.lora_rank:
            self.reference = policy  # with its adapters off
            return []
        self.reference = frozen_copy(policy, self.args.compute_dtype)
        self.aux_models["reference model"] = fingerprint(self.reference)
        return [self.reference]

    def check_training_row(self, row: Row, sizes: list[Size]) -> None:
        if row.answer is None and self._rewards.needs_answers:
            raise PoliaError("missing field 'answer', which the answer reward needs")
        super().check_training_row(row, sizes)

    def score(self, batches: list[Batch]) -> None:
        with self.meter.timing("score"):
            rewards = self._reward([rollout for batch in batches for group in batch.groups for rollout in group])
            remaining, silent = iter(rewards), True
            for batch in batches:
                own_rewards = list(islice(remaining, len(batch.mask)))
                advantages = compute_advantages(batch.groups, [one["reward"] for one in own_rewards], self.args)
                self.snapshots.offer(self.state.global_step, self._shown_groups(batch, own_rewards, advantages))
                per_rollout, spans, metrics, _ = advantages
                device = batch.mask.device
                batch.scores = {"advantages": per_rollout.to(device), "spans": Spans(*(x.to(device) for x in spans))}
                if not self.args.kl_coef:
                    batch.has_gradient = (per_rollout != 0).index_fill_(0, spans.row, True).tolist()
                self.meter.add_all(metrics)
                silent &= all(metrics["no_signal_share"])
            self._watch_signal(silent, [one["reward"] for one in rewards])
        if self.reference is not None:
            with self.meter.timing("reference"), adapters_off(self.model) if self.args.lora_rank else nullcontext():
                self.add_logprobs("ref_logprobs", self.reference, batches)

    def _reward(self, rollouts: list[Rollout]) -> list[dict[str, float]]:
        """Each rollout's total as "reward", and its terms."""
        if not rollouts:
            return []
        totals, terms = self._rewards(
            [rollout.text for rollout in rollouts], [rollout.prompt.row for rollout in rollouts]
        )
        terms = {f"reward/{name}": scores for name, scores in terms.items()}
        self.meter.add_all({**terms, "reward": totals, "missing_reward_share": map(math.isnan, totals)})
        return [
            {"reward": math.nan if self.is_masked(rollout) else totals[i]} | {name: terms[name][i] for name in terms}
            for i, rollout in enumerate(rollouts)
        ]

    def _shown_groups(self, batch: Batch, rewards: list[dict[str, float]], advantages: Advantages) -> Iterator[Group]:
        scores = zip(rewards, advantages.per_rollout.tolist(), strict=True)
        found = advantages.matches
        intrinsic = self.args.omega * found.advantage
        matches = zip(found.object.tolist(), found.confidence.tolist(), intrinsic.tolist(), strict=True)
        first_object = 0  # objects are numbered through the whole batch
        for group in batch.groups:
            prompt, samples = group[0].prompt, []
            for rollout in group:
                values, boxes = [math.nan] * len(rollout.completion.token_ids), []
                for box, (start, stop) in zip(rollout.boxes, rollout.spans, strict=True):
                    match, confidence, advantage = next(matches)
                    # Two boxes may share a token, which then gets both advantages.
                    values[start:stop] = [advantage + (0 if math.isnan(x) else x) for x in values[start:stop]]
                    own = {"confidence": confidence, "advantage": advantage} if match >= 0 else {}
                    boxes.append(
                        WrittenBox(corners(box, prompt.image_size), match - first_object if own else None, own)
                    )
                reward, extrinsic = next(scores)
                metrics = {"reward": reward["reward"], "extrinsic advantage": extrinsic} | reward
                token_values, masked = {"intrinsic advantage": values}, self.is_masked(rollout)
                sample = make_sample(rollout, self.encoder.vocabulary, metrics, token_values, masked=masked)
                samples.append(replace(sample, boxes=boxes))
            yield Group(prompt.row.question, prompt.row.answer, row_pictures(prompt.row), _LEGEND, samples)
            first_object += len(prompt.row.boxes)

    def fused_loss(self, hidden: Tensor, arguments: dict[str, Any]) -> LossOutput:
        objective = self._objective
        if objective.kl_target == "old" and "old_logprobs" not in arguments:
            # On a batch's first update the old policy is the current one, so the term and its gradient are 0.
            objective = replace(objective, kl_coef=0.0, kl_target="reference")
        return linear_policy_loss(hidden, **arguments, objective=objective)

    def _watch_signal(self, silent: bool, rewards: list[float]) -> None:
        self._silent_batches = self._silent_batches + 1 if all(gather_object([silent])) else 0
        if self._silent_batches == _SILENT_BATCHES_BEFORE_WARNING:
            cause = _why_silent([reward for reward in rewards if not math.isnan(reward)], self.args)
            logger.warning(
                "Every advantage has been 0 for %d batches, so nothing is learned: %s.", self._silent_batches, cause
            )


def _why_silent(rewards: list[float], config: PoliaConfig) -> str:
    if not rewards:
        return "every reward is missing, or masked because its completion hit max_completion_length"
    if not config.extrinsic_weight:
        return "extrinsic_weight is 0, and no two rollouts match the same objects with different scores"
    if not any(rewards):
        return "every reward is 0. The model may not know the answer format yet; `polia warmup` teaches it"
    return (
        f"the rollouts of each prompt all get the same reward (on average {sum(rewards) / len(rewards):.3g}). "
        "The rows are too easy or too hard, or temperature or group_size is too low"
    )
