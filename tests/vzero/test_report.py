import random

import pytest
import torch

from polia.report.samples import read_snapshots
from tests import reference, tiny
from tests.pages import decoded, full_report
from tests.vzero.trainers import make_trainer, whole_prompt
from vzero.views import make_views


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "mask_truncated": True},
        {"gate": "token", "gamma": 2.0},
        {"gate": "off"},
        {"loss": "exact"},
    ],
    ids=str,
)
@torch.no_grad()
def test_the_recorded_groups_hold_the_crops_gaps_and_gates(tmp_path, settings):
    trainer = make_trainer(tmp_path, "qwen3_vl", max_steps=1, **settings)
    with torch.enable_grad():
        trainer.train()
    args, teacher, page = trainer.args, trainer.method.teacher, full_report(tmp_path)
    (shown,), rng = read_snapshots(tmp_path)[0].values(), random.Random(f"views {args.seed} 0")
    for group, stored in zip(trainer.sampled, shown, strict=True):
        row = group[0].prompt.row
        crops = make_views(row, None if args.gate == "off" else args.negative, rng)
        assert [decoded(one).tobytes() for one in stored.pictures[1:]] == [crop.tobytes() for crop in crops]
        assert all(f"data:image/png;base64,{one.base64}" in page.values("image", "href") for one in stored.pictures)

        masked = [args.mask_truncated and one.completion.truncated for one in group]
        assert ["left out of the loss" in one.remark for one in stored.rollouts] == masked
        completions = [one.completion for one, out in zip(group, masked, strict=True) if not out]
        samples = [one for one, out in zip(stored.rollouts, masked, strict=True) if not out]
        views = [
            [tiny.plain_logprobs(teacher.model, [view], one.token_ids, 1, teacher.excluded_ids) for one in completions]
            for view in (whole_prompt(teacher.encoder.processor, row, crop) for crop in crops)
        ]
        baseline = [torch.tensor(one.logprobs) for one in completions] if args.gate == "off" else views[1]
        for sample, positive, other in zip(samples, views[0], baseline, strict=True):
            assert next(iter(sample.token_values.values())) == pytest.approx((positive - other).tolist(), abs=1e-3)
        if args.gate == "off":
            assert not any(one.figures for one in samples) and "The gate is off" in page.text
            continue
        lists = ([one.tolist() for one in view] for view in views)
        gates = reference.evidence_gate(*lists, [0] * len(samples), gamma=args.gamma, per_token=args.gate == "token")
        for sample, gate in zip(samples, gates, strict=True):
            assert next(iter(sample.figures.values())) == pytest.approx(sum(gate) / len(gate), abs=1e-3)
            assert sample.token_values.get("gate") == (pytest.approx(gate, abs=1e-3) if args.gate == "token" else None)
    assert {"s1", "s-1"} <= {shade for _, shade, _ in page.marked}
