"""V-Zero's own options, each class a section of `--help`."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat

from polia.data.options import Inputs
from polia.settings import Settings, option
from polia.settings.options import RolloutOptions

Negative = Literal["downsampled", "nearby", "black"]
# YAML reads a bare `off` as false.
Gate = Annotated[Literal["rollout", "token", "off"], BeforeValidator(lambda value: "off" if value is False else value)]


@dataclass(kw_only=True)
class GateSettings(Settings):
    """The teacher and the gate

    Under verl these are `+vzero.alpha=0.5` and so on.
    """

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


@dataclass(kw_only=True)
class TrainInputs(Inputs):
    """Model and data"""

    teacher: str = field(metadata={"help": "A hub id or a folder, or `self` for a copy of the model."})


@dataclass(kw_only=True)
class VZeroOptions(GateSettings, RolloutOptions):
    """The teacher and the gate"""

    loss: Literal["sampled", "exact"] = option("sampled", "The reverse KL on the sampled tokens, or on all of them.")
    teacher_decay: Annotated[float, Field(ge=0, lt=1)] | None = option(
        None, "A self-teacher is an EMA that keeps this share of itself at each step. By default it is frozen."
    )

    teacher_bits: int | None = option(None, "Quantise the teacher's decoder layers to 4 or 8 bits.")

    learning_rate: float = option(1e-6, "The learning rate.")
    lr_scheduler_type: str = option("constant", "The learning rate's schedule.")
    weight_decay: float = option(0.01, "AdamW's weight decay.")
    eval_share: float = option(0.0, "Training rows have no answers here, so give evaluation data instead.")
