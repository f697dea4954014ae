"""Trains the demos in each mode that saves memory or decode steps, beside its plain counterpart, over five seeds.

python -m bench.modes [--output_dir FOLDER] [--processes N]    After a stop, run it again.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoProcessor

from bench.ablations.arms import EVAL_STEPS, SEEDS, WARM_STARTS, keep, result_file, start_worker
from bench.ablations.summary import interval
from polia.demo import run as polia_demo
from polia.models.loading import load_model
from vzero import demo as vzero_demo

_LORA = {"lora_rank": 16, "learning_rate": 1e-3}
ARMS = {
    "polia": {
        "fp32": {},
        "max_staleness 8": {"max_staleness": 8},
        "bf16_weights": {"bf16_weights": True},
        "LoRA": _LORA,
        "4-bit LoRA": _LORA | {"load_in_4bit": True},
    },
    "vzero": {"fp32": {}, "max_staleness 8": {"max_staleness": 8}},
}
GOALS = {"polia": 0.8, "vzero": 0.6}  # held-out accuracy


def train(folder, method, seed, arm):
    start = result_file(folder, method, seed, "warm start").with_suffix("")
    changes = ARMS[method][arm] | {"eval_steps": EVAL_STEPS, "disable_tqdm": True, "logging_steps": 1}

    def log_of(run):
        if method == "polia":
            polia_demo.reinforce(start, run, seed, **changes)
        else:
            vzero_demo.distil(start, run, seed, vzero_demo.unlabelled_rows(seed, vzero_demo.VZERO_STEPS), **changes)
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    keep(result_file(folder, method, seed, arm), log_of)


def warm_up(folder, method, seed):
    keep(result_file(folder, method, seed, "warm start"), lambda run: WARM_STARTS[method](run, seed))


def small_steps(folder):
    """60 steps at a rate of 1e-6 from a warm start in bf16: how `bf16_weights` moves, against how fp32 does."""

    def flat(model):
        return torch.cat([weight.detach().flatten().double() for weight in load_model(model).parameters()])

    def compare(run):
        source = result_file(folder, "polia", 0, "warm start").with_suffix("")
        for part in (load_model(source, torch.bfloat16), AutoProcessor.from_pretrained(source)):
            part.save_pretrained(run / "start")
        settings = {"learning_rate": 1e-6, "lr_scheduler_type": "constant", "warmup_steps": 0, "disable_tqdm": True}
        for name in ("fp32", "bf16"):
            polia_demo.reinforce(run / "start", run / name, 0, 60, bf16_weights=name == "bf16", **settings)
        start = flat(run / "start")
        exact, rounded = flat(run / "fp32") - start, flat(run / "bf16") - start
        nearest = (start + exact).bfloat16().double() - start
        return {
            "cosine": float(torch.cosine_similarity(exact, rounded, dim=0)),
            "share of fp32's change that it makes": float(rounded @ exact / (exact @ exact)),
            "cosine of fp32's result, saved in bf16": float(torch.cosine_similarity(exact, nearest, dim=0)),
        }

    keep(path := folder / "small-steps.json", compare)
    return path.read_text()


def figures(log, goal):
    """A run that never reaches the goal counts with its whole length."""
    steps, scores = ([line for line in log if name in line] for name in ("decode_steps", "eval_accuracy"))
    reached = next((line["step"] for line in scores if line["eval_accuracy"] >= goal), len(steps))
    return {
        "Accuracy, %": 100 * scores[-1]["eval_accuracy"],
        **({"IoU, %": 100 * scores[-1]["eval_iou"]} if "eval_iou" in scores[-1] else {}),
        "Mean length": fmean(line["completion_length"] for line in steps),
        "Decode steps": fmean(line["decode_steps"] for line in steps),
        f"Steps to {goal:.0%}": reached,
        f"Decode steps to {goal:.0%}": sum(line["decode_steps"] for line in steps[:reached]),
    }


def table(folder, method):
    lines = []
    for arm in ARMS[method]:
        logs = (json.loads(result_file(folder, method, seed, arm).read_text()) for seed in SEEDS)
        runs = [figures(log, GOALS[method]) for log in logs]
        cells = ("{:.1f} ± {:.1f}".format(*interval([run[name] for run in runs])) for name in runs[0])
        lines.append(f"| {arm} | {' | '.join(cells)} |")
    return "\n".join([f"| {method} | {' | '.join(runs[0])} |", "|---" * (len(runs[0]) + 1) + "|", *lines])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.modes", description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/modes"))
    parser.add_argument("--processes", type=int, default=2, help="each trains one run at a time, on one thread")
    options = parser.parse_args()
    with ProcessPoolExecutor(options.processes, get_context("spawn"), start_worker) as pool:
        starts = [(options.output_dir, method, seed) for seed in SEEDS for method in ARMS]
        list(pool.map(warm_up, *zip(*starts, strict=True)))
        list(pool.map(train, *zip(*((*start, arm) for start in starts for arm in ARMS[start[1]]), strict=True)))
    print(*(table(options.output_dir, method) for method in ARMS), small_steps(options.output_dir), sep="\n\n")
