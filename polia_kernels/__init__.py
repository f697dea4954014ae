"""Fused losses and advantages: tensors in, tensors out. Imports nothing heavier than torch and triton."""

from .advantages import ObjectAdvantages, group_normalize, object_advantages
from .distill import evidence_gate, evidence_scores, linear_distill_loss, linear_reverse_kl
from .fused import LossOutput
from .logprobs import linear_logprobs
from .objective import Aggregation, DistillObjective, PolicyObjective, Spans, count_denominator
from .policy import linear_policy_loss, policy_loss

__all__ = [
    "Aggregation",
    "DistillObjective",
    "LossOutput",
    "ObjectAdvantages",
    "PolicyObjective",
    "Spans",
    "count_denominator",
    "evidence_gate",
    "evidence_scores",
    "group_normalize",
    "linear_distill_loss",
    "linear_logprobs",
    "linear_policy_loss",
    "linear_reverse_kl",
    "object_advantages",
    "policy_loss",
]
