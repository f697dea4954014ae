import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile

import pytest
import torch
from peft import LoraConfig, get_peft_model

from polia import EvalConfig, Judge, PoliaError, evaluate
from polia.cli import main
from polia.evaluation import evaluator
from polia.evaluation.predictions import add_judge_scores, score
from polia.models.loading import load_model
from polia.models.prompts import DEFAULT_INSTRUCTION
from polia.models.vocabulary import excluded_ids
from polia.rollout.transformers_backend import TransformersRollout
from tests import ROOT, tiny
from tests.evaluation.parrot import SAID, read_lines, write_rows
from tests.judge_server import KEY, judge_server
from vzero import VZeroConfig, VZeroTrainer

ROWS = [
    {"answer": "B", "boxes": [[0, 0, 100, 30]], "category": "easy"},
    {"answer": "blue", "question": "Colour?\nA. red\nB. blue", "category": "easy"},
    {"answer": "C", "boxes": [[0, 0, 50, 31]], "category": 7},
    {},
]


def saved(folder, family="qwen2_5_vl", seed=0):
    for part in tiny.make_model(family, seed=seed):
        part.save_pretrained(folder)
    return folder


def run(model, data, folder, judge=None, **settings):
    return evaluate(model, data, EvalConfig(str(folder), **{"max_completion_length": 1} | settings), judge=judge)


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "my data" / "rows.jsonl", ROWS)


@pytest.fixture
def asked(monkeypatch):
    """The number of rows in each call to the model."""
    sizes, generate = [], TransformersRollout.generate

    def counting(self, prompts, *sampling):
        sizes.append(len(prompts))
        return generate(self, prompts, *sampling)

    monkeypatch.setattr(TransformersRollout, "generate", counting)
    return sizes


def test_scores_and_every_prediction(parrot, data, tmp_path, capsys):
    flags = ["--model", parrot, "--data", data, "--output_dir", tmp_path / "out", "--max_completion_length", 1]
    assert main(["eval", *map(str, flags)]) == 0
    predictions = read_lines(tmp_path / "out" / "rows" / "predictions.jsonl")
    assert [(one["output"], one["answer"]) for one in predictions] == [(SAID, "B")] * 4
    assert [(one.get("accuracy"), one.get("iou")) for one in predictions] == [(1, 0.5), (1, None), (0, 1), (None, None)]
    assert (predictions[2]["source"], predictions[2]["boxes"]) == (f"{data}, row 3", [[0, 0, 50, 31]])
    results = json.loads((tmp_path / "out" / "rows" / "results.json").read_text())
    assert (results["accuracy"]["rows"], results["iou"]["mean"], results["truncated"]) == (3, 0.75, 4)
    assert results["categories"]["easy"]["accuracy"]["mean"] == 1
    assert "66.7% (20.8% to 93.9%)" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava"])
def test_the_answers_are_those_of_transformers_own_greedy_decoding(tmp_path, family):
    rows = [{"image": tiny.noise(60 + 30 * index, 70), "question": "What?" * (index + 1)} for index in range(3)]
    run(saved(tmp_path / "model", family), rows, tmp_path / "out", max_completion_length=5, instruction="")
    model, processor = tiny.make_model(family)
    for row, prediction in zip(rows, read_lines(tmp_path / "out" / "rows" / "predictions.jsonl"), strict=True):
        content = [{"type": "image", "image": row["image"]}, {"type": "text", "text": row["question"]}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        written = model.generate(**inputs, max_new_tokens=5, suppress_tokens=list(excluded_ids(model, processor)))
        assert prediction["output"] == processor.decode(written[0, inputs["input_ids"].shape[1] :])


KILLED_IN_THE_SECOND_WRITE = """
import json, os, sys
from polia.cli import main
from polia.evaluation.journal import Journal

add = Journal.add
def dying(self, records):
    if self.records:
        add(self, records)
        os.truncate(self._path, self._path.stat().st_size - 9)
        os.kill(os.getpid(), 9)
    add(self, records)
Journal.add = dying
main(sys.argv[1:])
"""


def test_a_kill_and_a_resume_give_the_same_files(tmp_path, asked):
    data = write_rows(tmp_path / "data" / "rows.jsonl", ROWS + ROWS)
    flags = [
        "eval",
        "--model",
        saved(tmp_path / "model"),
        "--data",
        data,
        "--max_completion_length",
        6,
        "--batch_size",
        3,
    ]
    whole, broken = ([*map(str, flags), "--output_dir", str(tmp_path / name)] for name in ("whole", "broken"))
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_SECOND_WRITE, *broken], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert main(broken) == main(broken) == main(whole) == 0
    assert asked == [3, 2, 3, 3, 2]
    for name in ("predictions.jsonl", "results.json"):
        assert (tmp_path / "broken" / "rows" / name).read_text() == (tmp_path / "whole" / "rows" / name).read_text()


