import json

import pytest
import torch
from scipy import stats

from bench.ablations import arms, summary
from polia.demo import run as polia_demo
from vzero import demo as vzero_demo


@pytest.mark.parametrize("method", arms.ARMS)
def test_each_arm_changes_its_one_setting_and_is_run_once(tmp_path, monkeypatch, method):
    for demo in (polia_demo, vzero_demo):
        monkeypatch.setattr(demo, "HELD_OUT_SCENES", 2)
    monkeypatch.setattr(polia_demo, "_POLIA_BATCH", 1)
    monkeypatch.setattr(vzero_demo, "_VZERO_BATCH", 1)
    arms.run_seed(tmp_path, method, seed=0, steps=1)
    results = [arms.result_file(tmp_path, method, 0, arm) for arm in arms.ARMS[method]]
    full, *others = (
        vars(torch.load(path.with_suffix("") / "training_args.bin", weights_only=False)) for path in results
    )
    plain = [name for name, value in full.items() if isinstance(value, int | float | str) and name != "output_dir"]
    assert [{name: one[name] for name in plain if one[name] != full[name]} for one in others] == {
        "polia": [{"omega": 0}, {"extrinsic_weight": 0}, {"group_size": 16}, {"group_size": 24}],
        "vzero": [{"gate": "off"}, {}, {"loss": "exact"}],
    }[method]
    written = [path.stat().st_mtime_ns for path in results]
    arms.run_seed(tmp_path, method, seed=0, steps=1)
    assert [path.stat().st_mtime_ns for path in results] == written


def test_a_random_crop_has_the_evidences_size_and_is_seldom_the_evidence():
    rows = arms.with_random_crops(vzero_demo.unlabelled_rows(0, 4), 0)
    true_crops = [row["image"].crop(row["boxes"][0]) for row in rows]
    assert [row["positive_crop"].size for row in rows] == [crop.size for crop in true_crops]
    assert sum(row["positive_crop"] == crop for row, crop in zip(rows, true_crops, strict=True)) < 3


def test_the_table_pairs_arms_by_seed(tmp_path):
    full, gateless = [0.5, 0.9, 0.6, 0.8, 0.7], [0.49, 0.87, 0.58, 0.77, 0.69]
    for method, own in arms.ARMS.items():
        for seed in arms.SEEDS:
            for arm in ("warm start", *own):
                curve = [[1, 0.1], [2, (gateless if arm == "no gate" else full)[seed]]]
                names = "eval_accuracy", "eval_iou", "reward", "object_groups", "object_groups_spread"
                path = arms.result_file(tmp_path, method, seed, arm)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(
                    json.dumps({"eval_accuracy": 0.1} if arm == "warm start" else dict.fromkeys(names, curve))
                )
    low, high = stats.ttest_rel(gateless, full).confidence_interval()
    assert f"| no gate | -2.0 ± {50 * (high - low):.1f} | -1.0 ± " in summary.table(tmp_path, "vzero")
    summary.plot(tmp_path, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 10_000
