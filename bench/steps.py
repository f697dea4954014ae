"""Runs polia's and TRL's trainers on the same work, and times each step by phase."""

import gc
import math
import re
import time
import zlib
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TrainerCallback

from bench import shapes
from bench.conftest import DEVICE
from bench.shapes import Shape
from polia import PoliaConfig, PoliaTrainer
from polia.errors import PoliaError
from polia.models.gpu_layers import batch_tower_windows
from vzero import VZeroConfig, VZeroTrainer

ON_GPU = DEVICE.type == "cuda"
COMPUTE_DTYPE = torch.bfloat16 if ON_GPU else torch.float32
_PEAK_RESET = Path("/proc/self/clear_refs")


@dataclass(frozen=True)
class Work:
    """One optimiser step."""

    shape: Shape
    prompts: int
    group_size: int = 16
    prompt_tokens: int = 400
    image_tokens: int = 256
    crop_tokens: int = 64
    completion_tokens: int = 150
    steps: int = 4  # the first is a warm-up

    @property
    def rollouts(self):
        return self.prompts * self.group_size

    def __str__(self):
        group = f"{self.prompt_tokens} + {self.group_size} x {self.completion_tokens} tokens"
        return f"{self.shape.name}, {self.prompts} x ({group})"

    def row(self, processor):
        return shapes.make_row(self.shape, processor, self.prompt_tokens, self.image_tokens, self.crop_tokens)


def work_for(method, size):
    """POLIA's paper trains Qwen2.5-VL, and V-Zero's Qwen3.5."""
    model = {"grpo": shapes.QWEN2_5_3B, "distill": shapes.QWEN3_5_4B}[method]
    standard = Work(Shape(model), prompts=2) if ON_GPU else Work(Shape(model, 4, 8), prompts=1, steps=3)
    return {
        "standard": standard,
        "long": replace(standard, group_size=8, prompt_tokens=1200, image_tokens=1024, completion_tokens=300),
        "dry": Work(Shape(model, 16, 18), 2, 2, 64, 16, 4, 4, steps=2),
    }[size]


def now():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class _LastStepDone(Exception):
    """Leaves `train` before it saves the model."""


class StepClock(TrainerCallback):
    """A step lasts from one log line to the next, so it includes loading data and logging."""

    def __init__(self):
        self.seconds = []  # for each step, by phase
        self.logs = []
        self._phases = defaultdict(float)

    def time_calls(self, owner, method, phase, when=lambda *_: True):
        """For a trainer that does not log its phases."""
        original = getattr(owner, method)

        @wraps(original)
        def timed(*arguments, **options):
            start = now()
            result = original(*arguments, **options)
            if when(*arguments):
                self._phases[phase] += now() - start
            return result

        setattr(owner, method, timed)

    def on_train_begin(self, *_, **__):
        self._start = now()

    def on_step_begin(self, *_, **__):
        self._update_start = now()

    def on_step_end(self, *_, **__):
        # TRL samples, and runs its teacher, within this time. polia logs its own figure.
        others = self._phases.pop("before update", 0.0) + self._phases.get("teacher", 0.0)
        self._phases["update"] = now() - self._update_start - others

    def on_log(self, args, state, control, logs, **_):
        logged = {name.removeprefix("seconds/"): value for name, value in logs.items() if name.startswith("seconds/")}
        logged.pop("optimizer", None)  # a part of the update
        self.seconds.append({**self._phases, **logged, "step": now() - self._start})
        self.logs.append(dict(logs))
        self._phases.clear()
        if state.global_step == state.max_steps:
            raise _LastStepDone
        self._start = now()


def optimizer():
    """AdamW's state for 4B weights, with a teacher and activations, does not fit on an 80 GB card."""
    return "sgd" if ON_GPU and torch.cuda.mem_get_info()[1] < 120 << 30 else "adamw_torch_fused"


