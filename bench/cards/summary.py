"""The experiments' tables. Every interval is at 95%."""

import math
from statistics import fmean

from polia.evaluation.baselines import baselines
from polia.evaluation.intervals import mean_difference, mean_score

from ..ablations.summary import interval

_METRICS = {"accuracy": "Accuracy", "iou": "IoU"}


def _photographs(predictions):
    """A mosaic's category is its framed photograph."""
    return [x["image"] if x["category"] == "which" else x["category"] for x in predictions]


def change(runs, others, metric):
    """The mean difference, and its interval's reach, from the photographs' and the seeds' spread together."""
    by_seed = [[a[metric] - b[metric] for a, b in zip(*pair, strict=True)] for pair in zip(runs, others, strict=True)]
    mean, low, high, _ = mean_difference(list(map(fmean, zip(*by_seed, strict=True))), _photographs(runs[0]))
    return mean, math.hypot((high - low) / 2, interval(list(map(fmean, by_seed)))[1] if runs[1:] else math.inf)


def table(results):
    before, arms = results
    start, (control, control_runs) = next(iter(before.values())), next(iter(arms.items()))
    metrics = list(_METRICS) if any(x["boxes"] for x in start) else ["accuracy"]

    def scores(runs, metric):
        means = [fmean(x[metric] for x in own) for own in zip(*runs, strict=True)]
        return "{:.1%} ({:.1%} to {:.1%})".format(*mean_score(means, _photographs(runs[0])))

    def changed(runs, others, metric):
        return "{:+.1f} ± {:.1f}".format(*(100 * x for x in change(runs, others, metric)))

    blind = baselines(start)["baselines"]
    lines = [["", *(x for m in metrics for x in (_METRICS[m], "from the start", f"from {control}"))]]
    lines.append(["---"] * len(lines[0]))
    lines.append(["best constant output", *(x for m in metrics for x in (f"{blind[m]['mean']:.1%}", "", ""))])
    lines += [[name, *(x for m in metrics for x in (scores([own], m), "", ""))] for name, own in before.items()]
    for arm, runs in arms.items():
        lines.append([arm])
        for metric in metrics:
            against_control = "" if arm == control else changed(runs, control_runs, metric)
            lines[-1] += [scores(runs, metric), changed(runs, [start] * len(runs), metric), against_control]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
