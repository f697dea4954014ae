"""What to say about a name that is no option here: ours for one of TRL's, or else the nearest spelling."""

import difflib
from collections.abc import Collection

FROM_TRL = {
    "num_generations": "group_size",
    "beta": "kl_coef",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "steps_per_generation": "updates_per_batch, which counts optimiser steps",
    "generation_batch_size": "per_device_train_batch_size, which counts prompts, and updates_per_batch",
    "importance_sampling_level": "loss_type gspo",
    "use_bias_correction_kl": "kl_times_ratio",
    "mask_truncated_completions": "mask_truncated",
    "reward_funcs": "rewards",
    "use_vllm": "rollout vllm",
    "vllm_mode": "rollout vllm, which is always colocated",
    "vllm_gpu_memory_utilization": "vllm_memory",
    "vllm_importance_sampling_correction": "correct_mismatch",
    "vllm_importance_sampling_clip_max": "importance_cap",
    "chat_template_kwargs": "thinking",
    "shuffle_dataset": "train_sampling_strategy",
    "model_name_or_path": "model",
    "dataset_name": "data",
    "use_peft": "lora_rank",
    "peft_config": "lora_rank",
    "lora_r": "lora_rank",
    "lora_target_modules": "lora_targets",
    "dtype": "bf16_weights",
}
ONLY_IN_TRL = ("num_iterations", "top_k", "min_p", "repetition_penalty", "delta", "top_entropy_quantile")


def suggestion(name: str, names: Collection[str]) -> str:
    """The end of a message on an unknown name."""
    if (ours := FROM_TRL.get(name)) and ours.split()[0].rstrip(",") in names:
        return f"; that is TRL's name, and ours is {ours}"
    if name in ONLY_IN_TRL:
        return "; polia's trainers lack this option of TRL's, but polia.adapters.trl.GRPOTrainer takes it"
    return "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name.lower(), names, n=1))
