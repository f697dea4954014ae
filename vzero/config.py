"""V-Zero's settings."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat

from polia.errors import PoliaError
from polia.models.prompts import VZERO_PROMPT, PromptSettings
from polia.settings import Settings, checked, option
from polia.training.config import RolloutConfig
from polia_kernels import DistillObjective

from .views import Negative

# YAML reads a bare `off` as false.
Gate = Annotated[Literal["rollout", "token", "off"], BeforeValidator(lambda value: "off" if value is False else value)]


@dataclass(kw_only=True)
class GateSettings(Settings):
    """Under verl these are `+vzero.alpha=0.5` and so on."""

    gate: Gate = option("rollout", "Weigh each rollout by its evidence, or each token, or neither.")
    alpha: NonNegativeFloat = option(1.0, "The gate is 1 + alpha * z, kept within 0 and 2.")
    gamma: NonNegativeFloat = option(1.0, "Weight of tokens that the teacher likes more under the wrong crop.")
    negative: Negative = option("downsampled", "The wrong crop, for rows that bring none.")

    def check(self) -> None:
        super().check()
        if self.gate == "off":
            self.refuse_changed("with the gate off", "alpha", "gamma", "negative")

    @property
    def negative_view(self) -> str | None:
        return None if self.gate == "off" else self.negative


@dataclass
class VZeroConfig(GateSettings, RolloutConfig):
    method = "vzero"
    method_prompt: ClassVar[PromptSettings] = VZERO_PROMPT

    loss: Literal["sampled", "exact"] = option("sampled", "The reverse KL on the sampled tokens, or on all of them.")
    teacher_decay: Annotated[float, Field(ge=0, lt=1)] | None = option(
        None, "A self-teacher is an EMA that keeps this share of itself at each step. By default it is frozen."
    )

    teacher_bits: int | None = option(None, "Quantise the teacher's decoder layers to 4 or 8 bits.")

    learning_rate: float = option(1e-6, "The learning rate.")
    lr_scheduler_type: str = option("constant", "The learning rate's schedule.")
    weight_decay: float = option(0.01, "AdamW's weight decay.")
    eval_share: float = option(0.0, "Training rows have no answers here, so give evaluation data instead.")

    def check(self) -> None:
        super().check()
        checked("teacher_bits", self.teacher_bits, Literal[4, 8] | None)
        if self.loss == "exact":
            ratio_options = "clip_low", "clip_high", "correct_mismatch", "importance_cap"
            self.refuse_changed("on the exact loss, which has no ratio", *ratio_options)
        self.refuse_changed("here, since training rows' answers are never read; give evaluation data", "eval_share")
        if (self.metric_for_best_model or "").endswith("iou"):
            raise PoliaError("metric_for_best_model must be accuracy: the student writes no boxes")
        self.objective()

    def objective(self) -> DistillObjective:
        return self.build_objective(DistillObjective)
