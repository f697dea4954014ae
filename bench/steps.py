"""Runs polia's and TRL's trainers on the same work, and times each step by phase."""

import copy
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
from itertools import islice, repeat
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import TrainerCallback

from bench import shapes
from bench.conftest import DEVICE
from bench.lengths import LONGEST, make_generate_write, polia_writes, real_lengths
from bench.shapes import Shape
from polia import PoliaConfig, PoliaTrainer
from polia.errors import PoliaError
from polia.models.gpu_layers import batch_tower_windows
from polia.planning.peaks import peaks
from vzero import VZeroConfig, VZeroTrainer

ON_GPU = DEVICE.type == "cuda"
COMPUTE_DTYPE = torch.bfloat16 if ON_GPU else torch.float32
KL_COEF = PoliaConfig.kl_coef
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
    # With real lengths, of which `completion_tokens` is the limit, and the KL term and AdamW as by default.
    is_default: bool = False

    @property
    def rollouts(self):
        return self.prompts * self.group_size

    def __str__(self):
        completion = "real lengths" if self.is_default else f"{self.completion_tokens} tokens"
        group = f"{self.prompt_tokens} + {self.group_size} x {completion}"
        return f"{self.shape.name}, {self.prompts} x ({group})"

    def row(self, processor):
        return shapes.make_row(self.shape, processor, self.prompt_tokens, self.image_tokens, self.crop_tokens)


def work_for(method, size):
    """POLIA's paper trains Qwen2.5-VL, and V-Zero's Qwen3.5."""
    if method == "default":
        work = replace(work_for("grpo", size), prompts=2, is_default=True)
        return work if size == "dry" else replace(work, group_size=8, completion_tokens=LONGEST, steps=7)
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

    def __init__(self, steps):
        self._steps = steps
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
        if state.global_step == self._steps:
            raise _LastStepDone
        self._start = now()


def optimizer(work):
    """AdamW's state for 4B weights, with a teacher and activations, does not fit on an 80 GB card."""
    is_tight = ON_GPU and not work.is_default and torch.cuda.mem_get_info()[1] < 120 << 30
    return "sgd" if is_tight else "adamw_torch_fused"


