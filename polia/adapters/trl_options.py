"""Which of TRL's options the kernels have, and what they are called there."""

import math
from typing import Any

from torch import nn

from polia_kernels import Aggregation, PolicyObjective

from ..errors import PoliaError

_AGGREGATIONS: dict[str, Aggregation] = {
    "grpo": "sequence_mean",
    "luspo": "sequence_sum",
    "dr_grpo": "constant",
    **dict.fromkeys(("bnpo", "dapo", "cispo"), "token_mean"),
}
# Settings by which a model changes its logits after the head.
_LOGIT_SETTINGS = (
    *("logit_scale", "logits_scaling", "output_multiplier", "lm_head_multiplier"),
    *("logits_mup_width_multiplier", "unpadded_vocab_size"),
)


def _first(obstacles: dict[str, Any]) -> str | None:
    return next((name for name, present in obstacles.items() if present), None)


def head_obstacle(trainer: Any, model: Any) -> str | None:
    """Something that even `linear_logprobs` lacks."""
    text, engine = model.config.get_text_config(), getattr(trainer, "vllm_generation", None)
    obstacles = {
        "cast_lm_head_to_fp32": trainer.args.cast_lm_head_to_fp32,
        "router_aux_loss_coef": trainer.aux_loss_enabled,
        "top-k and top-p replayed from vLLM": getattr(engine, "return_sampling_mask", False),
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "a model spread by device_map": len(set(getattr(model, "hf_device_map", {}).values())) > 1,
        "a head that is not a plain linear layer": not isinstance(model.get_output_embeddings(), nn.Linear),
        **{name: getattr(text, name, None) not in (None, 1) for name in _LOGIT_SETTINGS},
    }
    return _first(obstacles)


def loss_obstacle(trainer: Any) -> str | None:
    """Something that `linear_policy_loss` lacks."""
    args = trainer.args
    corrects, cispo = args.use_vllm and args.vllm_importance_sampling_correction, args.loss_type == "cispo"
    mode = args.vllm_importance_sampling_mode
    obstacles = {
        f"loss_type {args.loss_type}": args.loss_type not in _AGGREGATIONS,
        "top_entropy_quantile": args.top_entropy_quantile < 1,
        "off_policy_mask_threshold": args.off_policy_mask_threshold is not None,
        "TRL's way of averaging entropy_coef": args.entropy_coef or args.use_adaptive_entropy,
        "an epsilon_high below 1 for CISPO": cispo and trainer.epsilon_high < 1,
        "a delta within the clip range": not cispo and (args.delta or math.inf) <= 1 + trainer.epsilon_high,
        f"vllm_importance_sampling_mode {mode}": corrects and mode != "token_truncate",
        "vllm_importance_sampling_clip_min": corrects and args.vllm_importance_sampling_clip_min,
        "token weights on a sequence-level ratio": corrects and args.importance_sampling_level == "sequence",
    }
    return _first(obstacles)


def refuse_with_boxes(args: Any) -> None:
    obstacles = {
        'importance_sampling_level "sequence"': args.importance_sampling_level == "sequence",
        'loss_type "vespo"': args.loss_type == "vespo",
        "off_policy_mask_threshold": args.off_policy_mask_threshold is not None,
    }
    if name := _first(obstacles):
        raise PoliaError(f"in TRL, {name} takes one advantage per rollout; drop it, or pass omega=0 to ignore boxes")


def fused_arguments(trainer: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Those of `linear_policy_loss` that give TRL's training loss on this micro-batch."""
    args, cispo = trainer.args, trainer.loss_type == "cispo"
    mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
    micro_batches = trainer.accelerator.num_processes * args.steps_per_generation
    counts = {"bnpo": mask.sum().clamp_min(1), "dr_grpo": len(mask) * trainer.max_completion_length}
    counts |= dict.fromkeys(("dapo", "cispo"), inputs["num_items_in_batch"].clamp_min(1) / micro_batches)
    corrects = args.use_vllm and args.vllm_importance_sampling_correction
    objective = PolicyObjective(
        clip_low=1.0 if cispo else trainer.epsilon_low,
        clip_high=trainer.epsilon_high - cispo,  # for CISPO it is the bound itself
        kl_coef=trainer.beta,
        aggregation=_AGGREGATIONS[trainer.loss_type],
        importance_cap=args.vllm_importance_sampling_clip_max or math.inf,
        dual_clip=math.inf if cispo else args.delta or math.inf,
        ratio_level=args.importance_sampling_level,
        clipping="weight" if cispo else "update",
        kl_times_ratio=args.use_bias_correction_kl,
    )
    return {
        "token_ids": inputs["completion_ids"],
        "mask": mask,
        "advantages": inputs["advantages"],
        "old_logprobs": inputs.get("old_per_token_logps"),
        "ref_logprobs": inputs.get("ref_per_token_logps"),
        "sampler_logprobs": inputs["sampling_per_token_logps"] if corrects else None,
        "denominator": counts.get(trainer.loss_type, len(mask)) * trainer.current_gradient_accumulation_steps,
        "objective": objective,
    }
