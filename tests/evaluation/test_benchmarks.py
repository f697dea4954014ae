"""Each adapter reads a few made-up records, stored as its publisher stores the real ones."""

import json

import datasets
import pytest

from polia.cli import main
from polia.data.images import load_image
from polia.evaluation.benchmark_rows import load_benchmark
from polia.evaluation.benchmarks import BENCHMARKS
from tests.evaluation.parrot import read_lines
from tests.evaluation.published import CASES, publish


def test_gqa_and_mme_are_read_from_where_they_now_lie():
    assert [BENCHMARKS[name].hub_id for name in ("gqa", "mme")] == ["lmms-lab-encoder/GQA", "lmms-lab-encoder/MME"]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        yield {name: publish(tmp_path_factory.mktemp(name), parts) for name, (parts, _) in CASES.items()}


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_adapter_gives_the_right_image_question_and_reference(copies, name):
    rows = load_benchmark(name, copies[name], coco_images=copies["vsr"])
    assert [(load_image(row.images[0]).tobytes(), row.question, row.answer) for row in rows] == [
        (image.tobytes(), *texts) for image, *texts in CASES[name][1]
    ]


def test_all_benchmarks_in_one_command(copies, parrot, tmp_path, capsys):
    flags = ["--model", str(parrot), "--output_dir", str(tmp_path), "--max_completion_length", "1"]
    named = [f"{name}={folder}" for name, folder in copies.items()]
    assert main(["eval", *flags, "--coco_images", copies["vsr"], "--benchmark", *named]) == 0
    results = {name: json.loads((tmp_path / name / "results.json").read_text()) for name in BENCHMARKS}
    right = {"mathvista": 1 / 2, "mathvision": 1 / 3, "vstar": 1, "hrbench4k": 1 / 3, "hrbench8k": 1 / 3}
    right |= {"zoombench": 1 / 2, "mmstar": 1}
    assert {name: one["accuracy"]["mean"] for name, one in results.items()} == dict.fromkeys(BENCHMARKS, 0) | right
    assert results["hrbench8k"]["official"] == {"mean of single and cross": 50}
    assert {name: part["rows"] for name, part in results["tallyqa"]["categories"].items()} == {
        "simple": 2,
        "complex": 1,
    }
    assert results["zoombench"]["iou"]["mean"] == 0.75
    assert read_lines(tmp_path / "mathvista" / "predictions.jsonl")[1]["decimals"] == 1
    # Neither MME's sum nor ZoomBench's score, with no judge, can be had from these rows.
    assert capsys.readouterr().out.count("needs every row and its score") == 2


def test_a_sample_gets_no_official_score(copies, parrot, tmp_path):
    flags = ["--model", str(parrot), "--output_dir", str(tmp_path), "--max_completion_length", "1", "--limit", "2"]
    assert main(["eval", *flags, "--benchmark", f"hrbench4k={copies['hrbench4k']}"]) == 0
    results = json.loads((tmp_path / "hrbench4k-sample-2" / "results.json").read_text())
    assert (len(results["categories"]), results["rows_in_set"], [*results["official"].values()]) == (2, 3, [None])


def test_mmes_sum():
    _, official = BENCHMARKS["mme"].official
    predictions = [
        {"category": category, "pair": pair, "accuracy": float((category, pair, question) != (0, 0, 0))}
        for category in range(14)
        for pair in range(2)
        for question in range(2)
    ]
    assert official(predictions) == 13 * 200 + 75 + 50
    assert official(predictions[1:]) is official(predictions[4:]) is None


def test_zoombench_takes_the_judges_word_only_on_open_questions():
    _, official = BENCHMARKS["zoombench"].official
    predictions = [{"reference": "A", "accuracy": 1, "judge": 0}, {"reference": "AB", "accuracy": 0, "judge": 0.5}]
    assert official(predictions) == 75


@pytest.mark.parametrize(
    ("name", "copy", "message"),
    [("logicvista", "zoombench", "lacks question, answer; its columns are image"), ("vsr", "vsr", "needs coco_images")],
)
def test_a_copy_that_cannot_be_used_is_refused(copies, parrot, tmp_path, capsys, name, copy, message):
    assert (
        main(["eval", "--model", str(parrot), "--output_dir", str(tmp_path), "--benchmark", f"{name}={copies[copy]}"])
        == 2
    )
    assert message in capsys.readouterr().err
