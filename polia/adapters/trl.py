"""TRL's `GRPOTrainer` on the fused loss: `from polia.adapters.trl import GRPOTrainer`."""

import logging
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch
import trl
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from polia_kernels import LossOutput, linear_logprobs, linear_policy_loss

from ..errors import PoliaError
from ..models.families import BoxFrame
from .trl_boxes import BoxAdvantages
from .trl_options import fused_arguments, head_obstacle, loss_obstacle, refuse_with_boxes

logger = logging.getLogger(__name__)

_VALUE_TOLERANCE = 1e-3


class GRPOTrainer(trl.GRPOTrainer):
    """Takes `trl.GRPOTrainer`'s arguments. If the data has a `boxes` column, it adds POLIA's object advantages.

    Args:
        omega: their weight, by default 1.
        box_frame: what the model's coordinates count. Known families need none.
    """

    def __init__(
        self, *args: Any, omega: float | None = None, box_frame: BoxFrame | None = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self._boxes: BoxAdvantages | None = None
        columns = getattr(self.train_dataset, "column_names", None) or next(iter(self.train_dataset or [()]))
        if "boxes" not in columns and (omega is not None or box_frame is not None):
            raise PoliaError("omega and box_frame have no effect, since the training data has no 'boxes' column")
        if "boxes" in columns and omega != 0:
            refuse_with_boxes(self.args)
            self._boxes = BoxAdvantages(self.processing_class, self.model.config, omega or 1.0, box_frame)

        self._loss_arguments: dict[str, Any] | None = None  # set while a forward is to compute the fused loss
        self._fused: LossOutput
        models = [self.accelerator.unwrap_model(model) for model in (self.model, self.ref_model) if model is not None]
        models = [model.get_base_model() if hasattr(model, "get_base_model") else model for model in models]
        if obstacle := head_obstacle(self, models[0]):
            logger.warning("polia's kernels lack %s, so TRL's own head and loss run.", obstacle)
        else:
            for model in models:
                model.forward = MethodType(self._with_our_head(model.forward, type(model)), model)
            if obstacle := loss_obstacle(self):
                logger.warning("polia's fused loss lacks %s, so TRL's own loss runs on polia's log-probs.", obstacle)
        self.fuses_loss = obstacle is None

    def _with_our_head(self, their_forward: Callable[..., Any], kind: type[nn.Module]) -> Callable[..., Any]:
        """TRL asks for log-probs inside the model's forward, where DDP's and FSDP's hooks fire."""

        @wraps(kind.forward)  # `generate` reads the signature
        def forward(model: Any, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
            if not fused_lm_head:
                return their_forward(*args, **inputs)
            token_ids = inputs.pop("labels")[:, 1:]
            hidden = model.base_model(*args, **inputs | {"use_cache": False}).last_hidden_state[:, :-1]
            head = model.get_output_embeddings()
            softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
            shared = {"weight": head.weight, "bias": head.bias, "temperature": self.temperature, "softcap": softcap}
            if self._loss_arguments is None:
                logprobs, entropy = linear_logprobs(
                    hidden, token_ids=token_ids, mask=token_ids != -100, with_entropy=True, **shared
                )
                return FusedCausalLMOutput(log_probs=logprobs, entropy=entropy)
            completions = hidden[:, -self._loss_arguments["mask"].shape[1] :]
            self._fused = linear_policy_loss(completions, **self._loss_arguments, **shared)
            # TRL only logs the entropy's mean here. The loss is returned so that the wrappers see its graph.
            entropy = self._fused.metrics["entropy"].expand_as(self._fused.logprobs)
            return FusedCausalLMOutput(loss=self._fused.loss, log_probs=self._fused.logprobs, entropy=entropy)

        return forward

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Any]) -> Tensor:
        if inputs["advantages"].dim() == 2:  # TRL trims a micro-batch's padding, but does not know of these
            inputs = inputs | {"advantages": inputs["advantages"][:, : inputs["completion_ids"].shape[1]]}
        if not (self.fuses_loss and self.model.training):
            return super()._compute_loss(model, inputs)
        self._loss_arguments = fused_arguments(self, inputs)
        try:
            # On detached log-probs, TRL's loss costs next to nothing and logs all its metrics.
            value = super()._compute_loss(model, inputs)
        finally:
            self._loss_arguments = None
        loss = self._fused.loss
        del self._fused
        if (loss - value).abs() > _VALUE_TOLERANCE * (value.abs() + inputs["advantages"].abs().max()) + 1e-6:
            raise PoliaError(
                f"the fused loss is {float(loss.detach()):.6g} but TRL's is {float(value):.6g}, so TRL "
                f"{trl.__version__} has an option that polia does not know; use trl.GRPOTrainer with it"
            )
        return loss

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list({*self._signature_columns, "boxes"})

    def _calculate_rewards(self, *args: Any, **options: Any) -> Tensor:
        self._rewards: Tensor = super()._calculate_rewards(*args, **options)  # [rollouts of all ranks, functions]
        return self._rewards

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if self._boxes is not None:
            totals = (self._rewards * self.reward_weights.to(self._rewards.device)).nansum(dim=1)
            rewards = torch.where(self._rewards.isnan().all(dim=1), torch.nan, totals).tolist()
            mode = "train" if self.model.training else "eval"
            size = self.num_generations if mode == "train" else self.num_generations_eval
            bonus, metrics = self._boxes(inputs, batch, rewards, size, self.accelerator.process_index)
            batch["advantages"] = batch["advantages"][:, None] + bonus.to(batch["advantages"].device)
            for name, value in metrics.items():
                self._metrics[mode][f"polia/{name}"].append(value)
        return batch
