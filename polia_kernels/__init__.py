"""Fused losses and advantages: tensors in, tensors out. Imports nothing heavier than torch and triton."""

from .advantages import ObjectAdvantages, group_normalize, object_advantages
from .logprobs import linear_logprobs
from .objective import Aggregation, PolicyObjective, Spans, count_denominator
from .policy import LossOutput, linear_policy_loss, policy_loss

__all__ = [
    "Aggregation",
    "LossOutput",
    "ObjectAdvantages",
    "PolicyObjective",
    "Spans",
    "count_denominator",
    "group_normalize",
    "linear_logprobs",
    "linear_policy_loss",
    "object_advantages",
    "policy_loss",
]
