"""The runs of `test_parallel.py`, each rank saving what it saw: torchrun -m tests.ranks FOLDER CASE[:MODE]..."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from polia import WarmupConfig, WarmupTrainer
from polia.models.sharding import full_tensor
from polia.training.update import Updater
from tests import tiny, trainers
from tests.vzero import trainers as vzero

# Over two ranks, the first step leaves the second rank with no image and fewer micro-batches, and the third step
# leaves it with no row at all.
POLIA_ROWS = [
    trainers.ROWS[index] | {"question": f"Row {number}?"} for number, index in enumerate([0, 1, 2, 1, 1, 3, 1, 0, 2])
]
VZERO_ROWS = [
    {
        "image": tiny.noise(60 + 30 * (number % 2), 60),
        "question": f"Row {number}?" + " Why?" * 8 * (number % 2),
        "positive_crop": tiny.noise(30, 31 + number),
        "negative_crop": tiny.noise(31, 31 + number),
    }
    for number in range(9)
]
CASES = {
    "polia": ("polia", {"micro_batch_tokens": 46, "aggregation": "token_mean"}),
    "polia-checkpointing": ("polia", {"family": "qwen3_5", "gradient_checkpointing": True, "updates_per_batch": 2}),
    "polia-frozen-tower": ("polia", {"family": "qwen3_vl", "freeze_vision": True}),
    "polia-lora": ("polia", {"lora_rank": 2, "family": "idefics3"}),
    "polia-plain-replay": ("polia", {"family": "llava", "kl_coef": 0.0, "mask_truncated": True}),
    "vzero": ("vzero", {"family": "qwen2_5_vl", "micro_batch_tokens": 64}),
    "vzero-exact": (
        "vzero",
        {"family": "qwen2_vl", "loss": "exact", "teacher": "self", "teacher_decay": 0.5, "tied": True},
    ),
    "warmup": ("warmup", {}),
    "vllm": ("polia", {"rollout": "vllm", "lora_rank": 2, "lora_alpha": 32}),
}


def make_trainer(folder, case, world_size, **changes):
    """Four prompts a step, whatever the number of ranks. With plain SGD, any wrong scale stays in the weights."""
    method, settings = CASES[case]
    settings = settings | {"per_device_train_batch_size": 2 // world_size, "gradient_accumulation_steps": 2}
    settings |= {
        "train_sampling_strategy": "sequential",
        "optim": "sgd",
        "learning_rate": 0.02,
        "save_steps": 2,
        "max_grad_norm": 0,
    }
    settings |= changes
    if method == "vzero":
        return vzero.make_trainer(folder, rows=VZERO_ROWS, **settings)
    if method == "polia":
        return trainers.make_trainer(folder, rows=POLIA_ROWS, **settings)
    (model, processor), recorder = tiny.make_model(), trainers.Recorder()
    config = WarmupConfig(
        str(folder),
        bf16=False,
        disable_tqdm=True,
        **{"use_cpu": True, "eval_share": 0} | settings,
        **tiny.prompt_settings("qwen"),
    )
    trainer = WarmupTrainer(model, config, POLIA_ROWS, processing_class=processor, callbacks=[recorder])
    trainer.recorder, trainer.sampled = recorder, []
    return trainer


def run(folder, name, case, resume=None, **changes):
    trainer = make_trainer(
        folder / name, case, int(os.environ["WORLD_SIZE"]), use_cpu=not torch.cuda.is_available(), **changes
    )
    micro_batches, split = [], Updater.split

    def counted(*arguments, **options):
        work = split(*arguments, **options)
        micro_batches.append(len(work) - work.count(None))
        return work

    with patch.object(Updater, "split", counted):
        trainer.train(resume)
    seen = {
        "completions": {group[0].prompt.row.question: [one.completion for one in group] for group in trainer.sampled},
        "trained": [group[0].prompt.row.question for group in trainer.sampled],
        "gradients": trainer.recorder.gradients,
        "weights": {name: full_tensor(tensor) for name, tensor in trainer.model.state_dict().items()},
        "weights_by_step": trainer.recorder.weights,
        "micro_batches": micro_batches,
        "held": sum(getattr(weight, "_local_tensor", weight).numel() for weight in trainer.model.parameters()),
        "evaluation": trainer.evaluate(trainers.ROWS[:3]),
    }
    torch.save(seen, folder / f"{name}-{os.environ['RANK']}.pt")


def main(folder, cases):
    torch.backends.cudnn.allow_tf32 = False
    for case, _, only in (name.partition(":") for name in cases):
        for mode in [only] if only else ["ddp", "fsdp"]:
            run(folder, f"{case}-{mode}", case, shard=mode == "fsdp")
    if "vzero-exact" in cases:
        adam = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "shard": True, "bf16": True, "max_grad_norm": 0.1}
        run(folder, "unbroken", "vzero-exact", **adam)
        run(folder, "resumed", "vzero-exact", str(folder / "unbroken" / "checkpoint-2"), **adam)
        run(folder, "lora-bf16", "polia-lora", **adam)
    if "warmup" in cases:
        run(folder, "bf16-weights", "polia", bf16_weights=True, bf16=True, optim="adamw_torch_8bit", learning_rate=1e-5)
        for name, resume in (("stale", None), ("stale-resumed", str(folder / "stale" / "checkpoint-1"))):
            run(folder, name, "polia", resume, max_staleness=2, max_completion_length=40, save_steps=1)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
