"""verl's FSDP engine, with `linear_logprobs` as the model's head."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from verl.utils import tensordict_utils
from verl.utils.ulysses import slice_input_tensor
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead

from polia_kernels import linear_logprobs

from ...errors import PoliaError
from ...models.loading import check_head


class _Request(NamedTuple):
    token_ids: Tensor  # [B, T], shifted
    mask: Tensor  # [B, T]
    temperature: float
    with_entropy: bool


class _LogprobHead(nn.Linear):
    """It stays a module that the model calls, so that FSDP gathers its weight and reduces its gradient."""

    request: _Request | None = None
    result: Tensor | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        """With a request, [B, T, 1 or 2]: each token's log-prob, and the entropy if it was asked for."""
        if self.request is None:
            return super().forward(hidden)
        (token_ids, mask, temperature, with_entropy), self.request = self.request, None
        options: dict[str, Any] = {"bias": self.bias, "temperature": temperature, "with_entropy": with_entropy}
        scores = linear_logprobs(hidden, self.weight, token_ids, mask, **options)
        self.result = torch.stack(scores if with_entropy else [scores], dim=-1)
        return self.result


@EngineRegistry.register(model_type="polia", backend=["fsdp", "fsdp2"], device="cuda")
class PoliaEngine(FSDPEngineWithLMHead):
    def __init__(self, model_config: Any, engine_config: Any, **configs: Any) -> None:
        ignored = {
            "use_fused_kernels": model_config.use_fused_kernels,
            "entropy_checkpointing": engine_config.entropy_checkpointing,
            "entropy_from_logits_with_chunking": engine_config.entropy_from_logits_with_chunking,
            "batch_invariant": getattr(engine_config, "batch_invariant", False),  # from verl 0.10
        }
        for name, is_on in ignored.items():
            if is_on:
                raise PoliaError(f"{name} has no effect with model_type polia's own fused head; set it to False")
        # The name only served to find this class.
        model_config.model_type = "language_model"
        super().__init__(model_config=model_config, engine_config=engine_config, **configs)

    def _build_fsdp_module(self, module: Any) -> Any:
        model = module.get_base_model() if self._is_lora else module
        check_head(model)
        self._head = model.get_output_embeddings()
        self._head.__class__ = _LogprobHead
        return super()._build_fsdp_module(module)

    def prepare_model_inputs(self, micro_batch: TensorDict) -> tuple[dict[str, Any], dict[str, Any]]:
        def option(name: str, default: Any = False) -> Any:
            return tensordict_utils.get_non_tensor_data(micro_batch, name, default)

        needs_logits = {
            "calculate_sum_pi_squared": option("calculate_sum_pi_squared"),
            "score_centering": option("score_centering"),
            "a top-k distillation loss": option("distillation_use_topk"),
            "a temperature for each sample": isinstance(micro_batch["temperature"], Tensor),
        }
        for name, is_on in needs_logits.items():
            if is_on:
                raise PoliaError(f"{name} needs the logits, which model_type polia never holds")

        model_inputs, output_args = super().prepare_model_inputs(micro_batch)
        mask, present = _response_predictors(micro_batch)
        if option("use_remove_padding", True):
            token_ids = output_args["input_ids_rmpad_rolled"][None]
            mask = nn.functional.pad(mask[present], (0, output_args["pad_size"]))[None]
            mask = slice_input_tensor(mask, dim=1, padding=False) if self.use_ulysses_sp else mask
        else:
            token_ids = model_inputs["input_ids"].roll(-1, dims=1)
        self._head.request = _Request(token_ids, mask, micro_batch["temperature"], option("calculate_entropy"))
        return model_inputs, output_args

    def prepare_model_outputs(
        self, output: Any, output_args: dict[str, Any], micro_batch: TensorDict, logits_processor_func: Any
    ) -> dict[str, Tensor]:
        result, self._head.result = self._head.result, None
        if result is None or result._version or output.logits.data_ptr() != result.data_ptr():
            family = self.model_config.hf_config.model_type
            raise PoliaError(f"{family} scales or caps its logits after the head, which model_type polia does not do")
        # From here on it is what verl's own fused head returns.
        scores = SimpleNamespace(log_probs=output.logits[..., 0], entropy=output.logits[..., -1])
        micro_batch = tensordict_utils.assign_non_tensor(micro_batch.copy(), use_fused_kernels=True)
        return super().prepare_model_outputs(scores, output_args, micro_batch, logits_processor_func)


def _response_predictors(micro_batch: TensorDict) -> tuple[Tensor, Tensor]:
    """Both [B, longest]: the positions whose next token is scored, and those that hold a token.

    verl reads only a response's log-probs, so an image's and a prompt's positions need not be projected.
    """
    lengths = micro_batch["input_ids"].offsets().diff()[:, None]
    prompts = micro_batch.get("prompts", None)
    first = prompts.offsets().diff()[:, None] - 1 if prompts is not None and prompts.is_nested else 0
    positions = torch.arange(int(lengths.max()), device=lengths.device)
    return (positions >= first) & (positions < lengths - 1), positions < lengths
