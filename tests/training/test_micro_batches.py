import torch
from hypothesis import given
from hypothesis import strategies as st

from polia.segments import Segment, leaf_paths
from polia.training.micro_batches import split_micro_batches

GROUPS = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(0, 20), min_size=1, max_size=6)), max_size=5)


def tokens(segment):
    return len(segment.token_ids) + sum(map(tokens, segment.children))


@given(GROUPS, st.integers(1, 150), st.sampled_from([0, 2]))
def test_micro_batches_hold_each_completion_once_and_keep_to_the_budget(groups, budget, branches):
    prompts = [
        Segment(torch.zeros(length), children=tuple(Segment(torch.zeros(3)) for _ in range(branches)))
        for length, _ in groups
    ]
    numbers = iter(range(100))
    completions = [[[next(numbers)] * length for length in lengths] for _, lengths in groups]
    flat = [token_ids for group in completions for token_ids in group]
    micro_batches = split_micro_batches(prompts, completions, budget)

    assert [row for micro_batch in micro_batches for row in micro_batch.rollouts] == [
        row for row, own in enumerate(flat) if own
    ]
    for micro_batch in micro_batches:
        leaves = sorted(path[-1].token_ids.tolist() for path in leaf_paths(micro_batch.trees))
        assert leaves == sorted([flat[row] for row in micro_batch.rollouts] * max(branches, 1))
        assert micro_batch.length == max(map(len, leaves))
        assert sum(map(tokens, micro_batch.trees)) <= budget or len(micro_batch.rollouts) == 1
    for prompt, group in zip(prompts, completions, strict=True):
        if tokens(prompt.followed_by(group)) <= budget:
            assert sum(
                tree.token_ids is prompt.token_ids for micro_batch in micro_batches for tree in micro_batch.trees
            ) == any(group)
