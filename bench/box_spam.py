"""Compares values of `unmatched_penalty` on the demo task, from warm starts that sometimes write stray boxes.

The winner is the value with the highest mean of final accuracy and final F1. After a stop, run it again.
"""

import argparse
import json
from functools import partial
from pathlib import Path

from polia.demo import run as demo

from .ablations.arms import SEEDS, keep, start_worker
from .ablations.summary import interval

PENALTIES = (0.0, 0.25, 1.0)
STRAY_SHARE, STEPS = 0.4, 150
_COLUMNS = {"Accuracy": "accuracy", "F1": "f1", "Precision": "precision", "Recall": "recall", "IoU": "iou"}


def run_seed(folder, seed, steps=None):
    """Returns each arm's held-out metrics. `steps` shortens every stage, for a trial."""
    start = folder / f"seed-{seed}" / "warm-start"
    arms = {"warm start": (start, partial(demo.warm_up, steps=steps or demo.WARMUP_STEPS, stray_share=STRAY_SHARE))}
    for penalty in PENALTIES:
        settings = {"unmatched_penalty": penalty, "eval_strategy": "no", "disable_tqdm": True}
        train = partial(demo.reinforce, start, steps=steps or STEPS, **settings)
        arms[f"{penalty:g}"] = start.with_name(f"penalty-{100 * penalty:.0f}"), train
    for run, train in arms.values():
        keep(run.with_suffix(".json"), partial(train, seed=seed))
    return {arm: json.loads(run.with_suffix(".json").read_text()) for arm, (run, _) in arms.items()}


def table(seeds):
    lines = [f"| `unmatched_penalty` | {' | '.join(f'{x}, %' for x in _COLUMNS)} |", "|---" * (len(_COLUMNS) + 1) + "|"]
    for arm in seeds[0]:
        cells = (interval([100 * seed[arm][f"eval_{name}"] for seed in seeds]) for name in _COLUMNS.values())
        lines.append(f"| {arm} | {' | '.join(f'{mean:.1f} ± {reach:.1f}' for mean, reach in cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.box_spam", description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/box-spam"))
    start_worker()
    print(table([run_seed(parser.parse_args().output_dir, seed) for seed in SEEDS]))
