"""The settings that decide what is trained, in which precision, and where it is kept."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainingArguments

from ..errors import PoliaError
from ..planning.peaks import workspace_bytes
from ..rollout.sampler import SamplerSettings
from ..settings.options import MemoryOptions

_SHARDABLE_OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "sgd")
_LOW_BIT_OPTIMIZERS = ("adamw_torch_8bit", "adamw_torch_4bit")  # torchao's
_STOCHASTIC_ROUNDING = "bf16_stochastic_round=True"
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")  # transformers has renamed it


@dataclass
class MemoryConfig(MemoryOptions, SamplerSettings, TrainingArguments):
    _chose_optim = False

    def check(self) -> None:
        super().check()
        if self.lora_rank is None:
            self.refuse_changed("without lora_rank", "lora_alpha", "lora_targets")
        if not self.freeze_vision:
            self.refuse_changed("without freeze_vision", "vision_cache_gb")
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
