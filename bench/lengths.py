"""Completion lengths as a real run has them, and how each trainer is made to write them."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import numpy as np
import torch

from polia.rollout import interface

LONGEST = 276


def real_lengths(group_size):
    """Fitted to 380 groups from a public GRPO run of Qwen2.5-VL (JuncyLu/trl_DAPO on GitHub).

    Those have a mean of 52 tokens and a 99th percentile of 207, and 18% end at once.
    """
    rng = np.random.default_rng(0)
    while True:
        lengths = rng.lognormal(rng.normal(4.04, 0.2), 0.42, group_size).round().clip(2, LONGEST)
        yield from np.where(rng.random(group_size) < 0.18, 2, lengths).astype(int).tolist()


@contextmanager
def polia_writes(lengths):
    begin = interface.begin_groups

    def limited(*arguments):
        groups = begin(*arguments)
        for group in groups:
            group.members = [replace(member, limit=next(lengths)) for member in group.members]
        return groups

    with patch.object(interface, "begin_groups", limited), patch("polia.training.in_flight.begin_groups", limited):
        yield


def make_generate_write(model, lengths, end_id):
    generate = model.generate

    def limited(**inputs):
        rollouts, start = inputs["input_ids"].shape
        last = start - 1 + torch.tensor(list(islice(lengths, rollouts)), device=model.device)

        def end_on_time(token_ids, logits):
            logits[:, end_id] = torch.where(last == token_ids.shape[1], 1e4, -torch.inf)
            return logits

        return generate(**inputs, logits_processor=[end_on_time])

    model.generate = limited
