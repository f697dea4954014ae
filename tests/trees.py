"""Trees of segments, and their log-probs one sequence at a time."""

from dataclasses import replace

import torch

from polia.data.rows import Row
from polia.segments import completion_tokens, leaf_paths
from polia_kernels import linear_logprobs
from tests import tiny


def completions(*lengths):
    return [torch.randint(200, (length,)).tolist() for length in lengths]


def groups(encoder):
    first, second, third = (encoder.encode(row).segment for row in tiny.mixed_rows())
    return [
        first.followed_by(completions(6, 1, 40, 0, 5)),
        second.followed_by(completions(3, 9)),
        third.followed_by(completions(2)),
    ]


def two_views(encoder):
    """A root, two images below it, and the same completions below each."""
    root, *views = (encoder.encode(Row("Here.", (tiny.noise(70 + 20 * i, 64),))).segment for i in range(3))
    sampled = completions(4, 7, 1)
    return [replace(root, children=tuple(view.followed_by(sampled) for view in views))]


def logprobs_by(run, model, trees):
    token_ids, mask = (tensor.to(model.device) for tensor in completion_tokens(trees))
    return linear_logprobs(run(model, trees), model.lm_head.weight, token_ids, mask)[mask]


def one_at_a_time(model, trees):
    return torch.cat([tiny.plain_logprobs(model, path[:-1], path[-1].token_ids) for path in leaf_paths(trees)])
