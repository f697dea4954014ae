"""Settings that every trainer shares, on top of `transformers.TrainingArguments`."""

import argparse
import math
import os
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, get_args

import torch
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from polia_kernels import Aggregation

from ..errors import PoliaError
from ..models.families import BoxFrame
from ..models.prompts import PromptSettings
from ..rollout.choice import BackendName, TransformersSampler

# Options of transformers' Trainer that would be ignored here, or would make the result wrong.
_UNSUPPORTED = {
    *("auto_find_batch_size", "batch_eval_metrics", "bf16_full_eval", "deepspeed", "do_predict"),
    *("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object", "fp16_full_eval"),
    *("ddp_static_graph", "save_on_each_node", "include_for_metrics", "include_num_input_tokens_seen", "label_names"),
    *("label_smoothing_factor", "length_column_name", "liger_kernel_config", "neftune_noise_alpha"),
    *("parallelism_config", "prediction_loss_only", "remove_unused_columns", "torch_compile"),
    *("torch_compile_backend", "torch_compile_mode", "use_cache", "use_liger_kernel"),
}
_SHARDABLE_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd")
_MAX_SNAPSHOTS = 200  # they all go into one page


def option(default: Any, description: str, choices: Any = None) -> Any:
    """A field that is also a command-line flag. `choices` is a Literal type."""
    return field(default=default, metadata={"help": description} | ({"choices": get_args(choices)} if choices else {}))


