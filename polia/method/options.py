"""POLIA's own options, each class a section of `--help`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from ..data.options import Inputs
from ..errors import PoliaError
from ..scoring.judge_options import JudgeOptions
from ..settings import Settings, option
from ..settings.options import Aggregation, LoopOptions, RolloutOptions, Share


@dataclass
class TrainInputs(JudgeOptions, Inputs):
    """Rewards and advantages"""

    rewards: list[str] = field(
        default_factory=lambda: ["answer", "format"],
        metadata={"help": "answer and format (the default), boxes, judge, file.py:function or module:function."},
    )


@dataclass(kw_only=True)
class AdvantageSettings(Settings):
    """Rewards and advantages"""

    omega: float = option(1.0, "Weight of the intrinsic, per-object advantage. 0 gives GRPO.")
    extrinsic_weight: float = option(1.0, "Weight of the extrinsic, per-rollout advantage.")
    scale_rewards: bool = option(True, "Divide the extrinsic advantage by the group's standard deviation.")
    unmatched_penalty: float | None = option(
        None, "Taken from a rollout's advantage for each box that matches nothing. Unset, 0.25, or 0 with omega 0."
    )
    match_iou: Share = option(0.5, "A written box matches a true one above this IoU.")

    def check(self) -> None:
        super().check()
        if not (self.omega or self.extrinsic_weight or self.unmatched_penalty):
            raise PoliaError("omega and extrinsic_weight are both 0, so there is nothing to learn from")

    @property
    def penalty_per_box(self) -> float:
        """docs/ablations.md gives the default's reason. With omega 0 there is none, so that the method is GRPO."""
        return 0.25 * bool(self.omega) if self.unmatched_penalty is None else self.unmatched_penalty


@dataclass(kw_only=True)
class PoliaOptions(AdvantageSettings, RolloutOptions):
    """Rollouts and their loss"""

    loss_type: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = option("grpo", "The policy loss, by its paper.")
    aggregation: Aggregation | None = option(None, "How token losses are averaged. By default as loss_type has it.")  # type: ignore[assignment]
    kl_coef: float = option(0.05, "Weight of the KL term. With 0, no reference model is kept.")
    kl_target: Literal["reference", "old"] = option("reference", "KL to the initial model, or to the one that sampled.")
    kl_times_ratio: bool = option(False, "Multiply the KL term by the token's probability ratio.")
    entropy_coef: NonNegativeFloat = option(0.0, "Weight of an entropy bonus.")
    top_p: Annotated[float, Field(gt=0, le=1)] = option(1.0, "Nucleus sampling, for the sampler and the loss alike.")
    dynamic_sampling: NonNegativeInt = option(0, "Replace groups with no advantage by new prompts, up to this often.")
    reward_weights: list[float] | None = option(None, "One per reward. By default 1.5 for answer and judge, else 1.")


@dataclass(kw_only=True)
class WarmupOptions(LoopOptions):
    """Training"""

    learning_rate: float = option(2e-5, "The initial learning rate.")
    per_device_train_batch_size: PositiveInt = option(4, "Most rows in a micro-batch.")
    box_grid: PositiveInt | None = option(None, "Round the taught boxes to this many steps along each side.")
