"""Finds the fastest settings with which a job fits."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from .job import Job
from .peaks import GB, peaks

# The CUDA context, cuBLAS and loaded kernels, which are no tensors.
RUNTIME_BYTES = 0.75 * GB
# The rest is left for the allocator's fragmentation, and for the plan's own error.
USABLE_SHARE = 0.9

# What each way to save memory adds to a step, as a rough percentage.
_COSTS: dict[str, dict[Any, int]] = {
    "vllm_sleeps": {False: 0, True: 4},
    "offload_aux_model": {False: 0, True: 9},
    "gradient_checkpointing": {False: 0, True: 8},
    "shard": {False: 0, True: 10},
    "vllm_cache_share": {1.0: 0, 0.5: 15, 0.25: 40},
    "vllm": {True: 0, False: 20},
    "offload_optimizer": {False: 0, True: 30},
}
_SMALLER_MICRO_BATCH, _SPLIT_GROUP = 1, 5  # for each halving


def needed_bytes(job: Job) -> float:
    return max(peaks(job).values()) + RUNTIME_BYTES


def fits(job: Job, capacity: float) -> bool:
    return needed_bytes(job) <= USABLE_SHARE * capacity


def _budgets(job: Job) -> dict[int, int]:
    """From the job's own down to one rollout, with their costs."""
    budget, least = job.micro_batch_tokens, job.prompt_tokens + job.completion_tokens
    group, costs = job.prompt_tokens + job.group_size * job.completion_tokens, {job.micro_batch_tokens: 0}
    while budget > least:
        smaller = max(budget // 2, group if budget > group else least)
        costs[smaller] = costs[budget] + (_SMALLER_MICRO_BATCH if smaller >= group else _SPLIT_GROUP)
        budget = smaller
    return costs


def _candidates(job: Job, free: Collection[str]) -> Iterator[Job]:
    """The cheapest first."""
    costs = {name: own for name, own in (_COSTS | {"micro_batch_tokens": _budgets(job)}).items() if name in free}
    choices: list[dict[str, Any]] = [dict(zip(costs, values, strict=True)) for values in product(*costs.values())]
    for choice in sorted(choices, key=lambda choice: sum(costs[name][value] for name, value in choice.items())):
        candidate = replace(job, **choice)
        if not (candidate.shard and (candidate.offload_optimizer or candidate.offload_aux_model)):
            yield candidate


def choose(job: Job, free: Collection[str], capacity: float) -> Job:
    """Sets the `free` fields. If nothing fits, to what comes closest."""
    fitting = (candidate for candidate in _candidates(job, free) if fits(candidate, capacity))
    return next(fitting, None) or min(_candidates(job, free), key=needed_bytes)
