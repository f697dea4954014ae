import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from polia_kernels import group_normalize, object_advantages
from tests import reference

WORKED_EXAMPLE = {
    "boxes": [
        [10, 10, 110, 110],
        [210, 100, 310, 200],
        [200, 100, 300, 200],
        [20, 20, 120, 120],
        [15, 10, 115, 110],
        [10, 10, 110, 110],
        [0, 200, 50, 290],
    ],
    "box_rollout": [0, 0, 1, 1, 1, 2, 3],
    "true_boxes": [[10, 10, 110, 110], [200, 100, 300, 200]],
    "true_group": [0, 0],
    "image_sizes": [[400, 300]],
    "rewards": [2.5, 2.5, 1.0, 0.0],
    "group_ids": [0, 0, 0, 0],
}
WIDTHS = {"boxes": 4, "true_boxes": 4, "image_sizes": 2}


def tensors(case, device):
    def convert(name, values):
        dtype = torch.float64 if name in WIDTHS or name == "rewards" else torch.int64
        tensor = torch.tensor(values, dtype=dtype, device=device)
        return tensor.view(-1, WIDTHS[name]) if name in WIDTHS else tensor

    return {name: convert(name, values) for name, values in case.items()}


def assert_matches_reference(case, device):
    result = object_advantages(**tensors(case, device))
    objects, confidences, advantages, counts = reference.object_advantages(**case)
    assert result.object.tolist() == objects
    assert result.confidence.tolist() == pytest.approx(confidences, abs=1e-6)
    assert result.advantage.tolist() == pytest.approx(advantages, abs=1e-6)
    assert result.object_groups.tolist() == counts
    return result


def test_worked_example(device):
    case = tensors(WORKED_EXAMPLE, device)
    extrinsic = group_normalize(case["rewards"], case["group_ids"])
    result = object_advantages(**case)
    assert extrinsic.tolist() == pytest.approx([0.8164, 0.8164, -0.4082, -1.2246], abs=1e-4)
    assert result.object.tolist() == [0, 1, 1, -1, 0, 0, -1]
    assert result.confidence.tolist() == pytest.approx([1, 0.8667, 1, 0, 0.9303, 1, 0], abs=1e-4)
    assert result.advantage.tolist() == pytest.approx([0.7065, -0.7068, 0.7068, 0, -0.7065, 0, 0], abs=1e-4)
    assert result.object_groups.tolist() == [3]


@st.composite
def ragged_batches(draw):
    """Shuffled prompts and rollouts. Most boxes lie near an object, on a coarse grid, so that ties occur."""
    prompts = draw(st.integers(1, 3))
    corner, side = st.integers(0, 12), st.integers(4, 8)
    objects = draw(st.lists(st.tuples(st.integers(0, prompts - 1), corner, corner, side, side), max_size=6))
    true_boxes = [[x, y, x + w, y + h] for _, x, y, w, h in objects]
    reward = st.sampled_from([-1.0, 0.0, 1.0, 2.5, math.nan])
    rollouts = draw(st.lists(st.tuples(st.integers(0, prompts - 1), reward), max_size=10))
    boxes = []
    for rollout, (prompt, _) in enumerate(rollouts):
        near = [box for box, true_object in zip(true_boxes, objects, strict=True) if true_object[0] == prompt] or [
            [0, 0, 5, 5]
        ]
        for box in draw(st.lists(st.sampled_from(near), max_size=4)):
            shifts = draw(st.tuples(*[st.sampled_from([0, 0, 0, 0, 1, -1, 0.5, 9])] * 4))
            boxes.append((rollout, [edge + shift for edge, shift in zip(box, shifts, strict=True)]))
    boxes = draw(st.permutations(boxes))
    return {
        "boxes": [box for _, box in boxes],
        "box_rollout": [rollout for rollout, _ in boxes],
        "true_boxes": true_boxes,
        "true_group": [true_object[0] for true_object in objects],
        "image_sizes": [[20 + 7 * prompt, 20] for prompt in range(prompts)],
        "rewards": [reward for _, reward in rollouts],
        "group_ids": [prompt for prompt, _ in rollouts],
    }


@settings(max_examples=300)
@given(case=ragged_batches())
def test_object_advantages_match_plain_python(case, device):
    assert_matches_reference(case, device)


def test_sets_that_differ_only_past_64_objects_are_told_apart(device):
    true_boxes = [[10 * k, 0, 10 * k + 8, 8] for k in range(200)]
    chosen = [range(200), range(200), range(199), [*range(198), 199]]
    case = {
        "boxes": [true_boxes[k] for indices in chosen for k in indices],
        "box_rollout": [rollout for rollout, indices in enumerate(chosen) for _ in indices],
        "true_boxes": true_boxes,
        "true_group": [0] * 200,
        "image_sizes": [[2000, 8]],
        "rewards": [1.0, 2.0, 3.0, 4.0],
        "group_ids": [0] * 4,
    }
    assert assert_matches_reference(case, device).object_groups.tolist() == [3]


