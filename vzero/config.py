"""V-Zero's settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from polia.errors import PoliaError
from polia.models.prompts import VZERO_PROMPT, PromptSettings
from polia.settings import checked
from polia.training.config import RolloutConfig
from polia_kernels import DistillObjective

from .options import VZeroOptions


@dataclass
class VZeroConfig(VZeroOptions, RolloutConfig):
    method = "vzero"
    method_prompt: ClassVar[PromptSettings] = VZERO_PROMPT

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
