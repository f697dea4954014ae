"""V-Zero's gated loss, as one of verl's distillation losses."""

from typing import Any

from tensordict import TensorDict
from torch import Tensor
from verl.trainer.distillation.losses import DistillationLossSettings, register_distillation_loss
from verl.utils.metric import AggregationType, Metric
from verl.workers.utils.padding import no_padding_2_padding

from polia.errors import PoliaError
from polia_kernels import DistillObjective


@register_distillation_loss(DistillationLossSettings(names="vzero", use_estimator=True))
def gated_gaps(
    config: Any, distillation_config: Any, model_output: dict[str, Tensor], data: TensorDict
) -> tuple[Tensor, dict[str, Any]]:
    """`gate * clip(logp - teacher)`, [B, T]. verl detaches it, and takes its negative as the surrogate's advantage.

    `data` is a micro-batch, with any part of a group. The trainer has already normalised the gate.
    """
    if "evidence_gate" not in data:
        raise PoliaError("loss_mode vzero needs trainer.v1.trainer_mode=vzero, which computes the gate")
    student = no_padding_2_padding(model_output["log_probs"], data)
    gaps = student - no_padding_2_padding(data["teacher_logprobs"], data)[..., 0]
    mask = data["response_mask"].to_padded_tensor(0).bool()
    metrics = {"distillation/reverse_kl": Metric(AggregationType.MEAN, gaps.detach()[mask].mean())}
    bound = DistillObjective.gap_clip
    return data["evidence_gate"].to_padded_tensor(0.0) * gaps.clamp(-bound, bound), metrics
