"""What keeps an evaluation from flattering a model that ignores its images."""

import itertools
import json
from statistics import fmean

import numpy as np
import pytest

from polia.cli import main
from polia.evaluation.baselines import baselines, best_constant_box
from polia.scoring.boxes import union_iou
from tests.evaluation.parrot import read_lines, write_rows
from tests.pages import Page


@pytest.mark.parametrize("seed", range(3))
def test_no_box_on_a_grid_beats_the_best_constant_box(seed):
    rng = np.random.default_rng(seed)
    corners = [rng.uniform(0, 0.6, (1 + row % 2, 2)) for row in range(8)]
    rows = [np.c_[own, own + rng.uniform(0.1, 0.4, own.shape)] for own in corners]

    def score(box):
        return fmean(union_iou([box], own.tolist()) for own in rows)

    spans = list(itertools.combinations(np.linspace(0, 1, 9).tolist(), 2))
    assert score(best_constant_box(rows)) >= max(score((x[0], y[0], x[1], y[1])) for x in spans for y in spans)


def test_one_answer_for_each_kind_of_question_is_no_better_than_blind():
    kinds = {"count": ("1", "2"), "exists": ("yes", "no")}
    rows = [
        {"question": "?", "category": kind, "reference": own[n % 3 == 0], "answer": own[0], "accuracy": n % 3 > 0}
        for kind, own in kinds.items()
        for n in range(12)
    ]
    blind = {"accuracy": {"mean": pytest.approx(2 / 3), "answer": "1 / yes"}}
    assert baselines(rows) == {"baselines": blind, "alike": {"answer": 1}}
    assert baselines([x | {"category": n} for n, x in enumerate(rows)])["baselines"]["accuracy"]["mean"] == 1 / 3


def test_a_model_with_one_output_is_shown_as_one(parrot, tmp_path, capsys):
    """It always answers B, with the top left quarter as its box."""
    rows = [{"answer": "B", "boxes": [[0, 0, 50, 30 + n / 2]]} for n in range(2)]
    rows += [{"answer": "A", "boxes": [[60, 40, 90, 60], [0, 0, 9, 9]]}] * 3 + [{"answer": "A", "boxes": []}, {}]
    data, out = write_rows(tmp_path / "data" / "rows.jsonl", rows), tmp_path / "out"
    flags = f"--model {parrot} --data {data} --output_dir {out} --max_completion_length 1 --rollout transformers"
    assert main(["eval", *flags.split()]) == 0
    text, results = capsys.readouterr().out, json.loads((out / "rows" / "results.json").read_text())
    assert 'Always answering "A" scores 66.7%. The model is not clearly better.' in text
    assert "100% give the same answer" in text and "100% give the same boxes" in text
    assert results["baselines"]["iou"]["mean"] >= results["iou"]["mean"] > 0.4
    assert [results[name]["mean"] for name in ("precision", "recall", "f1")] == pytest.approx([2 / 6, 2 / 8, 4 / 14])
    assert read_lines(out / "rows" / "predictions.jsonl")[-1]["boxes"] == [[0, 0, 50, 33]]

    assert main(["report", str(out)]) == 0
    page = Page(out / "rows" / "report.html")
    assert all(
        part in page.text for part in ("Right: 2 rows", "Wrong: 4 rows", "Not scored: 1 rows", "Always answering")
    )
    assert [tag for tag, _ in page.elements].count("path") >= 2 * (8 + 7)  # each box has a line below it
