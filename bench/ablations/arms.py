"""Trains each arm from each seed's warm start. An arm changes one thing in its demo; all else is the demo's own."""

import json
import random
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import fmean, pstdev
from unittest.mock import patch

import torch
from tqdm.auto import tqdm
from transformers.utils import logging as transformers_logging

from polia.demo import run as polia_demo
from polia.method.advantages import compute_advantages
from polia.run_folder import write_whole
from vzero import demo as vzero_demo
from vzero.views import evidence_region

SEEDS = range(5)
EVAL_STEPS = 25
_STEPS_PER_POINT = 10


def with_random_crops(rows, seed):
    """The teacher's positive view becomes a region of the evidence's size, from anywhere in the image."""
    rng = random.Random(f"random crops {seed}")

    def crop(row):
        image = row["image"]
        left, top, right, bottom = evidence_region(row["boxes"], image.size)
        x, y = rng.randint(0, image.width - (right - left)), rng.randint(0, image.height - (bottom - top))
        return image.crop((x, y, x + right - left, y + bottom - top))

    return [row | {"positive_crop": crop(row)} for row in rows]


def _polia(start, folder, seed, steps, **changes):
    counts = []  # per step, each prompt's number of object groups; the log has only their mean

    def recording(*arguments):
        advantages = compute_advantages(*arguments)
        counts.append(advantages.metrics["object_groups"])
        return advantages

    with patch("polia.method.polia.compute_advantages", recording):
        polia_demo.reinforce(start, folder, seed, steps or polia_demo.POLIA_STEPS, **changes)
    windows = [counts[first : first + _STEPS_PER_POINT] for first in range(0, len(counts), _STEPS_PER_POINT)]
    pooled = [[count for step in window for count in step] for window in windows]
    ends = [min((number + 1) * _STEPS_PER_POINT, len(counts)) for number in range(len(windows))]
    return {
        name: list(zip(ends, map(statistic, pooled), strict=True))
        for name, statistic in (("object_groups", fmean), ("object_groups_spread", pstdev))
    }


def _vzero(start, folder, seed, steps, random_crops=False, **changes):
    rows = vzero_demo.unlabelled_rows(seed, steps or vzero_demo.VZERO_STEPS)
    vzero_demo.distil(start, folder, seed, with_random_crops(rows, seed) if random_crops else rows, **changes)
    return {}


WARM_STARTS = {"polia": polia_demo.warm_up, "vzero": vzero_demo.warm_up}
# Each method's first arm is the one that the others are compared with.
ARMS = {
    "polia": {
        "POLIA": _polia,
        "no intrinsic advantage": partial(_polia, omega=0.0),
        "no extrinsic advantage": partial(_polia, extrinsic_weight=0.0),
        "G = 16": partial(_polia, group_size=16),
        "G = 24": partial(_polia, group_size=24),
    },
    "vzero": {
        "V-Zero": _vzero,
        "no gate": partial(_vzero, gate="off"),
        "random positive crop": partial(_vzero, random_crops=True),
        "exact KL": partial(_vzero, loss="exact"),
    },
}


def result_file(folder, method, seed, arm):
    return folder / method / f"seed-{seed}" / f"{'-'.join(arm.lower().replace('=', '').split())}.json"


def run_seed(folder, method, seed, steps=None):
    """Skips the arms that already have a result. `steps` shortens every stage, for a trial."""
    start = result_file(folder, method, seed, "warm start")
    keep(start, lambda run: WARM_STARTS[method](run, seed, *[steps] * bool(steps)))
    for arm, train in ARMS[method].items():

        def curves(run, train=train):
            recorded = train(start.with_suffix(""), run, seed, steps, eval_steps=EVAL_STEPS, disable_tqdm=True)
            log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            names = "reward", "eval_accuracy", "eval_iou"
            return {
                name: list({line["step"]: line[name] for line in log if name in line}.items()) for name in names
            } | recorded

        keep(result_file(folder, method, seed, arm), curves)


def keep(path, work):
    if not path.exists():
        run = path.with_suffix("")
        shutil.rmtree(run, ignore_errors=True)  # what a stopped attempt left
        write_whole(path, json.dumps(work(run)))


def start_worker():
    # Rounding depends on the number of threads, and a run's path on rounding.
    torch.set_num_threads(1)
    transformers_logging.disable_progress_bar()


def run_all(folder, processes):
    with ProcessPoolExecutor(processes, get_context("spawn"), start_worker) as pool:
        jobs = [pool.submit(run_seed, folder, method, seed) for seed in SEEDS for method in ARMS]
        for job in tqdm(jobs, "Ablations"):
            job.result()
