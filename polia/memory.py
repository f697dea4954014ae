"""Turns running out of memory into the name of the setting to change."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from accelerate.utils.memory import should_reduce_batch_size

from .errors import PoliaError


@contextmanager
def out_of_memory_advice(advice: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not should_reduce_batch_size(error) and "out of memory" not in str(error):
            raise
        raise PoliaError(f"out of memory; {advice()}. {str(error).splitlines()[0]:.300}") from error


def explain_out_of_memory(meter: Any, args: Any) -> AbstractContextManager[None]:
    """For training. The advice depends on the phase that `meter` was timing."""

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
