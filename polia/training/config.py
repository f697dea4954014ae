"""Settings that every trainer shares, on top of `transformers.TrainingArguments`."""

import math
import os
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from ..errors import PoliaError
from ..models.prompts import PromptSettings
from ..settings import checked
from ..settings.options import LoopOptions, RolloutOptions
from .memory_config import MemoryConfig

# Options of transformers' Trainer that would be ignored here, or would make the result wrong.
_UNSUPPORTED = {
    *("auto_find_batch_size", "batch_eval_metrics", "bf16_full_eval", "deepspeed", "do_predict"),
    *("eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object", "fp16_full_eval"),
    *("ddp_static_graph", "save_on_each_node", "include_for_metrics", "include_num_input_tokens_seen", "label_names"),
    *("label_smoothing_factor", "length_column_name", "liger_kernel_config", "neftune_noise_alpha"),
    *("parallelism_config", "prediction_loss_only", "remove_unused_columns", "torch_compile"),
    *("torch_compile_backend", "torch_compile_mode", "use_cache", "use_liger_kernel"),
    *("dataloader_multiprocessing_context", "ddp_bucket_cap_mb", "ddp_broadcast_buffers"),
    *("debug", "skip_memory_metrics"),
}
# For options that transformers declares and does not check.
_RANGES = {
    **dict.fromkeys(("learning_rate", "weight_decay", "max_grad_norm", "save_steps"), NonNegativeFloat),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), Annotated[float, Field(ge=0, lt=1)]),
    "augment": list[Literal["colour", "move", "flip"]] | None,
    "adam_epsilon": PositiveFloat,
    "seed": Annotated[int, Field(ge=0, lt=2**32)],
    "train_sampling_strategy": Literal["random", "sequential"],
    "metric_for_best_model": Literal["accuracy", "iou", "eval_accuracy", "eval_iou"] | None,
}


@dataclass
class TrainingConfig(LoopOptions, MemoryConfig):
    method: ClassVar[str]
    # What this method prompts with, where neither the user nor the model says otherwise.
    method_prompt: ClassVar[PromptSettings] = PromptSettings()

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
        if (part := self.image_range) is not None and not (len(part) == 2 and 0 <= part[0] < part[1] <= 1):
            raise PoliaError(f"image_range must be two rising numbers from 0 to 1, not {part}")
        if self.max_steps == 0:
            raise PoliaError("max_steps must be above 0; leave it unset to go by num_train_epochs")
        if self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
            raise PoliaError("a schedule that follows the evaluation loss is not supported: there is no such loss")
        launched = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
        if self.fsdp or self.fsdp_config or any(launched):
            raise PoliaError("polia shards models itself: launch as for plain multi-GPU training, and set shard")
        if self.ddp_find_unused_parameters is False:
            raise PoliaError("ddp_find_unused_parameters must stay on: ranks differ in their images")
        if self.save_strategy == "no":
            self.refuse_changed("with save_strategy no", "save_minutes")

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


@dataclass
class RolloutConfig(RolloutOptions, TrainingConfig):
    """For methods that learn from their own samples."""

    def check(self) -> None:
        super().check()
        if not self.correct_mismatch:
            self.refuse_changed("with correct_mismatch off", "importance_cap")
        named = {self.report_to} if isinstance(self.report_to, str) else set(self.report_to or ())
        if self.log_completions and named.isdisjoint(("tensorboard", "wandb", "all")):
            raise PoliaError("log_completions has no effect unless report_to has tensorboard or wandb")
        if self.max_staleness:
            self.refuse_changed("with max_staleness, which samples for every step", "updates_per_batch")

    @property
    def resampling_rounds(self) -> int:
        return 0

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

    def build_objective(self, kind: Any, **fixed: Any) -> Any:
        """One of the kernels' objectives, from the settings that bear its fields' names."""
        try:
            return kind(**{x.name: getattr(self, x.name) for x in fields(kind) if hasattr(self, x.name)} | fixed)
        except ValueError as error:
            raise PoliaError(str(error)) from None
