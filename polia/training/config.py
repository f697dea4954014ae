"""Settings that every trainer shares, on top of `transformers.TrainingArguments`."""

import math
import os
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from polia_kernels import Aggregation

from ..errors import PoliaError
from ..models.prompts import PromptSettings
from ..planning.peaks import workspace_bytes
from ..rollout.sampler import SamplerSettings, Share
from ..settings import checked, option, switch

# Options of transformers' Trainer that would be ignored here, or would make the result wrong.
_UNSUPPORTED = {
    *("auto_find_batch_size", "batch_eval_metrics", "bf16_full_eval", "deepspeed", "do_predict"),
    *("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object", "fp16_full_eval"),
    *("ddp_static_graph", "save_on_each_node", "include_for_metrics", "include_num_input_tokens_seen", "label_names"),
    *("label_smoothing_factor", "length_column_name", "liger_kernel_config", "neftune_noise_alpha"),
    *("parallelism_config", "prediction_loss_only", "remove_unused_columns", "torch_compile"),
    *("torch_compile_backend", "torch_compile_mode", "use_cache", "use_liger_kernel"),
    *(
        "dataloader_multiprocessing_context",
        "ddp_bucket_cap_mb",
        "ddp_broadcast_buffers",
        "debug",
        "skip_memory_metrics",
    ),
}
# For options that transformers declares and does not check.
_RANGES = {
    **dict.fromkeys(("learning_rate", "weight_decay", "max_grad_norm", "save_steps"), NonNegativeFloat),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), Annotated[float, Field(ge=0, lt=1)]),
    "adam_epsilon": PositiveFloat,
    "seed": Annotated[int, Field(ge=0, lt=2**32)],
    "train_sampling_strategy": Literal["random", "sequential"],
    "metric_for_best_model": Literal["accuracy", "iou", "eval_accuracy", "eval_iou"] | None,
}
_SHARDABLE_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd")
_LOW_BIT_OPTIMIZERS = ("adamw_torch_8bit", "adamw_torch_4bit")  # torchao's
_STOCHASTIC_ROUNDING = "bf16_stochastic_round=True"
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # transformers has renamed it

Unbounded = Annotated[float, Field(allow_inf_nan=True)]  # a limit that infinity turns off


