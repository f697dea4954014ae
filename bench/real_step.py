"""Whole default steps of a pretrained model on real rows, with a frozen vision tower, in polia and in TRL.

    python -m bench.real_step --model runs/warm --data cards/train.jsonl [--steps N] [--rows ROW ...] [--sample_only]

polia is timed in its second epoch, when the tower's outputs are cached. TRL has no such cache, and runs one epoch.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stdout
from statistics import fmean

import torch

from bench.steps import KL_COEF, ON_GPU, StepClock, train
from polia import PoliaConfig, PoliaTrainer, answer_reward, format_reward, load_rows
from polia.data.images import load_image
from polia.models.loading import config_and_processor
from polia.models.prompts import PromptEncoder, PromptSettings

ROWS = {
    "polia": {},
    "no_drafts": {"draft_tokens": 0},
    "8_drafts": {"draft_tokens": 8},
    "stale": {"draft_tokens": 0, "max_staleness": 8},
    "stale_8_drafts": {"draft_tokens": 8, "max_staleness": 8},
    "trl": {},
}
PROMPTS, GROUP_SIZE = PoliaConfig.gradient_accumulation_steps, PoliaConfig.group_size


def common_settings(options, folder):
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    return quiet | {"output_dir": folder, "max_completion_length": options.max_completion_length, "bf16": ON_GPU}


def polia_steps(options, rows, folder, shared, **settings):
    settings |= common_settings(options, folder) | {"eval_share": 0, "instruction": options.instruction}
    if options.sample_only:  # no rollout has an advantage, so nearly all skip the update
        settings |= {"kl_coef": 0, "omega": 0, "num_train_epochs": 1}
    config = PoliaConfig(**{"num_train_epochs": 2, "freeze_vision": True, "rollout": "transformers"} | settings)
    rewards = [lambda completions, _: [0] * len(completions)] if options.sample_only else [answer_reward, format_reward]
    trainer = PoliaTrainer(options.model, config, rows, rewards=rewards)
    if options.sample_only:
        trainer.model.vision_cache = shared.setdefault("vision cache", trainer.model.vision_cache)
    clock = StepClock(options.steps * round(config.num_train_epochs))
    train(trainer, clock, (), must_move=not options.sample_only)
    return clock.seconds[-options.steps :], clock.logs[-options.steps :]


def trl_steps(options, rows, folder):
    import datasets
    import trl
    from transformers import AutoModelForImageTextToText

    config, processor = config_and_processor(options.model)
    # This also has the processor scale images as it does for polia.
    instruction = PromptEncoder(processor, config, PromptSettings(instruction=options.instruction)).settings.instruction
    prompts = [[{"role": "user", "content": f"{row.question}\n{instruction}".strip()}] for row in rows]
    columns = {"prompt": prompts, "image": [load_image(row.images[0]) for row in rows], "number": range(len(rows))}

    def reward(completions, number, **_):
        given = [completion[0]["content"] for completion in completions], [rows[index] for index in number]
        return [1.5 * answer + form for answer, form in zip(answer_reward(*given), format_reward(*given), strict=True)]

    settings = common_settings(options, folder) | {"num_generations": GROUP_SIZE, "beta": KL_COEF, "loss_type": "grpo"}
    # A CPU is fastest with activations that stay in its cache, and nothing is faster with checkpointing.
    size = GROUP_SIZE if ON_GPU else 1
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": PROMPTS * GROUP_SIZE // size}
    settings |= {"gradient_checkpointing": False, "pad_to_multiple_of": None, "use_cpu": not ON_GPU}
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    model.get_encoder(modality="image").requires_grad_(False)
    config = trl.GRPOConfig(num_train_epochs=1, learning_rate=PoliaConfig.learning_rate, **settings)
    trainer = trl.GRPOTrainer(model, reward, config, datasets.Dataset.from_dict(columns), processing_class=processor)
    clock = StepClock(options.steps)
    clock.time_calls(trainer, "_generate", "rollout")
    clock.time_calls(trainer, "_generate_and_score_completions", "before update")
    train(trainer, clock, ())
    return clock.seconds, [log | {"completion_length": log["completions/mean_length"]} for log in clock.logs]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=["polia", "trl"])
    parser.add_argument("--sample_only", action="store_true", help="one epoch with nothing to learn, for decode steps")
    parser.add_argument("--instruction")
    parser.add_argument("--max_completion_length", type=int, default=PoliaConfig.max_completion_length)
    options, shared = parser.parse_args(), {}
    every = load_rows(options.data)
    rows = every.select(torch.linspace(0, len(every) - 1, PROMPTS * options.steps).long().tolist())
    print("| | Step, s | Rollout, s | Update, s | Mean length | Decode steps | Lag |\n|---|---|---|---|---|---|---|")
    for name in options.rows:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            if name == "trl":
                seconds, logs = trl_steps(options, rows, f"{folder}/run")
            else:
                seconds, logs = polia_steps(options, rows, f"{folder}/run", shared, **ROWS[name])
        columns = [(seconds, x) for x in ("step", "rollout", "update")]
        columns += [(logs, x) for x in ("completion_length", "decode_steps", "lag")]
        cells = (f"{fmean(step[key] for step in steps):.1f}" if key in steps[0] else "" for steps, key in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
