"""POLIA's settings."""

from dataclasses import dataclass
from typing import Any

from polia_kernels import PolicyObjective

from ..errors import PoliaError
from ..settings.options import Aggregation
from ..training.config import RolloutConfig
from .options import PoliaOptions

# Each one's aggregation, and what else it sets in the objective.
_LOSS_TYPES: dict[str, tuple[Aggregation, dict[str, Any]]] = {
    "grpo": ("sequence_mean", {}),
    "dapo": ("token_mean", {}),
    "dr_grpo": ("constant", {}),
    "gspo": ("sequence_mean", {"ratio_level": "sequence"}),
    "cispo": ("token_mean", {"clipping": "weight", "clip_low": 1.0}),
}


@dataclass
class PoliaConfig(PoliaOptions, RolloutConfig):
    method = "polia"

    def check(self) -> None:
        super().check()
        usual = _LOSS_TYPES[self.loss_type][0]
        if self.loss_type in ("dapo", "dr_grpo") and self.aggregation not in (None, usual):
            raise PoliaError(f"loss_type {self.loss_type} means aggregation {usual}, not {self.aggregation}")
        self.aggregation = self.aggregation or usual
        if self.loss_type == "cispo":
            self.refuse_changed("with loss_type cispo, which has no lower bound", "clip_low")
        if self.objective().kl_target == "old" and self.updates_per_batch == 1:
            raise PoliaError('kl_target "old" needs updates_per_batch above 1: with one update its gradient is zero')
        if not self.kl_coef:
            self.refuse_changed("with kl_coef 0", "kl_times_ratio")
        for name in self.changed("entropy_coef", "gradient_tolerance") if self.top_p < 1 else ():
            raise PoliaError(f"{name} does not work with top_p")
        if self.dynamic_sampling and self.max_staleness:
            raise PoliaError("dynamic_sampling does not work with max_staleness")

    @property
    def nucleus(self) -> float:
        return self.top_p

    @property
    def resampling_rounds(self) -> int:
        return self.dynamic_sampling

    def objective(self) -> PolicyObjective:
        return self.build_objective(PolicyObjective, **_LOSS_TYPES[self.loss_type][1])
