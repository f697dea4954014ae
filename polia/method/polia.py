"""POLIA: GRPO, plus an advantage per object on the tokens of each bounding box."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, TrainerState

from polia_kernels import LossOutput, Spans, linear_policy_loss
from polia_kernels.nucleus import nucleus_policy_loss

from ..data.images import Size
from ..data.rows import Row
from ..data.sources import Rows, RowSource
from ..models.adapters import adapters_off
from ..models.loading import frozen_copy
from ..planning.job import AuxJob
from ..planning.shapes import Shape
from ..report.samples import Group
from ..rollout.reading import Rollout
from ..rollout.sampler import Sampler
from ..scoring.judge import Judge
from ..training.batches import Batch, add_logprobs
from ..training.method import AuxModel, Method
from ..training.trainer import Trainer
from .advantages import compute_advantages
from .config import PoliaConfig
from .reward_calls import Case
from .rewards import DEFAULT_REWARDS, Reward
from .shown import shown_groups
from .watches import BoxWatch, SignalWatch
from .weighted_rewards import WeightedRewards


class Polia(Method):
    def __init__(self, args: PoliaConfig, rewards: Sequence[Reward]) -> None:
        super().__init__(args)
        self._rewards = WeightedRewards(rewards, args.reward_weights, match_iou=args.match_iou)
        self._objective = args.objective()
        self.settings["rewards"] = list(self._rewards.terms)
        self.settings["judge_model"] = next((x.model for x in rewards if isinstance(x, Judge)), None)
        self.aux_phase = "reference" if args.kl_coef and args.kl_target == "reference" else None

    def read_rows(self, rows: Rows) -> Rows:
        return rows.using(self._rewards.check_columns(rows))

    def check_row(self, row: Row, sizes: list[Size]) -> None:
        self._rewards.check_row(row)

    def begin(self, state: TrainerState) -> None:
        self._rewards.shared["trainer_state"] = state

    def plan_aux(self, policy: Shape) -> AuxJob | None:
        return None if not self.aux_phase else AuxJob() if self.args.lora_rank else AuxJob(policy, is_copy=True)

    def make_aux_models(self, policy: PreTrainedModel, sampler: Sampler) -> dict[str, AuxModel]:
        # With LoRA the reference is the policy, with its adapters off.
        copies = self.aux_phase and not self.args.lora_rank
        self.reference = frozen_copy(policy, self.args.compute_dtype) if copies else policy
        return {"reference model": AuxModel(self.reference)} if copies else {}

    def start_rewards(self, group: Callable[[], list[Rollout]]) -> None:
        if self._rewards.early:
            self._rewards.start(self._cases(group()))

    def _cases(self, rollouts: list[Rollout]) -> list[Case]:
        opening, ids = self.encoder.opening, [rollout.completion.token_ids for rollout in rollouts]
        plain = self.encoder.processor.tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [
            Case(opening + x.text, x.prompt.row, x, opening + text) for x, text in zip(rollouts, plain, strict=True)
        ]

    def reward(self, batches: list[Batch]) -> None:
        if not (rollouts := [rollout for batch in batches for rollout in batch.rollouts]):
            return
        totals, terms = self._rewards(self._cases(rollouts))
        metrics = {f"reward/{name}": scores for name, scores in terms.items()}
        metrics |= {"reward": totals, "missing_reward_share": list(map(math.isnan, totals))}
        own = slice(0)
        for batch in batches:
            own = slice(own.stop, own.stop + len(batch.rollouts))
            pairs = zip(batch.rollouts, totals[own], strict=True)
            rewards = [math.nan if batch.is_masked(rollout) else total for rollout, total in pairs]
            advantages = compute_advantages(batch.groups, rewards, self.args)
            per_rollout, spans, device = advantages.per_rollout, advantages.spans, batch.mask.device
            batch.scores = {"advantages": per_rollout.to(device), "spans": Spans(*(x.to(device) for x in spans))}
            batch.has_signal = [not is_silent for is_silent in advantages.metrics["no_signal_share"]]
            if not (self.args.kl_coef or self.args.entropy_coef):
                batch.has_gradient = (per_rollout != 0).index_fill_(0, spans.row, True).tolist()
            batch.metrics = {name: values[own] for name, values in metrics.items()} | advantages.metrics
            batch.notes = rewards, advantages
        batches[0].metrics |= {name: self._rewards.logged.pop(name) for name in list(self._rewards.logged)}

    def score(self, batches: list[Batch]) -> None:
        with adapters_off(self.reference) if self.args.lora_rank else nullcontext():
            add_logprobs("ref_logprobs", self.args, self.reference, batches)

    def shown_groups(self, batch: Batch) -> Iterator[Group]:
        return shown_groups(batch, self.encoder.vocabulary)

    def loss(self, hidden: Tensor, arguments: dict[str, Any]) -> LossOutput:
        objective, tolerance = self._objective, self.args.gradient_tolerance
        if objective.kl_target == "old" and "old_logprobs" not in arguments:
            # On a batch's first update the old policy is the current one, so the term and its gradient are 0.
            objective = replace(objective, kl_coef=0.0, kl_target="reference")
        if "top_p" in arguments:
            return nucleus_policy_loss(hidden, **arguments, objective=objective)
        return linear_policy_loss(hidden, **arguments, objective=objective, gradient_tolerance=tolerance)


class PoliaTrainer(Trainer):
    """Trains a vision-language model with POLIA.

    Args:
        model: a hub id, a folder, or a loaded image-text model, which is converted in place, by default to fp32.
        args: the settings.
        train_dataset: anything that `load_rows` takes.
        eval_dataset: likewise. By default a share of the training rows is held out.
        rewards: functions of `(completions, rows)`, or as TRL or verl take them. By default answer and format.
        options: `processing_class`, `callbacks` and `optimizers`, as in `transformers.Trainer`.
    """

    def __init__(
        self,
        model: str | Path | PreTrainedModel,
        args: PoliaConfig,
        train_dataset: RowSource,
        eval_dataset: RowSource | None = None,
        *,
        rewards: Sequence[Reward] = DEFAULT_REWARDS,
        **options: Any,
    ) -> None:
        super().__init__(model, Polia(args, rewards), train_dataset, eval_dataset, **options)
        self.add_callback(SignalWatch())
        self.add_callback(BoxWatch())