def test_only_a_proper_box_above_half_overlap_matches(device):
    boxes = [[0, 0, 10, 5], [0, 0, 10, 5.01], [10, 10, 0, 0], [0, 0, math.nan, 10], [0, 0, math.inf, 10]]
    case = WORKED_EXAMPLE | {"boxes": boxes, "box_rollout": [0, 1, 2, 3, 3], "true_boxes": [[0, 0, 10, 10]] * 2}
    assert object_advantages(**tensors(case, device)).object.tolist() == [-1, 0, -1, -1, -1]
    for threshold, objects in ((0.49, [0, 0, -1, -1, -1]), (0.51, [-1] * 5)):
        assert object_advantages(**tensors(case, device), match_iou=threshold).object.tolist() == objects


def test_a_better_box_earns_more_under_negative_rewards(device):
    case = WORKED_EXAMPLE | {
        "boxes": [[10, 10, 110, 110], [20, 20, 120, 120]],
        "box_rollout": [0, 1],
        "rewards": [-1.0, -1.0, -3.0, -3.0],
    }
    better, worse = object_advantages(**tensors(case, device)).advantage.tolist()
    assert better > 0 > worse


def test_a_large_shuffled_batch_gives_the_cpus_bits_every_time(device):
    prompts, rollouts, boxes = 500, 8000, 30000
    corners = torch.tensor([[0.0, 0, 40, 40], [50, 0, 90, 40], [0, 50, 40, 90]])
    case = (
        corners[torch.randint(3, (boxes,))] + 5 * torch.randn(boxes, 4),
        torch.randint(rollouts, (boxes,)),
        corners.repeat(prompts, 1),
        torch.arange(prompts).repeat_interleave(3),
        torch.full((prompts, 2), 100),
        torch.randn(rollouts),
        torch.randint(prompts, (rollouts,)),
    )
    expected = object_advantages(*case)
    assert (expected.advantage != 0).float().mean() > 0.3
    for _ in range(3):
        actual = object_advantages(*(tensor.to(device) for tensor in case))
        assert all(torch.equal(a.cpu(), b) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("box_rollout", [0, 0, 1, 1, 1, 2, 4]),
        ("box_rollout", [0, 0]),
        ("true_group", [0, -1]),
        ("group_ids", [0, 0, 0, 1]),
        ("image_sizes", [[0, 300]]),
    ],
)
def test_a_bad_argument_is_named(name, values, device):
    with pytest.raises(ValueError, match=f"^{name}"):
        object_advantages(**tensors(WORKED_EXAMPLE | {name: values}, device))


@settings(max_examples=200)
@given(
    members=st.lists(
        st.tuples(st.floats(-100, 100, width=32) | st.just(math.nan), st.sampled_from([-5, 0, 3, 2**62])), max_size=30
    ),
    options=st.sampled_from([{"correction": 1, "eps": 1e-4}, {"correction": 0, "eps": 1e-6}]),
)
def test_group_normalize_matches_plain_python(members, options, device):
    values, ids = [value for value, _ in members], [group for _, group in members]
    actual = group_normalize(
        torch.tensor(values, device=device), torch.tensor(ids, dtype=torch.int64, device=device), **options
    )
    assert actual.tolist() == pytest.approx(reference.group_normalize(values, ids, **options), abs=1e-6)


def test_equal_values_and_lone_values_give_exactly_zero(device):
    values = torch.tensor([0.1, 0.1, 0.1, 7.0], dtype=torch.float64, device=device)
    assert group_normalize(values, torch.tensor([4, 4, 4, 9], device=device), eps=0).tolist() == [0, 0, 0, 0]


def test_a_missing_reward_does_not_poison_its_group(device):
    rewards = torch.tensor([1, math.nan, 0], device=device)
    actual = group_normalize(rewards, torch.zeros(3, dtype=torch.int32, device=device))
    assert actual.tolist() == pytest.approx([0.707, 0, -0.707], abs=1e-3)


def test_both_run_under_compile_on_strided_input(device):
    def both(case):
        return group_normalize(case["rewards"], case["group_ids"]), *object_advantages(**case)

    case = tensors(WORKED_EXAMPLE, device)
    strided = {name: torch.stack([value, value], dim=-1)[..., 0] for name, value in case.items()}
    torch.testing.assert_close(torch.compile(both, fullgraph=True, backend="aot_eager")(strided), both(case))
