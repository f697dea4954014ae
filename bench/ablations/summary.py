"""Turns the arms' results into tables and a plot. Every interval is Student's, at 95%, over the seeds."""

import json
import math
from statistics import fmean, stdev

import matplotlib.pyplot as plt

from polia.evaluation.intervals import t_quantile

from .arms import ARMS, SEEDS, result_file


def _last(curve):
    return curve[-1][1]


def _mean(curve):
    return fmean(value for _, value in curve)


# heading -> the curve, what is taken of it, and the scale
_ACCURACY = {"Final accuracy, %": ("eval_accuracy", _last, 100), "Mean accuracy, %": ("eval_accuracy", _mean, 100)}
_COLUMNS = {
    "polia": _ACCURACY
    | {
        "Final IoU, %": ("eval_iou", _last, 100),
        "Mean IoU, %": ("eval_iou", _mean, 100),
        "Final object groups": ("object_groups", _last, 1),
    },
    "vzero": _ACCURACY,
}
_ADVANTAGES, _SIZES = list(ARMS["polia"])[:3], ["POLIA", "G = 16", "G = 24"]
_PANELS = [
    ("POLIA: held-out accuracy", "polia", _ADVANTAGES, "eval_accuracy"),
    ("POLIA: held-out IoU", "polia", _ADVANTAGES, "eval_iou"),
    ("POLIA: training reward", "polia", _ADVANTAGES, "reward"),
    ("V-Zero: held-out accuracy", "vzero", list(ARMS["vzero"]), "eval_accuracy"),
    ("Object groups per prompt: mean", "polia", _SIZES, "object_groups"),
    ("Their spread over prompts", "polia", _SIZES, "object_groups_spread"),
    ("Held-out accuracy by group size", "polia", _SIZES, "eval_accuracy"),
    ("Object groups by advantage", "polia", _ADVANTAGES, "object_groups"),
]
_COLOURS = ["#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7"]


def _runs(folder, method, arm):
    return [json.loads(result_file(folder, method, seed, arm).read_text()) for seed in SEEDS]


def interval(values):
    """The mean, and how far the interval reaches to each side."""
    return fmean(values), t_quantile(len(values)) * stdev(values) / math.sqrt(len(values))


def table(folder, method):
    """The first arm's figures, and then each other's difference from it, seed by seed."""
    columns, (first, *others) = _COLUMNS[method], ARMS[method]

    def figures(arm):
        runs = _runs(folder, method, arm)
        return [[scale * take(run[curve]) for run in runs] for curve, take, scale in columns.values()]

    def line(label, values, sign=""):
        digits = (1 if scale == 100 else 2 for _, _, scale in columns.values())
        cells = (
            "{:{}.{n}f} ± {:.{n}f}".format(mean, sign, reach, n=n)
            for (mean, reach), n in zip(map(interval, values), digits, strict=True)
        )
        return f"| {label} | {' | '.join(cells)} |"

    full = figures(first)
    lines = [f"| Arm | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|", line(first, full)]
    for arm in others:
        changes = [[a - b for a, b in zip(*pair, strict=True)] for pair in zip(figures(arm), full, strict=True)]
        lines.append(line(arm, changes, "+"))
    return "\n".join(lines)


def plot(folder, path):
    figure, axes = plt.subplots(2, 4, figsize=(14, 6.4), layout="constrained")
    for axis, (title, method, arms, name) in zip(axes.flat, _PANELS, strict=True):
        for arm in arms:
            curves = [
                # The warm start's score is every arm's at step 0.
                ([(0, start[name])] if name in start else []) + run[name]
                for start, run in zip(_runs(folder, method, "warm start"), _runs(folder, method, arm), strict=True)
            ]
            steps = [step for step, _ in curves[0]]
            points = [interval([value for _, value in point]) for point in zip(*curves, strict=True)]
            colour = _COLOURS[list(ARMS[method]).index(arm)]
            label = "G = 8" if arms is _SIZES and arm == arms[0] else arm
            axis.plot(steps, [mean for mean, _ in points], color=colour, label=label, linewidth=1.4)
            bounds = ([mean + side * reach for mean, reach in points] for side in (-1, 1))
            axis.fill_between(steps, *bounds, color=colour, alpha=0.13, linewidth=0)
        if name.startswith("eval_"):
            axis.set_ylim(max(axis.get_ylim()[0], 0), min(axis.get_ylim()[1], 1.02))
        axis.set(title=title, xlabel="step")
        if method == "vzero":
            axis.set_ylim(0, 1)  # room for the legend
        axis.legend(fontsize="small", **{"loc": "lower center", "ncols": 2} if method == "vzero" else {})
    figure.savefig(path, dpi=90)
    plt.close(figure)
