"""Training does what it is for, on the demo's scenes. All runs start from one warm start."""

import pytest

from polia import load_rows
from polia.demo.run import reinforce, warm_up
from polia.demo.scenes import make_rows
from polia.evaluation.config import DecodingConfig
from polia.scoring.boxes import union_iou
from vzero.cli import main as vzero
from vzero.prepare import propose_boxes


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
    print(f"IoU {before['eval_iou']:.3f} -> {after['eval_iou']:.3f} with omega {sign}")
    assert sign * (after["eval_iou"] - before["eval_iou"]) > 0.02


def test_a_warmed_up_model_proposes_boxes_that_vzero_trains_on(start, tmp_path):
    scenes = make_rows(300, "withheld")
    rows = [{"image": scene["image"], "question": scene["question"], "id": i} for i, scene in enumerate(scenes)]
    propose_boxes(start[0], rows, DecodingConfig(str(tmp_path / "ready"), batch_size=100))
    overlaps = [
        union_iou(row.boxes, scenes[row.extra["id"]]["boxes"]) for row in load_rows(tmp_path / "ready" / "train.jsonl")
    ]
    print(f"{len(overlaps)} of {len(scenes)} rows grounded, mean IoU {sum(overlaps) / len(overlaps):.3f}")
    assert sum(overlaps) / len(scenes) > 0.5
    arguments = f"train --teacher self --max_steps 2 --max_completion_length 32 --model {start[0]}".split()
    assert (
        vzero([*arguments, "--data", str(tmp_path / "ready" / "train.jsonl"), "--output_dir", str(tmp_path / "out")])
        == 0
    )
