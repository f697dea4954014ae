"""V-Zero's settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from polia.errors import PoliaError
from polia.models.prompts import VZERO_PROMPT, PromptSettings
from polia.training.config import RolloutConfig, option
from polia_kernels import DistillObjective

from .views import Negative

Gate = Literal["rollout", "token", "off"]
Loss = Literal["sampled", "exact"]


@dataclass
class VZeroConfig(RolloutConfig):
    method = "vzero"
    method_prompt: ClassVar[PromptSettings] = VZERO_PROMPT

    gate: str = option("rollout", "Weigh each rollout by its evidence, or each token, or neither.", Gate)
    alpha: float = option(1.0, "The gate is 1 + alpha * z, kept within 0 and 2.")
    gamma: float = option(1.0, "Weight of tokens that the teacher likes more under the wrong crop.")
    negative: str = option("downsampled", "The wrong crop, for rows that bring none.", Negative)
    loss: str = option(
        "sampled", "The reverse KL, estimated from the sampled tokens or over the whole vocabulary.", Loss
    )
    teacher_decay: float | None = option(
        None, "A self-teacher keeps this share of itself at each step. By default all."
    )

    learning_rate: float = option(1e-6, "The learning rate.")
    lr_scheduler_type: str = option("constant", "The learning rate's schedule.")
    weight_decay: float = option(0.01, "AdamW's weight decay.")
    eval_share: float = option(0.0, "Training rows have no answers here, so give evaluation data instead.")

    def __post_init__(self) -> None:
        for name, choices in (("gate", Gate), ("negative", Negative), ("loss", Loss)):
            if getattr(self, name) not in get_args(choices):
                raise PoliaError(f"{name} must be one of {', '.join(get_args(choices))}, not {getattr(self, name)!r}")
        for name in ("alpha", "gamma"):
            if not 0 <= getattr(self, name) < float("inf"):
                raise PoliaError(f"{name} must be 0 or more, not {getattr(self, name)}")
        if self.teacher_decay is not None and not 0 <= self.teacher_decay < 1:
            raise PoliaError(f"teacher_decay must be at least 0 and below 1, not {self.teacher_decay}")
        if self.gate == "off":
            self.refuse_changed("with the gate off", "alpha", "gamma", "negative")
        if self.loss == "exact":
            ratio_options = "clip_low", "clip_high", "correct_mismatch", "importance_cap"
            self.refuse_changed("on the exact loss, which has no ratio", *ratio_options)
        self.refuse_changed("here, since training rows' answers are never read; give evaluation data", "eval_share")
        if (self.metric_for_best_model or "").endswith("iou"):
            raise PoliaError("metric_for_best_model must be accuracy: the student writes no boxes")
        self.objective()
        super().__post_init__()

    def objective(self) -> DistillObjective:
        return self.build_objective(DistillObjective)
