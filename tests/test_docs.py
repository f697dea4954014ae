"""Runs the examples in the README and docs/, each page's in order, and follows their links.

A hub id is first looked for as a folder. So small models and made-up rows under those names let the text run as it is.
"""

import json
import re
import runpy
import shlex
import shutil

import datasets
import pytest

import polia.cli
import vzero.cli
from polia.evaluation.benchmarks import BENCHMARKS
from polia.models import families
from tests import ROOT, tiny
from tests.data import labelled
from tests.evaluation.parrot import save_parrot
from tests.evaluation.published import CASES, publish
from tests.judge_server import judge_server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FAMILIES = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "idefics3",
    "HuggingFaceTB/SmolVLM-500M-Instruct": "idefics3",
    "Qwen/Qwen2.5-VL-3B-Instruct": "qwen2_5_vl",
    **{f"Qwen/Qwen3.5-{size}B": "qwen3_5" for size in (4, 9, 27)},
}
_TRAINING = "--max_steps 2 --max_completion_length 2 --gradient_accumulation_steps 1"
SHORTER = {
    "train": _TRAINING,
    "warmup": "--max_steps 1 --max_completion_length 2",
    "ask": "--max_completion_length 2",
    "prepare": "--max_completion_length 2",
    "eval": "--max_completion_length 2 --max_pixels 4096",  # the small SmolVLM's tiles are 32 pixels wide
}
# Several processes, vLLM and the demos have tests of their own.
LEFT_OUT = re.compile(r"^(torchrun|accelerate) .*? -m | --shard| --rollout vllm|^(polia|vzero) demo.*")


def examples(page):
    for language, text in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            yield text
            continue
        commands = (
            shlex.split(LEFT_OUT.sub("", line), comments=True) for line in text.replace("\\\n", "").splitlines()
        )
        yield from (words for words in commands if words[:1] in (["polia"], ["vzero"]))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    for name, family in FAMILIES.items():
        model, processor = tiny.make_model(family, seed=len(name))
        model.config.polia = {"max_pixels": 64 * 64}
        model.generation_config.eos_token_id = list(range(40))  # so that it soon stops
        for part in (model, processor):
            part.save_pretrained(folder / name)
    for part in tiny.make_model("llava"):
        part.save_pretrained(folder / "llava-hf/llava-1.5-7b-hf")
    save_parrot(folder / "Qwen/Qwen3-VL-4B-Instruct")
    for name in ("vstar", "hrbench4k", "mmstar"):
        publish(folder / BENCHMARKS[name].hub_id, CASES[name][0])
    for name in ("examples", "recipes"):
        shutil.copytree(ROOT / name, folder / name)

    for split in ("train", "test"):
        labelled.write_sets(folder / "cards/images" / split, labelled.random_scenes(12))
    tiny.noise(64, 64).save(folder / "cards/images/test/IMG_2383.JPG")
    tiny.noise(64, 64).save(folder / "image.png")
    question = {"image": str(folder / "image.png"), "question": "What?"}
    row = question | {"answer": "2", "boxes": [[4, 4, 30, 30]]}
    datasets.Dataset.from_list([row] * 4).to_parquet(folder / "train.parquet")
    (folder / "questions.jsonl").write_text(f"{json.dumps(question)}\n" * 4)
    (folder / "GRIT_data").mkdir()
    for name in ["rows.jsonl", *re.findall(r"GRIT_data/\w+\.jsonl", (ROOT / "recipes/polia-3b.yaml").read_text())]:
        (folder / name).write_text(f"{json.dumps(row)}\n" * 4)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_the_examples_run(page, stand_ins, tmp_path, monkeypatch):
    for path in stand_ins.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "FAMILIES", dict(families.FAMILIES))  # an example adds one
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    if page.name == "report.md":  # it starts from the run of another page
        assert polia.cli.main([*next(examples(ROOT / "docs/training.md"))[1:], *_TRAINING.split()]) == 0
        shutil.copytree("runs/first", "runs/second")
    with judge_server(monkeypatch) as judge:
        judge.reply = lambda _: "1"
        for example in examples(page):
            if isinstance(example, str):
                (tmp_path / "example.py").write_text(re.sub(r"http://[\w:./]+", judge.url, example))
                runpy.run_path("example.py", run_name="__main__")
                continue
            program, *words = (judge.url if word.startswith("http://") else word for word in example)
            words += SHORTER.get(words[0], "").split()
            assert {"polia": polia.cli, "vzero": vzero.cli}[program].main(words) == 0, shlex.join(example)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file
