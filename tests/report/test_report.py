import json
import math
import random
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from polia import PoliaError
from polia.cli import main
from polia.models.loading import load_model
from polia.models.vocabulary import Vocabulary
from polia.report import charts
from polia.report.log import Series, read_log
from polia.report.page import write_report
from polia.report.pictures import corners, make_picture
from polia.report.samples import Group, Sample, WrittenBox, read_snapshots, snapshot_files, write_snapshot
from polia.report.tokens import stretches
from polia.run_folder import samples_folder
from polia.training.snapshots import Snapshots, token_texts
from tests import ROOT, reference, tiny
from tests.pages import Page, decoded, full_report
from tests.trainers import BOXES, ROWS, length_reward, make_trainer

HOSTILE = """</script></style></title></svg><img src=x onerror=alert(1)>" onload="a' onclick='b {{ 7*7 }} &amp; <!--"""


def write_log(folder, lines):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def test_the_recorded_groups_hold_the_methods_advantages(tmp_path):
    rows = [ROWS[0], ROWS[2]]
    trainer = make_trainer(tmp_path, rows=rows, omega=0.5, group_size=24, mask_truncated=True, max_steps=1)
    trainer.train()
    (shown,), tokenizer = read_snapshots(tmp_path)[0].values(), trainer.processing_class.tokenizer
    page = full_report(tmp_path)
    for group, stored in zip(trainer.sampled, shown, strict=True):
        row = group[0].prompt.row
        words = [[tokenizer.decode([token]) for token in one.completion.token_ids] for one in group]
        cut = [own[-1] != tokenizer.eos_token for own in words]
        rewards = [
            math.nan if out else length_reward(["".join(own[:-1])], None)[0]
            for own, out in zip(words, cut, strict=True)
        ]
        found = [(i, t, word) for i, own in enumerate(words) for t, word in enumerate(own) if word in BOXES]
        boxes = [[edge * 64 / 1000 for edge in json.loads(word)] for *_, word in found]
        objects, _, intrinsic, _ = reference.object_advantages(
            boxes, [i for i, *_ in found], row.boxes, [0, 0], [(64, 64)], rewards, [0] * len(group)
        )
        assert any(intrinsic) and any(cut) and -1 in objects

        assert (stored.question, stored.answer) == (row.question, row.answer)
        assert [decoded(one).tobytes() for one in stored.pictures] == [one.tobytes() for one in row.images]
        texts = [tokenizer.decode(one.completion.token_ids) for one in group]
        assert ["".join(one.tokens) for one in stored.rollouts] == texts
        assert all(stored.rollouts[i].tokens[t] == word for i, t, word in found)
        figures = [one.figures for one in stored.rollouts]
        assert [one["reward"] for one in figures] == [None if math.isnan(one) else one for one in rewards]
        extrinsic = reference.z_scores(rewards)
        for (i, *_), match in zip(found, objects, strict=True):
            extrinsic[i] -= 0.25 * (match < 0 and not cut[i])
        assert [one["extrinsic advantage"] for one in figures] == pytest.approx(extrinsic, abs=1e-4)
        written = [box for one in stored.rollouts for box in one.boxes]
        assert [box.match for box in written] == [None if one < 0 else one for one in objects]
        np.testing.assert_allclose([box.corners for box in written], boxes, atol=0.005)
        expected = {(i, t): 0.5 * value for (i, t, _), value in zip(found, intrinsic, strict=True) if not cut[i]}
        coloured = {
            (i, t): value
            for i, one in enumerate(stored.rollouts)
            for t, value in enumerate(one.token_values.get("intrinsic advantage", []))
            if value is not None
        }
        assert coloured == pytest.approx(expected, abs=1e-4)
    distinct = [one for group in shown for i, one in enumerate(group.rollouts) if one not in group.rollouts[:i]]
    assert len(page.values("use", "href")) == len(distinct) < 48
    unmatched = [box.match is None for one in distinct for box in one.boxes]
    drawn = page.values("path", "class")  # the legend has one of each
    assert (drawn.count("box unmatched") - 1, drawn.count("box matched") - 1) == (
        sum(unmatched),
        unmatched.count(False),
    )


def test_recording_changes_no_weight_and_draws_no_random_number(tmp_path):
    def outcome(snapshots):
        make_trainer(tmp_path / str(snapshots), max_steps=2, report_snapshots=snapshots).train()
        weights = (tmp_path / str(snapshots) / "model.safetensors").read_bytes()
        return weights, random.random(), np.random.rand(), torch.rand(()).item()

    assert outcome(0) == outcome(2)
    assert [list(snapshot_files(tmp_path / name)) for name in "02"] == [[], [1, 2]]
    assert "recorded none" in Page(tmp_path / "0" / "_report.html").text


