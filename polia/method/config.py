"""POLIA's settings."""

from dataclasses import dataclass

from polia_kernels import PolicyObjective
from polia_kernels.objective import KlTarget

from ..errors import PoliaError
from ..settings import option
from ..training.config import RolloutConfig
from .advantages import AdvantageSettings


@dataclass
class PoliaConfig(AdvantageSettings, RolloutConfig):
    method = "polia"

    kl_coef: float = option(0.05, "Weight of the KL term. With 0, no reference model is kept.")
    kl_target: KlTarget = option("reference", "KL to the initial model, or to the one that sampled.")
    reward_weights: list[float] | None = option(None, "One per reward. By default 1.5 for answer and judge, else 1.")

    def check(self) -> None:
        super().check()
        if self.objective().kl_target == "old" and self.updates_per_batch == 1:
            raise PoliaError('kl_target "old" needs updates_per_batch above 1: with one update its gradient is zero')

    def objective(self) -> PolicyObjective:
        return self.build_objective(PolicyObjective)
