import torch
from hypothesis import given
from hypothesis import strategies as st

from polia.replay.tree import Segment, leaf_paths
from polia.training.pieces import cut

GROUPS = st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(0, 20), min_size=1, max_size=6)), max_size=5)


def tokens(segment):
    return len(segment.token_ids) + sum(map(tokens, segment.children))


@given(GROUPS, st.integers(1, 150), st.sampled_from([0, 2]))
def test_pieces_hold_each_completion_once_and_keep_to_the_budget(groups, budget, branches):
    prompts = [
        Segment(torch.zeros(length), children=tuple(Segment(torch.zeros(3)) for _ in range(branches)))
        for length, _ in groups
    ]
    numbers = iter(range(100))
    completions = [[[next(numbers)] * length for length in lengths] for _, lengths in groups]
    flat = [token_ids for group in completions for token_ids in group]
    pieces = cut(prompts, completions, budget)

    assert [row for piece in pieces for row in piece.rows] == [row for row, own in enumerate(flat) if own]
    for piece in pieces:
        leaves = sorted(path[-1].token_ids.tolist() for path in leaf_paths(piece.trees))
        assert leaves == sorted([flat[row] for row in piece.rows] * max(branches, 1))
        assert piece.length == max(map(len, leaves))
        assert sum(map(tokens, piece.trees)) <= budget or len(piece.rows) == 1
    for prompt, group in zip(prompts, completions, strict=True):
        if tokens(prompt.followed_by(group)) <= budget:
            assert sum(tree.token_ids is prompt.token_ids for piece in pieces for tree in piece.trees) == any(group)