def test_mended_labels_and_moved_files_cost_no_decoding_but_a_new_image_does(parrot, data, tmp_path, asked):
    run(parrot, data, tmp_path / "out", batch_size=1)
    moved = write_rows(tmp_path / "elsewhere" / "rows.jsonl", [row | {"answer": "B"} for row in ROWS])
    assert run(parrot, moved, tmp_path / "out", batch_size=1)["accuracy"]["mean"] == 1
    assert len(asked) == 4
    tiny.noise(70, 70).save(moved.parent / "3.png")
    run(parrot, moved, tmp_path / "out", batch_size=1)
    assert len(asked) == 5


def test_another_job_cannot_take_the_saved_answers(data, tmp_path):
    model = saved(tmp_path / "model")
    run(model, data, tmp_path / "out")
    with pytest.raises(PoliaError, match="other instruction and max_completion_length"):
        run(model, data, tmp_path / "out", instruction="Hm.", max_completion_length=2)
    changed = load_model(model)
    with torch.no_grad():
        changed.lm_head.weight[-9, -1] += 1
    changed.save_pretrained(model)
    with pytest.raises(PoliaError, match="other model weights"):
        run(model, data, tmp_path / "out")
    with pytest.raises(PoliaError, match="already holds other files"):
        run(model, data, model)


@pytest.mark.parametrize(("text", "accuracy"), [("Hm. The answer is 2", 0), ("Hm.</think> The answer is 2", 1)])
def test_reasoning_that_the_template_opened_is_no_answer(text, accuracy):
    output = {"output": text, "tokens": 9, "truncated": True, "boxes": []}
    assert score({"question": "How many?", "reference": "2"}, output, thinking=True)["accuracy"] == accuracy


def test_limit_is_a_sample_that_a_larger_one_contains(parrot, tmp_path):
    rows = [{"question": str(index), "answer": "B"} for index in range(100)]
    taken = []
    for limit in (5, 10):
        assert run(parrot, rows, tmp_path, limit=limit)["rows"] == limit
        taken.append(
            {int(one["question"]) for one in read_lines(tmp_path / f"rows-sample-{limit}" / "predictions.jsonl")}
        )
    assert taken[0] < taken[1] and max(taken[0]) > 10


def test_a_batch_of_long_prompts_is_split(parrot, data, tmp_path, asked, monkeypatch):
    monkeypatch.setattr(evaluator, "_MAX_BATCH_TOKENS", 100)
    assert run(parrot, data, tmp_path / "out", prompt="vzero")["iou"]["mean"] == 0.75
    assert sum(asked) == 4 and len(asked) > 1 and max(asked) > 1


