"""TRL's `GRPOTrainer` on the fused loss, with each image and prompt run once for its group."""

import logging
from collections.abc import Callable
from functools import wraps
from itertools import accumulate, compress
from types import MethodType
from typing import Any

import torch
import trl
from accelerate.utils import AutocastKwargs
from torch import Tensor, nn
from trl.trainer.utils import FusedCausalLMOutput

from polia_kernels import LossOutput, linear_logprobs, linear_policy_loss

from ..errors import PoliaError
from ..method.options import AdvantageSettings
from ..models.loading import patch_model
from ..rollout.transformers_backend import TransformersRollout
from ..settings.options import BoxFrame
from . import trl_options
from .trl_boxes import BoxAdvantages
from .trl_prefix import SharedPrompts, alike_inputs, regrouped

logger = logging.getLogger(__name__)

_VALUE_TOLERANCE = 1e-3
_ROW = "polia_row"  # each rollout's place in its batch, before TRL shuffles it


class GRPOTrainer(trl.GRPOTrainer):
    """Takes `trl.GRPOTrainer`'s arguments. If the data has a `boxes` column, it adds POLIA's object advantages.

    Args:
        omega: their weight, by default 1.
        unmatched_penalty: taken from a rollout's advantage for each box that matches nothing, by default 0.25.
        box_frame: what the model's coordinates count. Known families need none.
    """

    def __init__(
        self,
        *args: Any,
        omega: float | None = None,
        unmatched_penalty: float | None = None,
        box_frame: BoxFrame | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self._boxes: BoxAdvantages | None = None
        columns = getattr(self.train_dataset, "column_names", None) or next(iter(self.train_dataset or [()]))
        if "boxes" not in columns and (omega is not None or box_frame is not None):
            raise PoliaError("omega and box_frame have no effect, since the training data has no 'boxes' column")
        if unmatched_penalty is not None and ("boxes" not in columns or omega == 0):
            raise PoliaError("unmatched_penalty has no effect with omega 0, or with no 'boxes' column")
        if "boxes" in columns and omega != 0:
            trl_options.refuse_with_boxes(self.args)
            # TRL computes the extrinsic advantage.
            weights = AdvantageSettings(omega=omega or 1.0, unmatched_penalty=unmatched_penalty, extrinsic_weight=0)
            self._boxes = BoxAdvantages(self.processing_class, self.model.config, weights, box_frame)

        self._loss_arguments: dict[str, Any] | None = None  # set while a forward is to compute the fused loss
        self._fused: LossOutput
        models = [self.accelerator.unwrap_model(model) for model in (self.model, self.ref_model) if model is not None]
        models = [model.get_base_model() if hasattr(model, "get_base_model") else model for model in models]
        self._share_prefix(models, obstacle := trl_options.head_obstacle(self, models[0]))
        if obstacle:
            logger.warning("polia's kernels lack %s, so TRL's own head and loss run.", obstacle)
        else:
            for model in models:
                model.forward = MethodType(self._with_our_head(model.forward, type(model)), model)
            if obstacle := trl_options.loss_obstacle(self):
                logger.warning("polia's fused loss lacks %s, so TRL's own loss runs on polia's log-probs.", obstacle)
        self.fuses_loss = obstacle is None

    def _share_prefix(self, models: list[Any], head_obstacle: str | None) -> None:
        """Sets `shares_prefix`, for the passes through the model, and `shares_sampling`."""
        args, obstacle = self.args, head_obstacle or trl_options.prefix_obstacle(self, models[0])
        sampling = obstacle or trl_options.sampling_obstacle(self, models[0])
        order = trl_options.regrouping_obstacle(args)
        self.shares_prefix, self.shares_sampling, self._regroups = not obstacle, not sampling, not (obstacle or order)
        self._prompts = SharedPrompts(
            lambda images, ids: self._get_image_inputs(images, ids.to(self.accelerator.device))
        )
        line = f"polia: {obstacle} rules out sharing, so each image and prompt runs once per rollout."
        if not obstacle:
            policy, *_ = map(patch_model, models)
            self._backend = TransformersRollout(policy)
            size = args.per_device_train_batch_size
            line = "polia: each image and prompt runs once per group in the update and in the old and reference passes"
            line += f", but sampling stays TRL's, because of {sampling}." if sampling else ", and in sampling."
            line += f" {order} needs TRL's shuffled micro-batches, so the update shares less." * bool(order)
            line += f" A micro-batch holds only {size} of a group; raise per_device_train_batch_size to share more." * (
                size < self.num_generations
            )
        if self.accelerator.is_main_process:
            logger.warning("%s", line)  # a script that configures no logging would hide a lower level

    def _tokenize_prompts(self, prompts: list[Any]) -> tuple[list[list[int]], list[Any] | None]:
        """TRL would scale each image once per rollout. A group's prompts are neighbours."""
        if not self.shares_prefix or self.environment_factories is not None:
            return super()._tokenize_prompts(prompts)
        is_new = [not index or not alike_inputs(prompt, prompts[index - 1]) for index, prompt in enumerate(prompts)]
        token_ids, images = super()._tokenize_prompts(list(compress(prompts, is_new)))
        sources = [count - 1 for count in accumulate(is_new)]
        return [list(token_ids[x]) for x in sources], images and [list(images[x]) for x in sources]

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> tuple[Any, ...]:
        if not self.shares_sampling:
            return super()._generate_single_turn(prompt_ids, images, num_generations)
        # A CUDA graph must not hold weights that autocast has cached, and frees on leaving.
        with self.accelerator.autocast(AutocastKwargs(cache_enabled=False)):
            return self._prompts.sample(self._backend, prompt_ids, images, trl_options.sampling_of(self)), None, None

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        self._sampled: dict[str, Any] | None = None
        inputs = super()._prepare_inputs(generation_batch)
        if self._sampled is None or not (self._regroups and self.model.training):
            return inputs
        count, per_step = self.args.steps_per_generation, self.args.gradient_accumulation_steps
        start = self._step - self._step % (count * self.num_iterations)
        steps = [tuple((start + x * count + i) // per_step for x in range(self.num_iterations)) for i in range(count)]
        rows = [batch[_ROW].tolist() for batch in self._buffered_inputs]
        self._buffered_inputs: list[dict[str, Any]] = regrouped(self._sampled, rows, steps)
        return self._buffered_inputs[self._step % count]

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None, None]:
        images, completions = options.get("images"), input_ids[:, -logits_to_keep:]
        # A tool's images lie within the completions.
        if not self.shares_prefix or (images and (completions == self.model.config.image_token_id).any()):
            arguments = model, input_ids, attention_mask, logits_to_keep, batch_size
            return super()._get_per_token_logps_and_entropies(*arguments, **options)
        labels, outputs = completions.masked_fill(attention_mask[:, -logits_to_keep:] == 0, -100), []
        for start in range(0, len(input_ids), size := batch_size or len(input_ids)):
            own = slice(start, start + size)
            states = self._prompts.replayer(input_ids[own], attention_mask[own], logits_to_keep, images and images[own])
            with self.accelerator.autocast():
                outputs.append(model(input_ids=input_ids[own], labels=labels[own], fused_lm_head=True, replayed=states))
        entropies = torch.cat([x.entropy for x in outputs]) if options.get("compute_entropy") else None
        return torch.cat([x.log_probs for x in outputs]), entropies, None

    def _with_our_head(self, their_forward: Callable[..., Any], kind: type[nn.Module]) -> Callable[..., Any]:
        """TRL asks for log-probs inside the model's forward, where DDP's and FSDP's hooks fire."""

        @wraps(kind.forward)  # `generate` reads the signature
        def forward(model: Any, *args: Any, fused_lm_head: bool = False, **inputs: Any) -> Any:
            if not fused_lm_head:
                return their_forward(*args, **inputs)
            if "replayed" in inputs:
                token_ids, hidden = inputs["labels"], inputs["replayed"](model)
            else:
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
        self._loss_arguments = trl_options.fused_arguments(self, inputs)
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
        self._prompts.clear()
        batch = self._sampled = super()._generate_and_score_completions(inputs)
        batch[_ROW] = torch.arange(len(batch["advantages"]))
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