class CheckedSettings:
    def require_above(self, bound: float, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if value is not None and not value > bound:
                raise PoliaError(f"{name} must be above {bound}, not {value}")


@dataclass
class TrainingConfig(TrainingArguments, CheckedSettings):
    method: ClassVar[str]
    vllm_options: ClassVar[tuple[str, ...]] = ("vllm_memory",)
    # What this method prompts with, where neither the user nor the model says otherwise.
    method_prompt: ClassVar[PromptSettings] = PromptSettings()

    instruction: str | None = option(None, "Follows each question. By default the model's saved one, or the method's.")
    thinking: bool | None = option(None, "Switches a chat template's own thinking mode (Qwen3.5) on or off.")
    box_frame: str | None = option(None, "What the model's coordinates count. Known families need none.", BoxFrame)
    min_pixels: int | None = option(None, "Smaller images are scaled up to this area (Qwen families).")
    max_pixels: int | None = option(
        None, "Larger images are scaled down to this area. By default the model's saved one, or the method's."
    )
    max_prompt_length: int = option(4096, "A row with a longer prompt, image tokens included, is a bad row.")
    max_completion_length: int = option(512, "Sampling stops after this many tokens.")
    skip_bad_rows: bool = option(False, "Skip and count bad rows instead of stopping at the first.")
    eval_share: float = option(0.05, "With no evaluation data, hold out this share of the rows, up to 256.")
    freeze_vision: bool = option(False, "Do not train the vision tower.")
    lora_rank: int | None = option(None, "Train LoRA adapters of this rank, and not the model's own weights.")
    lora_alpha: float | None = option(None, "Adapters are scaled by lora_alpha / lora_rank. By default twice the rank.")
    lora_targets: list[str] | None = option(
        None, "Layers that get adapters, such as q_proj. By default all linear ones."
    )
    shard: bool = option(False, "Spread weights and optimiser state over the processes (FSDP2), in place of DDP.")
    micro_batch_tokens: int | None = option(
        None, "Most tokens in one forward and backward. By default max_prompt_length + 12,288."
    )
    rollout: str = option("auto", "What samples: by default vLLM, where it and a GPU are present.", BackendName)
    vllm_memory: float = option(0.3, "The share of the GPU's memory that vLLM takes while it samples.")

    bf16: bool | None = field(
        default=None,
        metadata={"help": "Compute in bf16 over fp32 weights. By default, on a GPU.", "nargs": "?", "const": True},
    )
    per_device_train_batch_size: int = option(1, "Most prompts in a micro-batch.")
    per_device_eval_batch_size: int | None = option(None, "Prompts per batch of evaluation: 16, or 256 with vLLM.")
    num_train_epochs: float = option(1.0, "Passes over the training rows.")
    eval_strategy: str = option("steps", "When to evaluate: steps, epoch or no.")
    eval_steps: float = option(50, "Steps between evaluations.")
    logging_steps: float = option(1, "Steps between lines of metrics.jsonl.")
    resume_from_checkpoint: str | None = option(None, "A checkpoint, or `latest`: the output folder's last, if any.")
    ddp_find_unused_parameters: bool = field(default=True, metadata={"help": argparse.SUPPRESS})
    ddp_broadcast_buffers: bool = field(default=False, metadata={"help": argparse.SUPPRESS})
    logging_nan_inf_filter: bool = option(False, "Hide losses that are not finite from the log.")

    def __post_init__(self) -> None:
        for setting in fields(TrainingArguments):
            value = getattr(self, setting.name)
            if setting.name in _UNSUPPORTED and value != setting.default and (value or setting.default is True):
                raise PoliaError(f"{setting.name} is not supported by polia's trainers")
        self._check_scaling()
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise PoliaError("train_sampling_strategy must be random or sequential")
        self.require_above(0, "max_prompt_length", "max_completion_length", "min_pixels", "max_pixels")
        self.require_above(0, "per_device_train_batch_size", "per_device_eval_batch_size")
        self.require_above(0, "gradient_accumulation_steps", "num_train_epochs")
        if not 0 <= self.eval_share <= 0.5:
            raise PoliaError(f"eval_share must be from 0 to 0.5, not {self.eval_share}")
        if not 0 <= self.seed < 2**32:
            raise PoliaError(f"seed must be from 0 to 2**32 - 1, not {self.seed}")
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise PoliaError("a schedule that follows the evaluation loss is not supported: there is no such loss")
        if self.load_best_model_at_end:
            self.metric_for_best_model: str | None = self.metric_for_best_model or "accuracy"
        if (self.metric_for_best_model or "iou").removeprefix("eval_") not in ("accuracy", "iou"):
            raise PoliaError(f"metric_for_best_model must be accuracy or iou, not {self.metric_for_best_model}")

        self._adopt_launcher_precision()
        # The kernels run on CPU and CUDA tensors only.
        self.use_cpu: bool = self.use_cpu or not torch.cuda.is_available()
        if self.use_cpu and self.fp16:
            raise PoliaError("fp16 needs a GPU")
        if self.bf16 is None:
            self.bf16 = not self.use_cpu and not self.fp16 and torch.cuda.is_bf16_supported(including_emulation=False)
        super().__post_init__()
        self._check_ranks()
        if self.lora_rank and self.reentrant_checkpointing:
            raise PoliaError("with use_reentrant, a vision tower's adapters may get no gradient; set it to false")
        # With several GPUs in sight, Trainer would otherwise wrap the model in DataParallel.
        self._n_gpu: int = min(self.n_gpu, 1)

    def _adopt_launcher_precision(self) -> None:
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if launched in ("bf16", "fp16") and self.bf16 is None and not self.fp16:
            setattr(self, launched, True)
        if launched != "no" and not getattr(self, launched, False):
            raise PoliaError(f"accelerate's mixed_precision is {launched}, which contradicts bf16 and fp16 here")
        if self.shard and self.fp16:
            raise PoliaError("shard does not support fp16; use bf16")

    def _check_ranks(self) -> None:
        if self.shard and not self.distributed:
            raise PoliaError("shard needs several processes: start them with torchrun or accelerate launch")
        if self.shard and self.optim.value not in _SHARDABLE_OPTIMIZERS:
            raise PoliaError(f"with shard, optim must be one of {', '.join(_SHARDABLE_OPTIMIZERS)}")
        if self.distributed and self.accelerator_config.dispatch_batches:
            raise PoliaError("dispatch_batches is not supported: each process reads its own rows")
        if self.distributed and self.reentrant_checkpointing:
            raise PoliaError("use_reentrant is not supported on several processes; set it to false")

    def _check_scaling(self) -> None:
        launched_with = (
            os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED")
        )
        if self.fsdp or self.fsdp_config or any(launched_with):
            raise PoliaError("polia shards models itself: launch as for plain multi-GPU training, and set shard")
        if self.shard:
            self.refuse_changed("with shard", "ddp_bucket_cap_mb")
        if not self.ddp_find_unused_parameters or self.ddp_broadcast_buffers:
            raise PoliaError(
                "ddp_find_unused_parameters must stay on and ddp_broadcast_buffers off: ranks differ in their "
                "images and in their number of micro-batches"
            )
        self.require_above(0, "lora_rank", "lora_alpha", "micro_batch_tokens", "vllm_memory")
        if self.lora_rank is None:
            self.refuse_changed("without lora_rank", "lora_alpha", "lora_targets")
        if not self.vllm_memory < 1:
            raise PoliaError(f"vllm_memory is a share of the GPU, so it must be below 1, not {self.vllm_memory}")

    def refuse_changed(self, reason: str, *names: str) -> None:
        for setting in fields(self):
            if setting.name in names and getattr(self, setting.name) != setting.default:
                raise PoliaError(f"{setting.name} has no effect {reason}")

    def steps_per_epoch(self, rows: int) -> int:
        size = self.per_device_train_batch_size * self.world_size
        batches = rows // size if self.dataloader_drop_last else math.ceil(rows / size)
        return math.ceil(batches / self.gradient_accumulation_steps)

    @property
    def steps_per_batch(self) -> int:
        return 1

    @property
    def eval_batch_size(self) -> int:
        """Trainer's model card and loggers ask for this, and its own fails on a size that is left unset."""
        return self.per_device_eval_batch_size or TransformersSampler.batch_size

    @property
    def distributed(self) -> bool:
        return self.parallel_mode == ParallelMode.DISTRIBUTED

    @property
    def reentrant_checkpointing(self) -> bool:
        """Off by transformers' default, but on by torch's, which applies once torch is given any option."""
        options = getattr(self, "activation_checkpointing_kwargs", None) or self.gradient_checkpointing_kwargs or {}
        return bool(options.get("use_reentrant", options.keys() - {"every_n_layers", "offload"}))

    @property
    def token_budget(self) -> int:
        return self.micro_batch_tokens or self.max_prompt_length + 12_288

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    @property
    def prompt_settings(self) -> PromptSettings:
        return PromptSettings(**{setting.name: getattr(self, setting.name) for setting in fields(PromptSettings)})


@dataclass
class RolloutConfig(TrainingConfig):
    """For methods that learn from their own samples."""

    vllm_options = ("vllm_memory", "correct_mismatch", "importance_cap", "max_sampler_gap")

    group_size: int = option(8, "Rollouts per prompt.")
    temperature: float = option(1.0, "For sampling and for the loss alike.")
    updates_per_batch: int = option(1, "Sample the prompts of this many optimiser steps at once.")
    mask_truncated: bool = option(False, "Leave completions that hit the length limit out of rewards and loss.")
    aggregation: str = option("sequence_mean", "How token losses are averaged.", Aggregation)
    clip_low: float = option(0.2, "The probability ratio is clipped below at 1 - clip_low.")
    clip_high: float = option(0.2, "The probability ratio is clipped above at 1 + clip_high.")
    gradient_tolerance: float | None = option(None, "A sparse backward in the loss, with about this relative error.")
    correct_mismatch: bool = option(True, "Weigh vLLM's tokens by the trainer's probability over the engine's.")
    importance_cap: float = option(2.0, "That weight is cut off here.")
    max_sampler_gap: float = option(0.25, "A larger mean gap between vLLM's and the trainer's log-probs ends the run.")
    report_snapshots: int = option(8, "Keep two sampled groups for the report at this many steps. 0 keeps none.")

    learning_rate: float = option(2e-6, "The initial learning rate.")
    gradient_accumulation_steps: int = option(2, "Batches of prompts per optimiser step.")

    def __post_init__(self) -> None:
        self.require_above(1, "group_size")
        self.require_above(0, "temperature", "updates_per_batch", "max_sampler_gap")
        if not 0 <= self.report_snapshots <= _MAX_SNAPSHOTS:
            raise PoliaError(f"report_snapshots must be from 0 to {_MAX_SNAPSHOTS}, not {self.report_snapshots}")
        if self.gradient_tolerance is not None and not 0 < self.gradient_tolerance < 1:
            raise PoliaError(f"gradient_tolerance must be above 0 and below 1, not {self.gradient_tolerance}")
        if not self.correct_mismatch:
            self.refuse_changed("with correct_mismatch off", "importance_cap")
        super().__post_init__()

    @property
    def steps_per_batch(self) -> int:
        return self.updates_per_batch

    def build_objective(self, kind: Any) -> Any:
        """One of the kernels' objectives, from the settings that bear its fields' names."""
        try:
            return kind(
                **{setting.name: getattr(self, setting.name) for setting in fields(kind) if hasattr(self, setting.name)}
            )
        except ValueError as error:
            raise PoliaError(str(error)) from None