@dataclass
class TrainingConfig(SamplerSettings, TrainingArguments):
    method: ClassVar[str]
    _chose_optim = False
    # What this method prompts with, where neither the user nor the model says otherwise.
    method_prompt: ClassVar[PromptSettings] = PromptSettings()

    eval_share: Annotated[float, Field(ge=0, le=0.5)] = option(
        0.05, "With no evaluation data, hold out about this share of the images. Up to 256 of their rows are scored."
    )
    freeze_vision: bool = option(False, "Do not train the vision tower, and cache its outputs.")
    lora_rank: PositiveInt | None = option(None, "Train LoRA adapters of this rank, and not the model's own weights.")
    lora_alpha: PositiveFloat | None = option(None, "Adapters are scaled by this over the rank. By default 2 x rank.")
    lora_targets: list[str] | None = option(None, "Layers with adapters, such as q_proj. By default all linear ones.")
    bf16_weights: bool = option(False, "Store weights in bf16. Trained ones get 8-bit AdamW with stochastic rounding.")
    gpu_memory: PositiveFloat | None = option(None, "GB of each GPU to plan for. By default what is free.")
    # Left unset, each of these five is chosen by the plan.
    shard: bool | None = switch("Spread weights and optimiser state over the processes (FSDP2). By default if needed.")
    gradient_checkpointing: bool | None = switch("Recompute activations in backward. By default if needed.")
    offload_optimizer: bool | None = switch("Keep the optimiser's state in host memory. By default if needed.")
    offload_aux_model: bool | None = switch(
        "The reference model or teacher waits in host memory. By default if needed."
    )
    micro_batch_tokens: PositiveInt | None = option(
        None, "Most tokens in one forward and backward. By default max_prompt_length + 12,288, or what fits."
    )
    save_minutes: NonNegativeFloat = option(15.0, "Minutes between checkpoints, of which two are kept. 0 for none.")

    bf16: bool | None = switch("Compute in bf16. By default, on a GPU.")
    optim: str | None = option(None, "As transformers names it. By default fused AdamW; with bf16_weights, 8-bit.")
    per_device_train_batch_size: PositiveInt = option(1, "Most prompts in a micro-batch.")
    per_device_eval_batch_size: PositiveInt | None = option(None, "Prompts evaluated at once: 16, or 256 with vLLM.")
    gradient_accumulation_steps: PositiveInt = option(1, "Batches of prompts per optimiser step.")
    dataloader_num_workers: NonNegativeInt = option(4, "Threads that load a batch's images ahead of its step.")
    num_train_epochs: PositiveFloat = option(1.0, "Passes over the training rows.")
    eval_strategy: str = option("steps", "When to evaluate: steps, epoch or no.")
    eval_steps: PositiveFloat | None = option(50, "Steps between evaluations.")
    logging_steps: NonNegativeFloat = option(1, "Steps between lines of metrics.jsonl.")
    resume_from_checkpoint: str | None = option(None, "A checkpoint, or `latest`: the output folder's last, if any.")

    def __post_init__(self) -> None:
        self.check()
        self._choose_precision()
        self.resolve()

    def resolve(self) -> None:
        """Has transformers read its own options."""
        if self.load_best_model_at_end:
            self.metric_for_best_model: str | None = self.metric_for_best_model or "accuracy"
        self._note_checkpointing()
        TrainingArguments.__post_init__(self)
        self._check_resolved()
        # With several GPUs in sight, Trainer would otherwise wrap the model in DataParallel.
        self._n_gpu: int = min(self.n_gpu, 1)

    def check(self) -> None:
        super().check()
        for setting in fields(TrainingArguments):
            value = getattr(self, setting.name)
            if setting.name in _UNSUPPORTED and value != setting.default and (value or setting.default is True):
                raise PoliaError(f"{setting.name} is not supported by polia's trainers")
        for name, hint in _RANGES.items():
            checked(name, getattr(self, name), hint)
        if self.max_steps == 0:
            raise PoliaError("max_steps must be above 0; leave it unset to go by num_train_epochs")
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise PoliaError("a schedule that follows the evaluation loss is not supported: there is no such loss")
        launched = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
        if self.fsdp or self.fsdp_config or any(launched):
            raise PoliaError("polia shards models itself: launch as for plain multi-GPU training, and set shard")
        if self.ddp_find_unused_parameters is False:
            raise PoliaError("ddp_find_unused_parameters must stay on: ranks differ in their images")
        if self.lora_rank is None:
            self.refuse_changed("without lora_rank", "lora_alpha", "lora_targets")
        self._check_memory_options()
        if not self.freeze_vision:
            self.refuse_changed("without freeze_vision", "vision_cache_gb")
        if self.save_strategy == "no":
            self.refuse_changed("with save_strategy no", "save_minutes")

    def _check_memory_options(self) -> None:
        if self.load_in_4bit and not self.lora_rank:
            raise PoliaError("4-bit weights cannot be trained themselves; with load_in_4bit, set lora_rank")
        if self.bf16_weights and (self.fp16 or self.bf16 is False):
            raise PoliaError("bf16_weights needs bf16 as the compute type")
        if self.optim is None or self._chose_optim:
            self._chose_optim = True
            self.optim = _LOW_BIT_OPTIMIZERS[0] if self.rounds_stochastically else TrainingArguments.default_optim
        if self.rounds_stochastically:
            if self.optimizer_name not in _LOW_BIT_OPTIMIZERS or "round=f" in (self.optim_args or "").lower():
                raise PoliaError(
                    f"bf16 weights lose small steps without stochastic rounding, which {self.optimizer_name} would "
                    f"lack; leave optim unset, or take {' or '.join(_LOW_BIT_OPTIMIZERS)}"
                )
            given = (self.optim_args or "").replace(" ", "").split(",")
            self.optim_args: str | None = ",".join(filter(None, dict.fromkeys([*given, _STOCHASTIC_ROUNDING])))
        for name, obstacle in self.obstacles.items():
            if obstacle and getattr(self, name):
                raise PoliaError(f"{name} does not work with {obstacle}")

    @property
    def obstacles(self) -> dict[str, str | None]:
        """For each way to save memory, the first setting that rules it out."""

        def first(*names: str, optimizers: tuple[str, ...] = ()) -> str | None:
            is_other = optimizers and self.optimizer_name not in optimizers
            other = f"optim {self.optimizer_name}; it must be one of {', '.join(optimizers)}" if is_other else None
            return next((name for name in names if getattr(self, name)), other)

        return {
            "shard": first("fp16", "load_in_4bit", "bf16_weights", optimizers=_SHARDABLE_OPTIMIZERS),
            "offload_optimizer": first("fp16", "shard", optimizers=(*_SHARDABLE_OPTIMIZERS, *_LOW_BIT_OPTIMIZERS)),
            "offload_aux_model": first("shard"),
        }

    def _choose_precision(self) -> None:
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if launched in ("bf16", "fp16") and self.bf16 is None and not self.fp16:
            setattr(self, launched, True)
        if launched != "no" and not getattr(self, launched, False):
            raise PoliaError(f"accelerate's mixed_precision is {launched}, which contradicts bf16 and fp16 here")
        # The kernels run on CPU and CUDA tensors only.
        self.use_cpu: bool = self.use_cpu or not torch.cuda.is_available()
        if self.use_cpu:
            self.refuse_changed("on a CPU", "gpu_memory")
        if self.fp16 and self.use_cpu:
            raise PoliaError("fp16 needs a GPU; use bf16")
        if self.bf16 is None:
            is_native = not self.use_cpu and torch.cuda.is_bf16_supported(including_emulation=False)
            self.bf16 = self.bf16_weights or (is_native and not self.fp16)

    def _check_resolved(self) -> None:
        """What is known only once transformers has read its own options and found the other processes."""
        if self.shard and not self.distributed:
            raise PoliaError("shard needs several processes: start them with torchrun or accelerate launch")
        if "lomo" in self.optimizer_name:
            raise PoliaError(f"{self.optimizer_name} is not supported: it steps within each micro-batch's backward")
        if self.accelerator_config != type(self.accelerator_config)():
            raise PoliaError("accelerator_config is not supported: polia loads and splits its own batches")
        if self.reentrant_checkpointing and (self.lora_rank or self.distributed):
            cause = "a vision tower's adapters may get no gradient" if self.lora_rank else "ranks cannot keep step"
            raise PoliaError(f"with use_reentrant, {cause}; set it to false")

    def steps_per_epoch(self, rows: int) -> int:
        size = self.per_device_train_batch_size * self.world_size
        batches = rows // size if self.dataloader_drop_last else math.ceil(rows / size)
        return math.ceil(batches / self.gradient_accumulation_steps)

    @property
    def steps_per_batch(self) -> int:
        return 1

    @property
    def steps_in_flight(self) -> int:
        return self.steps_per_batch

    @property
    def eval_batch_size(self) -> int:
        """Trainer's model card and loggers ask for this, and its own fails on a size that is left unset."""
        return self.per_device_eval_batch_size or 16

    @property
    def distributed(self) -> bool:
        return self.parallel_mode == ParallelMode.DISTRIBUTED

    @property
    def checkpointing_options(self) -> dict[str, Any] | None:
        """Of activation checkpointing, under either of transformers' names for it. None if it is off."""
        name = next(name for name in _CHECKPOINTING if hasattr(self, name))
        return dict(getattr(self, f"{name}_kwargs") or {}) if getattr(self, name) else None

    def _note_checkpointing(self) -> None:
        """Before transformers makes an unset option false."""
        given = [value for name in _CHECKPOINTING if (value := getattr(self, name, None)) is not None]
        self.may_checkpoint = not given
        options = [name for name in _CHECKPOINTING if getattr(self, f"{name}_kwargs", None)]
        if options and not any(given):  # the plan would otherwise turn on what has not been checked
            raise PoliaError(f"{options[0]}_kwargs has no effect without {options[0]}")
        self.__dict__.update({name: any(given[:1]) for name in _CHECKPOINTING if hasattr(self, name)})

    def turn_checkpointing_on(self) -> None:
        self.__dict__.update({name: True for name in _CHECKPOINTING if hasattr(self, name)})

    @property
    def reentrant_checkpointing(self) -> bool:
        """Off by transformers' default, but on by torch's, which applies once torch is given any option."""
        options = self.checkpointing_options or {}
        return bool(options.get("use_reentrant", options.keys() - {"every_n_layers", "offload"}))

    @property
    def token_budget(self) -> int:
        return self.micro_batch_tokens or self.max_prompt_length + 12_288

    @property
    def workspace(self) -> dict[str, int]:
        """For the fused losses. On a GPU their workspace shrinks with the micro-batch."""
        return {"workspace_bytes": workspace_bytes(self.device.type, self.token_budget)}

    @property
    def optimizer_name(self) -> str:
        return str(getattr(self.optim, "value", self.optim))

    @property
    def rounds_stochastically(self) -> bool:
        return self.bf16_weights and not self.lora_rank

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    def autocast(self, *, cache: bool = False) -> torch.autocast:
        """The `cache` holds a half-precision copy of each trained weight, so it is only for graphs that keep one."""
        dtype = self.compute_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=cache)