def drive(folder, steps, count, per_batch=1, start=0, stop=None):
    """Offers three batches of one group at each sampling. Returns the steps of the groups that had to be built."""
    args = SimpleNamespace(output_dir=folder, should_save=True, report_snapshots=count, steps_per_batch=per_batch)
    snapshots, built = Snapshots(args), []

    def groups(done):
        built.append(done + 1)
        yield Group("?", None, [], "", [])

    snapshots.on_train_begin(args, SimpleNamespace(global_step=start, max_steps=steps), None)
    for done in range(start, stop or steps, per_batch):
        for _ in range(3):
            snapshots.offer(done, groups(done))
    return built


@pytest.mark.parametrize(
    ("steps", "count", "per_batch", "expected"),
    [
        (10_000, 4, 1, [1, 3334, 6667, 10_000]),
        (3, 8, 1, [1, 2, 3]),
        (9, 1, 1, [9]),
        (10, 3, 4, [1, 5, 9]),
        (5, 0, 1, []),
    ],
)
def test_only_the_planned_steps_build_groups(tmp_path, steps, count, per_batch, expected):
    assert drive(tmp_path, steps, count, per_batch) == sorted(expected * 2)
    assert {step: len(groups) for step, groups in read_snapshots(tmp_path)[0].items()} == dict.fromkeys(expected, 2)


def test_a_resume_drops_later_snapshots_and_a_longer_run_keeps_no_more(tmp_path):
    drive(tmp_path, 10, 4)
    drive(tmp_path, 10, 4, start=4, stop=5)
    assert list(snapshot_files(tmp_path)) == [1, 4]
    for done in range(10, 100, 10):
        drive(tmp_path, done + 10, 4, start=done)
    steps = list(snapshot_files(tmp_path))
    assert (len(steps), steps[0], steps[-1]) == (4, 1, 100) and min(np.diff(steps)) >= 10


@pytest.mark.parametrize("count", [-1, 201])
def test_the_number_of_snapshots_is_checked(tmp_path, count):
    with pytest.raises(PoliaError, match=r"report_snapshots must be at (least 0|most 200)"):
        make_trainer(tmp_path, report_snapshots=count)


def test_a_report_that_cannot_be_written_costs_no_model(tmp_path, caplog):
    samples_folder(tmp_path).touch()
    (tmp_path / "_report.html").mkdir()
    trainer = make_trainer(tmp_path)
    trainer.train()
    torch.testing.assert_close(load_model(tmp_path).state_dict(), trainer.model.state_dict())
    assert "were not recorded" in caplog.text and "The report was not written" in caplog.text
    assert not list(tmp_path.glob("*.draft"))


def test_text_from_rows_and_models_stays_text(tmp_path):
    def page(text):
        folder = write_log(tmp_path / text.replace("/", ""), [{"step": 1, f"reward/{text}": 1, f"seconds/{text}": 1}])
        (folder / "run.json").write_text(json.dumps({"format": 1, "method": text}))
        picture = make_picture(text, tiny.noise(9, 9), [(1, 1, 5, 5)])
        box = WrittenBox([5, 5, 1, 1], None, {text: 1})
        sample = Sample([text, text], {text: [1, None]}, {text: None}, text, [box])
        write_snapshot(folder, 1, [Group(text, text, [picture], text, [sample])])
        write_report(folder)
        return full_report(folder)

    hostile, harmless = page(HOSTILE), page("harmless")
    assert [(tag, list(own)) for tag, own in hostile.elements] == [(tag, list(own)) for tag, own in harmless.elements]
    assert hostile.marked == [(HOSTILE, "s3", f"{HOSTILE} 1")]
    assert hostile.values("meta", "content")[0].startswith("default-src 'none'; img-src data:;")
    links = [value for _, own in hostile.elements for name, value in own.items() if name in ("href", "src")]
    assert len(links) == 2 and all(link.startswith(("#", "data:image/png;base64,")) for link in links)


def test_characters_that_span_tokens_stay_whole():
    vocabulary, text = Vocabulary(tiny.make_model()[1]), "a 猫" * 2 + "🐈" * 3
    texts = token_texts(token_ids := vocabulary.encode(text), vocabulary)
    assert "".join(texts) == text and len(texts) == len(token_ids) > len(text)
    assert "".join(token_texts(token_ids[:-1], vocabulary)) == text[:-1] + "\ufffd"

    sample = Sample(["a", "", "", "猫", "1", "2", "b"], {"gap": [0.05, 0.2, -3, 1, 0.5, 0.5, None]}, {})
    *coloured, plain = stretches(sample)
    assert [(one.text, one.shade) for one in coloured] == [("a", 0), ("猫", -4), ("12", 2)] and plain == ("b", {})


