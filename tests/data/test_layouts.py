"""Rows as other trainers and data sets write them. The prompt is compared with the processor's own."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from PIL import Image

from polia import PoliaError, load_rows
from tests import tiny
from tests.data.checking import checked

FOLDER = Path(__file__).with_name("layouts")
IMAGE = {"type": "image", "image": str(FOLDER / "a.png")}


def turn(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


CUPS = [turn("user", IMAGE, "How many cups?")]
# Each file's messages, its answers, and how it is read.
CASES = {
    "choices": ([turn("user", IMAGE, "Which bird?\nA. gull\nB. heron")], ("B",), {}),
    "easyr1": (CUPS, ("3",), {}),
    "messages": (CUPS, ("3",), {}),
    "numbered": ([turn("user", "What is in ", IMAGE, "?")], ("cup",), {}),
    "objects": (CUPS, ("1",), {"columns": {"boxes": "objects.bbox", "labels": "objects.ref"}}),
    "parts": (CUPS, ("3",), {}),
    "placeholder": (CUPS, ("1",), {"columns": ["images=frames"]}),
    "r1v": (CUPS, ("3",), {}),
    "several-answers": ([turn("user", IMAGE, "What is by the wall?")], ("sofa", "couch"), {}),
    "sharegpt": (CUPS, ("3",), {}),
    "system": ([turn("system", "Be brief."), *CUPS], ("3",), {}),
    "tagged-answer": (CUPS, ("3",), {}),
    "verl": (CUPS, ("3",), {}),
}


@pytest.fixture(scope="module", params=["qwen2_5_vl", "qwen3_vl", "idefics3"])
def model(request):
    return tiny.make_model(request.param)


def assert_prompted_as(model, row, messages, **settings):
    encoder = tiny.make_encoder(*model, **{"instruction": ""} | settings)
    expected = model[1].apply_chat_template(messages, add_generation_prompt=True, tokenize=True, return_dict=True)
    assert encoder.encode(row).segment.token_ids.tolist() == list(expected["input_ids"][0])
    assert encoder.length(row, [Image.open(x).size for x in row.images]) == len(expected["input_ids"][0])


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("*.jsonl"))])
def test_each_layout_gives_the_processors_tokens(model, name):
    messages, answers, options = CASES[name]
    (row,) = checked(FOLDER / f"{name}.jsonl", **options)
    assert row.answers == answers
    assert row.boxes == ((2, 3, 30, 40),) * (name in ("objects", "verl"))
    assert_prompted_as(model, row, messages)


def test_earlier_turns_keep_their_images_and_the_instruction_ends_the_last(model):
    address = {"type": "image_url", "image_url": {"url": (FOLDER / "a.png").as_uri()}}
    chat = [turn("system", "Be kind."), turn("user", "See ", address), turn("assistant", "A cup.")]
    (row,) = checked([{"messages": [*chat, turn("user", address, "And now?"), turn("assistant", "Two.")]}])
    assert (row.question, row.answer, row.completion) == ("And now?", "Two.", None)
    expected = [chat[0], turn("user", "See ", IMAGE), chat[2], turn("user", IMAGE, "And now?\nLook.")]
    assert_prompted_as(model, row, expected, instruction="Look.", system_prompt="Unused.")


def test_a_system_prompt_goes_to_the_rows_that_bring_none(model):
    (row,) = checked(FOLDER / "r1v.jsonl")
    assert_prompted_as(model, row, [turn("system", "Count."), *CUPS], system_prompt="Count.")


@pytest.mark.parametrize("name", ["system", "sharegpt", "choices", "verl"])
def test_a_layout_reads_alike_from_every_store(name, tmp_path):
    record = json.loads((FOLDER / f"{name}.jsonl").read_text())
    cells = {column: value if isinstance(value, str) else json.dumps(value) for column, value in record.items()}
    pd.DataFrame([cells]).to_csv(tmp_path / "rows.csv", index=False)
    (data_set := datasets.Dataset.from_list([record])).to_parquet(tmp_path / "rows.parquet")
    data_set.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(dev=data_set).save_to_disk(tmp_path / "splits")
    (expected,) = checked(FOLDER / f"{name}.jsonl")
    for source in ("rows.csv", "rows.parquet", "one", "splits:dev"):
        (row,) = checked(f"{tmp_path}/{source}", image_root=FOLDER)
        assert (row.chat, row.images, row.answers) == (expected.chat, expected.images, expected.answers)


@pytest.mark.parametrize(
    ("more", "answers"),
    [
        ({"choices": ["gull", "heron"], "answer": 1}, ("B",)),
        ({"options": ["(A) gull", "(B) heron"], "answer": "Gull"}, ("A",)),
        ({"solution": "Two and one make \\boxed{\\frac{6}{2}}, as we see."}, ("\\frac{6}{2}",)),
        ({"solution": "First add 2 and 2. So the answer is 4."}, ("4",)),
        ({"solution": "She sells 9 eggs.\n#### 18"}, ("18",)),
        ({"solution": "the man in the red shirt"}, ("the man in the red shirt",)),
        ({"solution": "There are three cats in the picture."}, ()),
        ({"reward_model": {"ground_truth": ["fig", "pear"]}}, ("fig", "pear")),
    ],
)
def test_the_answer_is_found(more, answers):
    assert load_rows([{"question": "Which?"} | more])[0].answers == answers


@pytest.mark.parametrize("answer", "AB")
def test_a_letter_gets_its_choices_once(answer):
    for question in ("Is this a cat or a dog?", "Is this a cat or a dog?\nA. cat\nB. dog"):
        (row,) = load_rows([{"question": question, "choices": ["cat", "dog"], "answer": answer}])
        assert (row.question, row.answer) == ("Is this a cat or a dog?\nA. cat\nB. dog", answer)


@pytest.mark.parametrize(
    ("record", "columns", "message"),
    [
        ({"query": "Why?"}, None, "found: query.*--columns question=NAME"),
        ({"query": "Why?"}, ["question=quarry"], "no row has such a column"),
        ({"query": "Why?"}, ["query"], "FIELD=COLUMN"),
        ({"prompt": [turn("tool", "3")]}, None, "system, user or assistant"),
        ({"prompt": [turn("system", "Hi")]}, None, "must end with a question"),
        ({"prompt": [turn("user", {"type": "video"})]}, None, "may hold text and images"),
        ({"prompt": [turn("user", {"type": "image"}, "?")]}, None, "1 image parts, but the row has 0"),
        ({"prompt": [turn("system", "A"), turn("user", "?")], "system": "B"}, None, "different system prompts"),
        ({"question": "?", "choices": ["1", "0"], "answer": 1}, None, "could mean A or B"),
        ({"question": "?", "choices": ["fig", "pear"], "answer": "C"}, None, "is none of them"),
    ],
)
def test_a_row_that_could_be_misread_is_refused(record, columns, message):
    with pytest.raises(PoliaError, match=message):
        checked([record], columns=columns)