@dataclass
class RolloutConfig(TrainingConfig):
    """For methods that learn from their own samples."""

    group_size: Annotated[int, Field(gt=1)] = option(8, "Rollouts per prompt.")
    temperature: PositiveFloat = option(1.0, "For sampling and for the loss alike.")
    updates_per_batch: PositiveInt = option(1, "Sample the prompts of this many optimiser steps at once.")
    max_staleness: NonNegativeInt = option(
        0, "Train on the first groups to finish, and carry the others for up to this many steps. 0 is on-policy."
    )
    mask_truncated: bool = option(False, "Leave completions that hit the length limit out of rewards and loss.")
    aggregation: Aggregation = option("sequence_mean", "How token losses are averaged.")
    clip_low: Unbounded = option(0.2, "The probability ratio is clipped below at 1 - clip_low.")
    clip_high: Unbounded = option(0.2, "The probability ratio is clipped above at 1 + clip_high.")
    gradient_tolerance: Share | None = option(None, "A sparse backward in the loss, with about this relative error.")
    correct_mismatch: bool = option(
        True, "Weigh vLLM's and carried tokens by the trainer's probability over the sampler's."
    )
    importance_cap: Unbounded = option(2.0, "That weight is cut off here.")
    max_sampler_gap: Annotated[Unbounded, Field(gt=0)] = option(
        0.25, "A larger mean gap between the sampler's and the trainer's log-probs ends the run."
    )
    report_snapshots: Annotated[int, Field(ge=0, le=200)] = option(  # they all go into one page
        8, "Keep two sampled groups for the report at this many steps. 0 keeps none."
    )

    learning_rate: float = option(2e-6, "The initial learning rate.")
    gradient_accumulation_steps: PositiveInt = option(2, "Batches of prompts per optimiser step.")

    def check(self) -> None:
        super().check()
        if not self.correct_mismatch:
            self.refuse_changed("with correct_mismatch off", "importance_cap")
        if self.max_staleness:
            self.refuse_changed("with max_staleness, which samples for every step", "updates_per_batch")

    @property
    def leaves_partial(self) -> bool:
        return self.max_staleness > 0

    @property
    def vllm_options(self) -> tuple[str, ...]:
        return () if self.max_staleness else ("correct_mismatch", "importance_cap")

    @property
    def steps_in_flight(self) -> int:
        return self.updates_per_batch + self.leaves_partial

    @property
    def steps_per_batch(self) -> int:
        return self.updates_per_batch

    def build_objective(self, kind: Any) -> Any:
        """One of the kernels' objectives, from the settings that bear its fields' names."""
        try:
            return kind(**{x.name: getattr(self, x.name) for x in fields(kind) if hasattr(self, x.name)})
        except ValueError as error:
            raise PoliaError(str(error)) from None