@pytest.mark.parametrize(("size", "shrunk"), [((3000, 2000), (448, 299)), ((4000, 1), (448, 1)), ((1, 1), (1, 1))])
def test_pictures_are_shrunk_and_boxes_keep_their_frame(size, shrunk):
    picture = make_picture("", image := Image.new("RGB", size), [(0, 0, *size)])
    assert (decoded(picture).size, image.size, picture.true_boxes) == (shrunk, size, [[0, 0, *size]])
    assert corners((-math.inf, 0.5, 1e300, math.inf), size) == [-size[0], 0.5, 2 * size[0], 2 * size[1]]


def test_a_long_log_makes_a_small_page_that_keeps_its_spike(tmp_path):
    lines = ({"step": step, "loss": 1 / step, "grad_norm": 50 if step == 77_777 else 1} for step in range(1, 100_001))
    report = write_report(write_log(tmp_path, lines))
    assert report.stat().st_size < 25_000
    spike = Page(report).values("polygon", "points")[1].split()
    (x,) = (float(point.split(",")[0]) for point in spike if float(point.split(",")[1]) < 50)
    assert (x - charts.LEFT) / (charts.RIGHT - charts.LEFT) == pytest.approx(0.77777, abs=1 / charts.MAX_POINTS)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=20))
def test_any_values_lie_where_the_axis_says(values):
    series = Series()
    for step, value in enumerate(values, 1):
        series.add(step, value)
    chart = charts.lay_out({"training": series}, len(values))
    (bottom, low), *_, (top, high) = ((y, float(label)) for y, label in chart.y_ticks)
    expected = [bottom + (top - bottom) * (value - low) / (high - low) for value in values]
    assert [marker.y for marker in chart.lines[0].markers] == pytest.approx(expected, abs=0.1)


def test_time_adds_up_over_lines_that_cover_different_steps(tmp_path):
    lines = [
        {"step": 1, "loss": 1, "seconds/rollout": 8, "seconds/update": 3, "seconds/optimizer": 1},
        {"step": 1, "eval_accuracy": 0.5, "eval_seconds/total": 7},
        {"step": 11, "loss": None, "seconds/update": 2, "seconds/optimizer": 0.5},
    ]
    log = read_log(write_log(tmp_path, lines) / "metrics.jsonl")
    assert log.seconds == {"rollout": 8, "update": 2 + 15, "optimizer": 1 + 5, "evaluation": 7}
    assert (list(log.training["seconds"].values), list(log.held_out)) == ([11, 2], ["accuracy"])


def test_a_run_in_any_state_gets_a_page(tmp_path):
    assert "Nothing is logged yet" in Page(write_report(write_log(tmp_path, []))).text
    (tmp_path / "metrics.jsonl").write_text('{"step": 0, "eval_iou": 0}\n{"step": 1, "loss": 2}\n{"step": 2, "lo')
    page = Page(write_report(tmp_path))
    assert "not finished" in page.text and page.values("p", "class").count("problem") == 0

    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write("\n[]\n\n")  # ends the torn line; a blank one is no damage
    write_snapshot(tmp_path, 1, [Group("Still here?", None, [], "", [])])
    (samples_folder(tmp_path) / "step-2.json").write_text('{"format": 1, "gro')
    (samples_folder(tmp_path) / "step-3.json").write_text('{"format": 2}')
    text = Page(write_report(tmp_path, tmp_path.with_suffix(".html"))).text
    for part in ("Still here?", "step-2.json is left out: it cannot", "format 2, from a newer polia", "left out: 2."):
        assert part in text


def test_the_command_takes_a_folder_of_old_runs_and_imports_no_torch(tmp_path):
    with tarfile.open(ROOT / "tests" / "released" / "run-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    write_log(tmp_path / "warmup", [{"step": 1, "loss": 1}])
    program = "import sys, polia.cli; sys.exit(polia.cli.main() or 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program, "report", tmp_path], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert done.stdout.splitlines() == [str(tmp_path / name / "_report.html") for name in ("vzero", "warmup")]
    text = Page(tmp_path / "vzero" / "_report.html").text
    assert "Evidence score" in text and "teacher" in text and "recorded none" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone", "gone is not a folder"),
        (".", "holds no run: there is no metrics.jsonl in it or in a folder directly inside; try demo"),
        ("demo --output one.html", "holds several: demo/a, demo/b"),
        ("demo/a --output demo/a/metrics.jsonl", "must name an .html file"),
        ("demo/a --output gone/one.html", "in a folder that exists"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_log(tmp_path / "demo" / name, [])
    assert main(["report", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert main(["report", "demo/a", "--output", "one.html"]) == 0
    assert list(tmp_path.rglob("*.html")) == [tmp_path / "one.html"]
