"""The POLIA demo with the exact loss and with the sparse backward: python -m bench.sparse_training PLOT.png"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import matplotlib.pyplot as plt

from polia.demo.run import reinforce, warm_up
from polia_kernels.sparse import select_columns

SEEDS = (0, 1, 2)
ARMS = {"exact": None, "gradient_tolerance 0.01": 0.01}


def train(start, folder, seed, tolerance):
    """The held-out metrics, the log, and the share of the vocabulary that each chunk's gradient kept."""
    kept = []

    def recording(gradient, *rest):
        selection = select_columns(gradient, *rest)
        kept.append(sum(map(len, selection.slices)) / gradient.shape[1] if selection else 1.0)
        return selection

    with patch("polia_kernels.gradients.select_columns", recording):
        metrics = reinforce(start, folder, seed, gradient_tolerance=tolerance)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return metrics, [line for line in lines if "reward" in line], kept or [1.0]


def main(plot):
    figure, axes = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    table = ["| Seed | Loss | Columns kept | Accuracy | IoU |", "|---|---|---|---|---|"]
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as scratch:
            start = Path(scratch) / "start"
            warm_up(start, seed)
            for colour, (name, tolerance) in enumerate(ARMS.items()):
                metrics, log, kept = train(start, Path(scratch) / name, seed, tolerance)
                results = fmean(kept), metrics["eval_accuracy"], metrics["eval_iou"]
                table.append(f"| {seed} | {name} | " + " | ".join(f"{value:.1%}" for value in results) + " |")
                for axis, key in zip(axes, ("accuracy", "iou"), strict=True):
                    points = zip(*((line["step"], line[key]) for line in log), strict=True)
                    axis.plot(*points, color=f"C{colour}", linewidth=1, label=None if seed else name)
    for axis, title in zip(axes, ("Accuracy of sampled rollouts", "IoU of sampled rollouts"), strict=True):
        axis.set(title=title, xlabel="step")
    axes[1].legend()
    figure.savefig(plot, dpi=110)
    print("\n".join(table))


if __name__ == "__main__":
    main(sys.argv[1])
