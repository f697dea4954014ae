"""POLIA's settings."""

import math
from dataclasses import dataclass

from polia_kernels import PolicyObjective
from polia_kernels.objective import KlTarget

from ..errors import PoliaError
from ..training.config import RolloutConfig, option


@dataclass
class PoliaConfig(RolloutConfig):
    method = "polia"

    omega: float = option(1.0, "Weight of the intrinsic, per-object advantage. 0 gives GRPO.")
    extrinsic_weight: float = option(1.0, "Weight of the extrinsic, per-rollout advantage.")
    unmatched_penalty: float = option(0.0, "Taken from a rollout's advantage for each box that matches nothing.")
    kl_coef: float = option(0.05, "Weight of the KL term. With 0, no reference model is kept.")
    kl_target: str = option("reference", "KL to the initial model, or to the one that sampled.", KlTarget)
    reward_weights: list[float] | None = option(
        None, "One per reward. By default 1.5 for answer and judge, and 1 for others."
    )

    def __post_init__(self) -> None:
        for name in ("omega", "extrinsic_weight", "unmatched_penalty", "kl_coef"):
            if not math.isfinite(getattr(self, name)):
                raise PoliaError(f"{name} must be a finite number, not {getattr(self, name)}")
        if not (self.omega or self.extrinsic_weight or self.unmatched_penalty):
            raise PoliaError("omega and extrinsic_weight are both 0, so there is nothing to learn from")
        if self.objective().kl_target == "old" and self.updates_per_batch == 1:
            raise PoliaError('kl_target "old" needs updates_per_batch above 1: with one update its gradient is zero')
        super().__post_init__()

    def objective(self) -> PolicyObjective:
        return self.build_objective(PolicyObjective)
