"""Turns running out of memory into the name of the setting to change."""

from contextlib import AbstractContextManager

from ..models.memory import out_of_memory_advice
from .config import TrainingConfig
from .metrics import Meter


def explain_out_of_memory(meter: Meter, args: TrainingConfig) -> AbstractContextManager[None]:
    """The advice depends on the phase that `meter` was timing."""

    def advice() -> str:
        def unused(*names: str) -> str:
            return "".join(f", or set {name}" for name in names if not getattr(args, name, False))

        tokens = f"lower micro_batch_tokens (now {args.token_budget}) or max_pixels"
        engine = "or with vLLM change vllm_memory"
        fewer_weights = unused("lora_rank", "freeze_vision", "shard")
        by_phase = {
            "rollout": f"in rollout, lower gradient_accumulation_steps, group_size or max_completion_length, {engine}",
            "total": f"in evaluation, lower per_device_eval_batch_size, {engine}",
            "update": f"in the update, {tokens}{unused('gradient_checkpointing')}{fewer_weights}",
            **{phase: f"in the {phase} pass, {tokens}" for phase in ("reference", "old_policy", "teacher")},
        }
        return by_phase.get(meter.phase or "", f"for the weights and optimiser state, use more GPUs{fewer_weights}")

    return out_of_memory_advice(advice)