def test_an_adapter_is_known_by_its_base_too(data, tmp_path):
    base = saved(tmp_path / "base")
    get_peft_model(load_model(base), LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    run(tmp_path / "adapter", data, tmp_path / "out")
    saved(base, seed=1)
    with pytest.raises(PoliaError, match="other model weights"):
        run(tmp_path / "adapter", data, tmp_path / "out")


def test_weights_that_do_not_load_leave_the_folder_free(data, tmp_path):
    os.truncate(saved(tmp_path / "model") / "model.safetensors", 2000)
    with pytest.raises(PoliaError, match="cannot be loaded"):
        run(tmp_path / "model", data, tmp_path / "out")
    assert run(saved(tmp_path / "model"), data, tmp_path / "out")["rows"] == 4


def test_no_file_of_the_users_is_overwritten(parrot, data, tmp_path):
    (own := data.with_name("progress.jsonl")).write_text('{"question": "What?"}')
    with pytest.raises(PoliaError, match="not written by polia"):
        run(parrot, own, own.parent)
    assert own.read_text() == '{"question": "What?"}'
    run(parrot, data.rename(data.with_name("progress.jsonl.jsonl")), tmp_path / "out")
    assert [path.parent.parent for path in tmp_path.rglob("results.json")] == [tmp_path / "out"]


def test_damaged_files_are_named(parrot, data, tmp_path, capsys):
    run(parrot, data, out := tmp_path / "out")
    for path, field in ((out / "progress.jsonl", '"tokens"'), (out / "rows" / "predictions.jsonl", '"image"')):
        path.write_text(path.read_text().replace(field, '"other"'))
    with pytest.raises(PoliaError, match=r"progress\.jsonl is damaged"):
        run(parrot, data, out)
    assert main(["compare", str(out), str(out)]) == 2
    assert "rows is damaged" in capsys.readouterr().err


def test_a_prompt_that_is_asked_for_outranks_the_saved_one(tmp_path):
    model, processor = tiny.make_model()
    model.config.polia = {"instruction": "Look.", "max_pixels": 9000, "box_frame": "fractions"}
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    for prompt, expected in ((None, ["Look.", 9000, "fractions"]), ("vzero", ["", 1_003_520, "fractions"])):
        settings = run(tmp_path / "model", [{"question": "What?"}], tmp_path / str(prompt), prompt=prompt)["settings"]
        assert [settings[name] for name in model.config.polia] == expected


def test_a_loaded_model_is_refused(parrot, data, tmp_path):
    with pytest.raises(PoliaError, match="save it first"):
        run(load_model(parrot), data, tmp_path / "out")


def test_bad_rows_stop_it_or_are_counted(parrot, data, tmp_path):
    (data.parent / "1.png").unlink()
    with pytest.raises(PoliaError, match=r"row 2: image .* does not exist"):
        run(parrot, data, tmp_path / "out")
    results = run(parrot, data, tmp_path / "out", skip_bad_rows=True)
    assert (results["rows"], len(results["skipped"])) == (3, 1)


def test_an_unknown_family_needs_its_frame_only_for_true_boxes(data, tmp_path):
    with pytest.raises(PoliaError, match="set box_frame"):
        run(saved(tmp_path / "model", "llava"), data, tmp_path / "out")
    assert run(tmp_path / "model", data, tmp_path / "out", box_frame="fractions")["no_boxes"] == 2


@pytest.mark.parametrize("origin", ["whole", "adapter", "release 0.1.0"])
def test_a_vzero_model_is_prompted_as_it_was_trained(tmp_path, origin):
    folder = tmp_path / "vzero"
    if origin == "release 0.1.0":
        with tarfile.open(ROOT / "tests" / "released" / "run-0.1.0.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        folder /= "checkpoint-1"
    else:
        config = VZeroConfig(output_dir=str(folder), lora_rank=2 if origin == "adapter" else None)
        row = {"image": tiny.noise(60, 60), "question": "What?", "boxes": [[5, 5, 20, 20]]}
        VZeroTrainer(saved(tmp_path / "start"), config, [row], teacher="self").save_model()
        (folder / "training_args.bin").unlink()
    rows = [{"question": "What?"}]
    assert run(folder, rows, tmp_path / "own")["settings"]["thinking"] is False
    assert run(folder, rows, tmp_path / "other", prompt="polia")["settings"]["thinking"] is None


def test_a_model_from_elsewhere_gets_the_prompt_that_is_asked_for(parrot, tmp_path):
    rows = [{"question": "What?"}]
    assert run(parrot, rows, tmp_path / "default")["settings"]["instruction"] == DEFAULT_INSTRUCTION.replace(
        "<think></think>", "<thinking></thinking>"
    )
    settings = run(parrot, rows, tmp_path / "vzero", prompt="vzero")["settings"]
    assert (settings["instruction"], settings["max_pixels"]) == ("", 1_003_520)


def test_a_judges_failure_is_counted_and_alone_is_retried(parrot, data, tmp_path, monkeypatch, capsys, caplog):
    flags = ["--model", parrot, "--data", data, "--output_dir", tmp_path / "out", "--max_completion_length", 1]
    with judge_server(monkeypatch) as server:
        server.reply = lambda case: {"C": 400, "blue": "0.5"}.get(case["reference"], "1")
        assert main(["eval", *map(str, flags), "--judge_url", server.url, "--judge_model", "big"]) == 2
        shown = "".join(capsys.readouterr())
        assert "judge (95%" not in shown and "so it has no mean: 1" in shown and "of rows are incomplete; run" in shown
        assert "judge" not in run(parrot, data, tmp_path / "out", Judge(server.url, "big"))
        compare = ["compare", *[str(tmp_path / "out")] * 2]
        assert main(compare) == 2
        table, refusal = capsys.readouterr()
        assert "accuracy" in table and "judge" not in table and "incomplete" in refusal

        server.reply = lambda case: "0"
        server.requests.clear()
        results = run(parrot, data, tmp_path / "out", Judge(server.url, "big"))
        assert (len(server.requests), results["judge"]["mean"], results["judge_missing"]) == (1, 0.5, 0)
        assert main(compare) == 0 and "judge" in capsys.readouterr().out
        assert run(parrot, data, tmp_path / "out", Judge(server.url, "other"))["judge"]["mean"] == 0
    stored = "".join(path.read_text() for path in (tmp_path / "out").rglob("*.json*"))
    assert KEY not in stored + shown + caplog.text and server.url not in stored


def test_an_exhausted_quota_ends_the_judging(tmp_path, monkeypatch):
    predictions = [{"question": "?", "reference": "1", "answer": str(number)} for number in range(600)]
    with judge_server(monkeypatch) as server:
        server.reply = lambda _: (429, {"type": "insufficient_quota"})
        add_judge_scores(predictions, Judge(server.url, "m", concurrency=1), tmp_path)
    assert (len(server.requests), {one["judge"] for one in predictions}) == (1, {None})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --data or --benchmark"),
        ("--benchmark mmstr", "mmstr is not one of vsr,"),
        ("--data a/rows.jsonl b/rows.jsonl", "two sets are called rows"),
        ("--benchmark mme --image_root x", "image_root has no effect"),
        ("--benchmark mme --coco_images x", "coco_images has no effect"),
        ("--data a/rows.jsonl --judge_model x", "needs judge_url"),
        ("--data a/rows.jsonl --limit 0", "limit must be above 0"),
        ("--data a/rows.jsonl --vllm_memory 0.5 --rollout transformers", "no effect without vLLM"),
    ],
)
def test_a_mistake_gets_one_line(parrot, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_rows(tmp_path / name / "rows.jsonl", ROWS)
    assert main(["eval", "--model", str(parrot), "--output_dir", "out", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_compare_matches_rows_by_content(parrot, tmp_path, capsys):
    rows = [{"question": f"Q{index}\x1b[2J", "answer": answer} for index, answer in enumerate("BBBCCC")]
    run(parrot, rows, tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    journal = tmp_path / "second" / "progress.jsonl"
    job, *outputs = read_lines(journal)
    lines = [job, *(one | {"output": answer} for one, answer in zip(outputs, "BABCCA", strict=True))]
    journal.write_text("".join(json.dumps(line) + "\n" for line in lines))
    run(parrot, [*reversed(rows[1:]), {"question": "New?", "answer": "B"}], tmp_path / "second", batch_size=1)

    changes = tmp_path / "changes.jsonl"
    assert main(["compare", str(tmp_path / "first"), str(tmp_path / "second"), "--changes", str(changes)]) == 0
    shown = capsys.readouterr().out
    assert shown.splitlines()[1].split()[:5] == ["accuracy", "5", "40.0%", "60.0%", "+20.0"]
    assert shown.splitlines()[1].split()[-2:] == ["2", "1"]
    assert "1 rows only in the first, 1 in the second" in shown and "\x1b" not in shown
    assert [(one["first"]["question"][:2], one["second"]["answer"]) for one in read_lines(changes)] == [
        ("Q1", "A"),
        ("Q3", "C"),
        ("Q4", "C"),
    ]
    assert main(["compare", str(tmp_path / "first"), str(tmp_path / "nowhere")]) == 2
    assert "holds no finished evaluation" in capsys.readouterr().err
