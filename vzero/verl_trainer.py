"""Computes V-Zero's gate on verl's driver, the one place that sees whole groups."""

from typing import Any

import torch
from omegaconf import open_dict
from verl.trainer.ppo.v1.trainer_base import register_trainer
from verl.workers.utils.padding import no_padding_2_padding

from polia.adapters.verl.samples import read_sample
from polia.adapters.verl.settings import read_section, require
from polia.adapters.verl.steps import GroupTrainer, means
from polia.errors import PoliaError
from polia_kernels import evidence_gate, evidence_scores

from .options import GateSettings
from .views import check_views

_LOSS = "distillation.distillation_loss"
_ACTOR = "actor_rollout_ref.actor"
_NEEDED = {
    "distillation.enabled": True,
    f"{_LOSS}.loss_mode": "vzero",
    f"{_LOSS}.use_policy_gradient": True,
    f"{_LOSS}.log_prob_min_clamp": None,
    "actor_rollout_ref.rollout.agent.agent_loop_manager_class": None,
    "actor_rollout_ref.rollout.multi_turn.enable": False,
}
# verl drops its whole policy loss without task rewards, and with it each of these.
_ONLY_WITH_REWARDS = {
    f"{_LOSS}.distillation_loss_coef": 1.0,
    f"{_ACTOR}.use_kl_loss": False,
    f"{_ACTOR}.entropy_coeff": 0,
    f"{_ACTOR}.clip_ratio": 0.2,
    f"{_ACTOR}.clip_ratio_low": 0.2,
    f"{_ACTOR}.clip_ratio_high": 0.2,
    f"{_ACTOR}.clip_ratio_c": 3.0,
    f"{_ACTOR}.policy_loss.loss_mode": "vanilla",
    "algorithm.adv_estimator": "grpo",
    "algorithm.use_kl_in_reward": False,
    "algorithm.filter_groups.enable": False,
}


@register_trainer("vzero")
class VZeroTrainer(GroupTrainer):
    def __init__(self, config: Any) -> None:
        self._settings = read_section(config, "vzero", GateSettings)
        require(config, "trainer_mode vzero trains on one turn with its own teacher views and loss", _NEEDED)
        if not config.distillation.distillation_loss.use_task_rewards:
            require(config, f"it serves the task rewards, and {_LOSS}.use_task_rewards is off", _ONLY_WITH_REWARDS)
        with open_dict(agent := config.actor_rollout_ref.rollout.agent):
            agent.agent_loop_manager_class = "vzero.verl_teacher.TwoViewManager"
        super().__init__(config)

    def _init_dataloader(self) -> None:
        super()._init_dataloader()
        if self.processor is None:
            raise PoliaError("V-Zero needs a vision-language model, but verl found no processor for this one")
        # Later, verl only logs a row's error and goes on without it. A missing column should stop the job.
        check_views(read_sample(self.train_dataset[0])[0], self._settings.negative_view)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        group_ids = torch.full((len(batch),), -1)
        for group, rollouts in enumerate(self.groups(batch)):
            group_ids[rollouts] = group
        batch = super()._compute_advantage(batch, metrics)
        data = self.fetch(batch, "prompts", "responses", "loss_mask", "teacher_logprobs")
        mask, settings = data["loss_mask"].to_padded_tensor(0).bool(), self._settings
        gate = torch.ones(mask.shape)
        if settings.gate != "off":
            views = no_padding_2_padding(data["teacher_logprobs"], data)  # [B, T, 2]
            inputs = views[..., 0], views[..., 1], mask
            options: dict[str, Any] = {"alpha": settings.alpha, "per_token": settings.gate == "token"}
            gate = evidence_gate(*inputs, group_ids, gamma=settings.gamma, **options).view(len(mask), -1)
            gate_metrics = {
                "evidence_score": evidence_scores(*inputs, gamma=settings.gamma)[group_ids >= 0].tolist(),
                "gate_spread": (gate - 1).abs()[mask[:, : gate.shape[1]]].tolist(),
            }
            metrics.update(means("vzero", gate_metrics))
        return self.store(batch, data["loss_mask"], evidence_gate=gate.expand(mask.shape))
