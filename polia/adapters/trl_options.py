"""Which of TRL's options the kernels have, and what they are called there."""

import math
from typing import Any

from torch import nn

from polia_kernels import Aggregation, PolicyObjective

from ..errors import PoliaError
from ..models.families import can_pack
from ..rollout.interface import Sampling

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
# Settings of `generate`: those that the decoder follows or that change no token, and the values that turn others off.
_FOLLOWED = (
    *("max_new_tokens", "max_length", "temperature", "top_p", "suppress_tokens", "eos_token_id", "pad_token_id"),
    *("bos_token_id", "cache_implementation", "use_cache", "transformers_version", "_from_model_config"),
    *("output_attentions", "output_hidden_states"),
)
_NEUTRAL = {"do_sample": (True,), "top_k": (0,), "min_p": (0,), "repetition_penalty": (1,), "num_beams": (1,)}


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


def prefix_obstacle(trainer: Any, model: Any) -> str | None:
    """Something that keeps a group from sharing its prompt at all."""
    adapters = getattr(trainer.accelerator.unwrap_model(trainer.model), "peft_config", {}).values()
    obstacles = {
        f"the model type {model.config.model_type}": not can_pack(model.config),
        "attention_dropout": getattr(model.config.get_text_config(), "attention_dropout", 0),
        "prompt tuning": any(adapter.is_prompt_learning for adapter in adapters),
    }
    return _first(obstacles)


def regrouping_obstacle(args: Any) -> str | None:
    """Something whose gradient depends on which rollouts share a micro-batch."""
    obstacles = {
        "loss_type bnpo": args.loss_type == "bnpo",
        "top_entropy_quantile": args.top_entropy_quantile < 1,
        "entropy_coef": args.entropy_coef or args.use_adaptive_entropy,
    }
    return _first(obstacles)


def sampling_obstacle(trainer: Any, model: Any) -> str | None:
    """Something that polia's decoder lacks."""
    obstacles = {
        "vLLM": trainer.use_vllm,
        "rollout_func": trainer.rollout_func,
        "use_transformers_continuous_batching": trainer.use_transformers_continuous_batching,
        "FSDP": trainer.is_fsdp_enabled,
        "max_completion_length None": trainer.max_completion_length is None,
    }
    if not any(obstacles.values()):
        given = model.generation_config.to_diff_dict() | trainer.generation_kwargs
        harmless = _NEUTRAL | {"min_new_tokens": (0, given["max_new_tokens"])}
        obstacles = {x: given[x] not in (None, *harmless.get(x, ())) for x in given if x not in _FOLLOWED}
    return _first(obstacles)


def sampling_of(trainer: Any) -> Sampling:
    given = trainer.generation_kwargs
    ends = given["eos_token_id"] if isinstance(given["eos_token_id"], list) else [given["eos_token_id"]]
    excluded = [*(given.get("suppress_tokens") or ()), *(ends if given.get("min_new_tokens") else ())]
    limits = given["max_new_tokens"], given["temperature"], frozenset(trainer.eos_token_ids), tuple(excluded)
    return Sampling(trainer.num_generations, *limits, top_p=given["top_p"] or 1.0)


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
