"""Training does what it is for, on the demo's scenes. All runs start from one warm start."""

import pytest

from polia.demo.run import reinforce, warm_up


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("warmup")
    return folder, warm_up(folder, seed=0)


def test_polia_raises_accuracy_and_iou(start, tmp_path):
    folder, before = start
    after = reinforce(folder, tmp_path, seed=0, steps=200)
    assert after["eval_accuracy"] > before["eval_accuracy"] + 0.1
    assert after["eval_iou"] > before["eval_iou"] + 0.1


@pytest.mark.parametrize("sign", [1, -1])
def test_the_intrinsic_advantage_alone_moves_iou_with_its_sign(start, tmp_path, sign):
    folder, before = start
    after = reinforce(folder, tmp_path, seed=0, steps=60, extrinsic_weight=0, kl_coef=0, omega=sign)
    assert sign * (after["eval_iou"] - before["eval_iou"]) > 0.02
