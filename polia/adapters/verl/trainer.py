"""POLIA's advantages. verl's advantage estimators never see a token or a box, so this is a trainer."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
import transfer_queue
from tensordict import TensorDict
from verl.trainer.ppo.v1.trainer_base import register_trainer

from ...errors import PoliaError
from ...method.advantages import compute_advantages
from ...method.options import AdvantageSettings
from ...models.prompts import Prompt, PromptSettings, frame_size
from ...models.vocabulary import Vocabulary
from ...rollout.reading import Rollout, read_written
from ...segments import Segment
from ...settings.options import BoxFrame
from .samples import read_sample
from .settings import read_section, require
from .steps import GroupTrainer, means

logger = logging.getLogger(__name__)


@dataclass
class PoliaSettings(AdvantageSettings):
    box_frame: BoxFrame | None = None


@register_trainer("polia")
class PoliaTrainer(GroupTrainer):
    def __init__(self, config: Any) -> None:
        self._settings = read_section(config, "polia", PoliaSettings)
        grpo = {"algorithm.adv_estimator": "grpo", "algorithm.norm_adv_by_std_in_grpo": True}
        require(config, "POLIA's extrinsic advantage is GRPO's", grpo)
        super().__init__(config)

    def _init_tokenizer(self) -> None:
        super()._init_tokenizer()
        if self.processor is None:
            raise PoliaError("POLIA needs a vision-language model, but verl found no processor for this one")
        self._vocabulary = Vocabulary(self.processor)
        self._frame = PromptSettings(box_frame=self._settings.box_frame).completed_for(self.processor.config).box_frame

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        # verl's own step also applies the KL penalty to the rewards, and the rollout correction.
        indices = self.groups(batch)
        stored = super()._compute_advantage(batch, metrics)
        reward_field = "token_level_rewards" if self.config.algorithm.use_kl_in_reward else "rm_scores"
        data = self.fetch(stored, "responses", "loss_mask", "response_mask", reward_field)
        groups = [self._read_group(batch, group, data) for group in indices]
        if self._settings.omega and not any(group[0].prompt.row.boxes for group in groups):
            logger.warning("No row of this step has a 'boxes' column with a box in it, so the step is plain GRPO.")

        order = [index for group in indices for index in group]
        rewards = data[reward_field].to_padded_tensor(0.0).sum(dim=1)[order].tolist()
        computed = compute_advantages(groups, rewards, self._settings)
        mask = data["response_mask"].to_padded_tensor(0)
        advantages = torch.zeros(mask.shape)  # [B, T]
        advantages[order] = computed.per_token(mask.shape[1])
        advantages *= mask
        metrics.update(means("polia", computed.metrics))
        return self.store(stored, data["response_mask"], advantages=advantages, returns=advantages)

    def _read_group(self, batch: Any, indices: list[int], data: TensorDict) -> list[Rollout]:
        prompt = self._read_prompt(batch.keys[indices[0]], batch.partition_id)
        completions = (
            (data["responses"][index].tolist(), data["loss_mask"][index].bool().tolist()) for index in indices
        )
        return [read_written(prompt, ids, written, self._vocabulary) for ids, written in completions]

    def _read_prompt(self, key: str, partition: str) -> Prompt:
        """One at a time, and without its pixels: a whole step's would not fit the driver."""
        sample = transfer_queue.kv_batch_get([key], partition)
        columns = {name: sample[name][0] for name in sample.keys()}  # noqa: SIM118 - it iterates over rows
        row, size = read_sample(columns)
        frame = size
        if row.boxes:
            frame = frame_size(self._frame, size, columns["multi_modal_inputs"], self.processor.image_processor)
        return Prompt(replace(row, images=(), extra={}), Segment(torch.empty(0)), size, frame)