def _common_settings(work, folder):
    return {
        "output_dir": str(folder),
        "max_steps": work.steps + 1,  # so that sampling ahead has rows to the last
        "max_completion_length": work.completion_tokens,
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "optim": optimizer(work),
        "learning_rate": 1e-6 if optimizer(work) != "sgd" else 1e-2,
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


def distinct_rewards(texts, rows=None):
    """No group is tied, so no rollout can be skipped."""
    return [zlib.crc32(text.encode()) / 2**32 for text in texts]


def _lengths(work):
    return (min(length, work.completion_tokens) for length in real_lengths(work.group_size))


def polia_trainer(work, processor, folder, method, parts, vllm=False, **settings):
    """`parts` is the number of micro-batches."""
    settings |= _common_settings(work, folder) | shapes.prompt_settings(work.shape, work.image_tokens)
    settings["group_size"] = work.group_size
    if not work.is_default:
        packed_tokens = work.prompts * work.prompt_tokens + work.rollouts * work.completion_tokens
        settings |= {"per_device_train_batch_size": work.prompts, "gradient_accumulation_steps": 1}
        settings |= {"micro_batch_tokens": packed_tokens // parts, "gradient_checkpointing": False}
    settings |= {"rollout": "vllm" if vllm else "transformers", "report_snapshots": 0}
    model, row = shapes.make_model(work.shape, processor, DEVICE), work.row(processor)
    rows = [{"question": row.question, "image": row.images[0], "boxes": row.boxes}] * work.prompts * (work.steps + 1)
    if method != "distill":
        config = PoliaConfig(kl_coef=KL_COEF * work.is_default, **settings)
        trainer = PoliaTrainer(model, config, rows, rewards=[distinct_rewards], processing_class=processor)
    else:
        teacher = shapes.make_model(work.shape, processor, DEVICE, COMPUTE_DTYPE, seed=1)
        processors = {"processing_class": processor, "teacher_processor": processor}
        # With this alpha no gate reaches 0, so here too no rollout is skipped.
        config = VZeroConfig(alpha=1 / math.sqrt(work.group_size), **settings)
        trainer = VZeroTrainer(model, config, rows, teacher=teacher, **processors)
    trainer.sampler.stop_ids = frozenset()
    return trainer, StepClock(work.steps)


def trl_trainer(
    work, processor, folder, method, parts, vllm=False, weights=torch.float32, our_import=False, **settings
):
    import datasets
    import trl

    if our_import:
        from polia.adapters.trl import GRPOTrainer
    else:
        from trl import GRPOTrainer

    settings |= _common_settings(work, folder)
    settings |= {"per_device_train_batch_size": work.rollouts // parts, "gradient_accumulation_steps": parts}
    # Each of these is faster than TRL's default.
    settings |= {"gradient_checkpointing": False, "pad_to_multiple_of": None}
    if not work.is_default:
        settings["generation_kwargs"] = {"ignore_eos": True} if vllm else {"min_new_tokens": work.completion_tokens}
    if vllm:
        length = work.prompt_tokens + work.completion_tokens
        settings |= {"use_vllm": True, "vllm_max_model_length": 2 * length, "vllm_gpu_memory_utilization": 0.2}
    row = work.row(processor)
    examples = {"prompt": [[{"role": "user", "content": row.question}]], "image": [row.images[0]]}
    # The distillation trainer has no groups, so it gets each prompt once for each rollout.
    count = (work.rollouts if method == "distill" else work.prompts) * (work.steps + 1)
    shared = {"train_dataset": datasets.Dataset.from_dict(examples).select([0] * count), "processing_class": processor}

    policy = shapes.make_model(work.shape, processor, DEVICE, weights)
    if vllm:  # TRL starts its engine from a folder
        policy.name_or_path = policy.config.name_or_path = str(folder.with_name("initial"))
        policy.save_pretrained(policy.name_or_path)
        processor.save_pretrained(policy.name_or_path)
    # In place of the flash-attn package, without which the tower would make one call for each window.
    batch_tower_windows(policy)
    clock = StepClock(work.steps)
    if method != "distill":

        def reward(completions, **_):
            return distinct_rewards(completion[0]["content"] for completion in completions)

        beta = KL_COEF * work.is_default
        config = trl.GRPOConfig(num_generations=work.group_size, beta=beta, loss_type="grpo", **settings)
        # It would load its reference from a folder.
        reference = patch("trl.trainer.grpo_trainer.create_model_from_path", lambda *_, **__: copy.deepcopy(policy))
        with _engine_in_compute_dtype(vllm), reference:
            trainer = GRPOTrainer(policy, reward, config, **shared)
        if work.is_default:
            make_generate_write(policy, _lengths(work), processor.tokenizer.eos_token_id)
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
    """`side` is polia or trl, `method` default, grpo or distill. On a GPU each gets the largest batches that fit."""
    processor = shapes.make_processor(work.shape)
    make_trainer = polia_trainer if side == "polia" else trl_trainer
    parts, most = (1, work.prompts) if side == "polia" else (_trl_parts(work, **settings), work.rollouts)
    # cuDNN's attention builds a plan for each new length, which would slow `generate` down.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    modeling = import_module(f"transformers.models.{work.shape.family}.modeling_{work.shape.family}")
    while True:
        _reset_peak_memory()
        try:
            # Liger replaces names in the model's module, which the next row must not inherit.
            lengths = polia_writes(_lengths(work)) if work.is_default else nullcontext()
            with sdpa_kernel(backends), patch.dict(vars(modeling)), lengths:
                trainer, clock = make_trainer(work, processor, folder / str(parts), method, parts, **settings)
                train(trainer, clock, callbacks)
            break
        except (torch.OutOfMemoryError, PoliaError) as error:
            if parts >= most or not any(isinstance(one, torch.OutOfMemoryError) for one in (error, error.__cause__)):
                raise
        parts, trainer = 2 * parts, None
    _check(work, side, clock.logs)
    details = {"micro_batches": parts, "optimizer": optimizer(work), "first_step_seconds": clock.seconds[0]["step"]}
    if side == "polia":
        details["sampler_gap"] = max(log.get("sampler_gap", 0) for log in clock.logs)
        details["decode_steps"] = fmean(log["decode_steps"] for log in clock.logs[1:])
        details |= {"planned_bytes": max(peaks(trainer.job).values())} if ON_GPU else {}
    details |= _peak_memory()
    seconds = {phase: [step[phase] for step in clock.seconds[1:]] for phase in clock.seconds[-1]}
    # Steps of real lengths differ, so their median would say little.
    return Timing({phase: [fmean(own)] if work.is_default else own for phase, own in seconds.items()}, details)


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


def _trl_parts(work, our_import=False, **_):
    """Where the search starts. A CPU is fastest with activations that stay in its cache, unless a group shares them."""
    return 1 if ON_GPU else work.prompts if our_import else work.rollouts


def train(trainer, clock, callbacks, must_move=True):
    *_, weight = (x for x in trainer.model.get_decoder().layers[0].mlp.up_proj.parameters() if x.requires_grad)
    before = weight.detach().clone()
    for callback in (clock, *callbacks):
        trainer.add_callback(callback)
    with suppress(_LastStepDone):
        trainer.train()
    assert not (must_move and torch.equal(weight, before))
    return clock


def _check(work, side, logs):
    assert len(logs) == work.steps
    for number, log in enumerate(logs, 1):
        assert math.isfinite(log["loss"])
        assert 0 < log["grad_norm"] < math.inf
        if side == "polia":
            assert work.is_default or log["completion_length"] == work.completion_tokens
            # Replay and the decoder reach the same log-probs by different kernels.
            assert log.get("sampler_gap", 0) < (0.05 if ON_GPU else 1e-4)
        else:
            lengths = islice(
                _lengths(work) if work.is_default else repeat(work.completion_tokens), number * work.rollouts
            )
            assert log["num_tokens"] == sum(work.prompt_tokens + length for length in lengths)