def _common_settings(work, folder):
    return {
        "output_dir": str(folder),
        "max_steps": work.steps,
        "max_completion_length": work.completion_tokens,
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "optim": optimizer(),
        "learning_rate": 1e-6 if optimizer() != "sgd" else 1e-2,
        "weight_decay": 0.0,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "eval_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _engine_in_compute_dtype(vllm):
    """TRL has no setting for this, and by itself vLLM would sample an fp32 model in bf16."""
    if not vllm:
        return nullcontext()
    engine = import_module("vllm").LLM
    return patch("trl.generation.vllm_generation.LLM", partial(engine, dtype=COMPUTE_DTYPE))


def _distinct_rewards(texts):
    """No group is tied, so no rollout can be skipped."""
    return [zlib.crc32(text.encode()) / 2**32 for text in texts]


def polia_trainer(work, processor, folder, method, parts, vllm=False, **settings):
    """`parts` is the number of micro-batches."""
    settings |= _common_settings(work, folder) | shapes.prompt_settings(work.shape, work.image_tokens)
    settings |= {"per_device_train_batch_size": work.prompts, "gradient_accumulation_steps": 1}
    packed_tokens = work.prompts * work.prompt_tokens + work.rollouts * work.completion_tokens
    settings |= {"micro_batch_tokens": packed_tokens // parts, "group_size": work.group_size}
    settings |= {"rollout": "vllm" if vllm else "transformers", "report_snapshots": 0}
    model, row = shapes.make_model(work.shape, processor, DEVICE), work.row(processor)
    rows = [{"question": row.question, "image": row.images[0], "boxes": row.boxes}] * work.prompts * work.steps
    if method == "grpo":

        def reward(completions, rows):
            return _distinct_rewards(completions)

        config = PoliaConfig(kl_coef=0.0, **settings)
        trainer = PoliaTrainer(model, config, rows, rewards=[reward], processing_class=processor)
    else:
        teacher = shapes.make_model(work.shape, processor, DEVICE, COMPUTE_DTYPE, seed=1)
        processors = {"processing_class": processor, "teacher_processor": processor}
        # With this alpha no gate reaches 0, so here too no rollout is skipped.
        config = VZeroConfig(alpha=1 / math.sqrt(work.group_size), **settings)
        trainer = VZeroTrainer(model, config, rows, teacher=teacher, **processors)
    trainer.sampler.stop_ids = frozenset()
    return trainer, StepClock()


def trl_trainer(work, processor, folder, method, parts, vllm=False, weights=torch.float32, our_loss=False, **settings):
    import datasets
    import trl

    if our_loss:
        from polia.adapters.trl import GRPOTrainer
    else:
        from trl import GRPOTrainer

    settings |= _common_settings(work, folder)
    settings |= {"per_device_train_batch_size": work.rollouts // parts, "gradient_accumulation_steps": parts}
    # Each of these is faster than TRL's default.
    settings |= {"gradient_checkpointing": False, "pad_to_multiple_of": None}
    settings |= {"generation_kwargs": {"ignore_eos": True} if vllm else {"min_new_tokens": work.completion_tokens}}
    if vllm:
        length = work.prompt_tokens + work.completion_tokens
        settings |= {"use_vllm": True, "vllm_max_model_length": 2 * length, "vllm_gpu_memory_utilization": 0.2}
    row = work.row(processor)
    examples = {"prompt": [[{"role": "user", "content": row.question}]], "image": [row.images[0]]}
    # The distillation trainer has no groups, so it gets each prompt once for each rollout.
    count = (work.prompts if method == "grpo" else work.rollouts) * work.steps
    shared = {"train_dataset": datasets.Dataset.from_dict(examples).select([0] * count), "processing_class": processor}

    policy = shapes.make_model(work.shape, processor, DEVICE, weights)
    if vllm:  # TRL starts its engine from a folder
        policy.name_or_path = policy.config.name_or_path = str(folder.with_name("initial"))
        policy.save_pretrained(policy.name_or_path)
        processor.save_pretrained(policy.name_or_path)
    # In place of the flash-attn package, without which the tower would make one call for each window.
    batch_tower_windows(policy)
    clock = StepClock()
    if method == "grpo":

        def reward(completions, **_):
            return _distinct_rewards(completion[0]["content"] for completion in completions)

        config = trl.GRPOConfig(num_generations=work.group_size, beta=0.0, loss_type="grpo", **settings)
        with _engine_in_compute_dtype(vllm):
            trainer = GRPOTrainer(policy, reward, config, **shared)
    else:
        teacher = shapes.make_model(work.shape, processor, DEVICE, COMPUTE_DTYPE, seed=1)
        batch_tower_windows(teacher)
        config = trl.DistillationConfig(beta=1.0, **settings)
        with _engine_in_compute_dtype(vllm):
            trainer = trl.DistillationTrainer(policy, teacher, config, **shared)
        clock.time_calls(trainer, "_get_last_hidden_state", "teacher", when=lambda model, *_: model is teacher)
    clock.time_calls(trainer, "_generate", "rollout")
    clock.time_calls(trainer, "_generate_and_score_completions", "before update")
    return trainer, clock


@dataclass(frozen=True)
class Timing:
    seconds: dict[str, list[float]]  # by phase, for each step after the warm-up
    details: dict[str, Any]


def time_steps(work, side, method, folder, callbacks=(), **settings):
    """`side` is polia or trl, `method` grpo or distill. On a GPU each gets the largest micro-batches that fit."""
    processor = shapes.make_processor(work.shape)
    make_trainer = polia_trainer if side == "polia" else trl_trainer
    parts, most = (1, work.prompts) if side == "polia" else (_trl_parts(work), work.rollouts)
    # cuDNN's attention builds a plan for each new length, which would slow `generate` down.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    modeling = import_module(f"transformers.models.{work.shape.family}.modeling_{work.shape.family}")
    while True:
        _reset_peak_memory()
        try:
            # Liger replaces names in the model's module, which the next row must not inherit.
            with sdpa_kernel(backends), patch.dict(vars(modeling)):
                clock = _train(
                    *make_trainer(work, processor, folder / str(parts), method, parts, **settings), callbacks
                )
            break
        except (torch.OutOfMemoryError, PoliaError) as error:
            if parts >= most or not any(isinstance(one, torch.OutOfMemoryError) for one in (error, error.__cause__)):
                raise
        parts *= 2
    _check(work, side, clock.logs)
    details = {"micro_batches": parts, "optimizer": optimizer(), "first_step_seconds": clock.seconds[0]["step"]}
    if side == "polia":
        details["sampler_gap"] = max(log["sampler_gap"] for log in clock.logs)
    details |= _peak_memory()
    return Timing({phase: [step[phase] for step in clock.seconds[1:]] for phase in clock.seconds[-1]}, details)


def _reset_peak_memory():
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    elif _PEAK_RESET.exists():
        _PEAK_RESET.write_text("5")


def _peak_memory():
    """On a CPU, of the whole process, with whatever its allocator kept from earlier rows. Only Linux tells."""
    if ON_GPU:
        return {"gpu": torch.cuda.get_device_name(), "peak_bytes": torch.cuda.max_memory_allocated()}
    if not _PEAK_RESET.exists():
        return {}
    return {"peak_bytes": 1024 * int(re.search(r"VmHWM:\s*(\d+)", _PEAK_RESET.with_name("status").read_text())[1])}


def _trl_parts(work):
    """Where the search starts. A CPU is fastest with activations that stay in its cache."""
    return 1 if ON_GPU else work.rollouts


def _train(trainer, clock, callbacks):
    weight = trainer.model.get_decoder().layers[0].mlp.up_proj.weight
    before = weight.detach().clone()
    for callback in (clock, *callbacks):
        trainer.add_callback(callback)
    with suppress(_LastStepDone):
        trainer.train()
    assert not torch.equal(weight, before)
    return clock


def _check(work, side, logs):
    assert len(logs) == work.steps
    for number, log in enumerate(logs, 1):
        assert math.isfinite(log["loss"])
        assert 0 < log["grad_norm"] < math.inf
        if side == "polia":
            assert log["completion_length"] == work.completion_tokens
            # Replay and the decoder reach the same log-probs by different kernels.
            assert log["sampler_gap"] < (0.05 if ON_GPU else 1e-4)
        else:
            assert log["num_tokens"] == number * work.rollouts * (work.prompt_tokens + work.completion_tokens)
