import json

import pytest
from scipy import stats

from bench import box_spam
from bench.cards import experiments, summary
from polia.demo import run as demo
from tests import tiny
from tests.data import labelled


@pytest.mark.parametrize("method", experiments.EXPERIMENTS)
def test_a_trial_runs_every_arm_once(tmp_path, method):
    for split, count in (("train", 16), ("test", 8)):
        labelled.write_sets(tmp_path / split, labelled.random_scenes(count))
    for part in tiny.make_model("idefics3"):
        part.save_pretrained(tmp_path / "model")
    trial = {"max_steps": 1, "max_completion_length": 2, "max_pixels": 32 * 32, "bf16": False}
    setup = experiments.Setup(tmp_path, tmp_path / "out", str(tmp_path / "model"), trial)
    _, arms = results = experiments.EXPERIMENTS[method](setup, [0])
    settings = [json.loads(path.read_text())["settings"] for path in sorted(setup.folder.glob("*-0/run.json"))]
    assert [(x["gate"] if method == "vzero" else (x["omega"], "boxes" in x["rewards"])) for x in settings] == {
        "polia": [(0, False), (0, True), (1, False)],
        "vzero": ["off", "rollout"],
    }[method]
    setup.model = "gone"
    assert experiments.EXPERIMENTS[method](setup, [0]) == results
    assert all(f"| {arm} | " in summary.table(results) for arm in arms)


def test_an_interval_is_at_least_as_wide_as_the_seeds_own():
    levels = [0.5, 0.7, 0.6]
    runs, control = (
        [[{"image": str(row), "category": "which", "iou": level} for row in range(1000)] for level in own]
        for own in (levels, [0.4] * 3)
    )
    low, high = stats.ttest_1samp(levels, 0).confidence_interval()
    assert summary.change(runs, control, "iou") == pytest.approx((0.2, (high - low) / 2), abs=1e-4)


def test_a_trial_of_the_box_spam_experiment(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "HELD_OUT_SCENES", 2)
    monkeypatch.setattr(demo, "_POLIA_BATCH", 1)
    assert list(box_spam.run_seed(tmp_path, 0, steps=1)) == ["warm start", "0", "0.25", "1"]
    records = [json.loads(path.read_text()) for path in tmp_path.glob("*/penalty-*/run.json")]
    assert sorted(record["settings"]["unmatched_penalty"] for record in records) == [0, 0.25, 1]
