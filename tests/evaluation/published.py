"""A few made-up records of each benchmark, stored as its publisher stores the real ones."""

import base64
import io

import datasets
import yaml

from tests import tiny

FIRST, SECOND = tiny.noise(100, 60), tiny.noise(40, 80)
LETTER = "Answer with the option's letter."


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def hr(image, answer, category):
    options = {"A": "red", "B": "blue", "C": "None", "D": "green"}
    return {
        "index": 0,
        "question": "Colour? ",
        **options,
        "answer": answer,
        "category": category,
        "image": encoded(image),
    }


def vista(image, query, answer, choices=None, answer_type="text", precision=None):
    return {"image": "images/1.jpg", "decoded_image": image, "query": query, "choices": choices, "answer": answer} | {
        "answer_type": answer_type,
        "precision": precision,
    }


def vision(image, options, answer):
    return {"image": "images/1.jpg", "decoded_image": image, "question": "Which?", "options": options, "answer": answer}


HR = [hr(FIRST, "B", "single"), hr(SECOND, "A", "cross"), hr(FIRST, "C", "cross")]
HR_ROWS = [
    (image, f"Colour?\nA. red\nB. blue\nC. None\nD. green\n{LETTER}", answer)
    for image, answer in zip((FIRST, SECOND, FIRST), "BAC", strict=True)
]
TRUE_OR_FALSE = "Is this statement about the image true or false? "
# name -> {(config, split): records}, and the expected (image, question, reference) of each row
CASES = {
    "vsr": (
        {
            ("default", "test"): [
                {"image": "1.png", "caption": "Up.", "label": 1},
                {"image": "2.png", "caption": "In.", "label": 0},
            ]
        },
        [(FIRST, TRUE_OR_FALSE + "Up.", "true"), (SECOND, TRUE_OR_FALSE + "In.", "false")],
    ),
    "tallyqa": (
        {
            ("default", "test"): [
                {
                    "image": FIRST,
                    "qa": [
                        {"question": "Cups?", "answer": "0", "is_simple": True},
                        {"question": "Red cups?", "answer": "2", "is_simple": False},
                    ],
                },
                {"image": SECOND, "qa": [{"question": "Dogs?", "answer": "5", "is_simple": True}]},
            ]
        },
        [
            (FIRST, "Cups?\nAnswer with a number.", "0"),
            (FIRST, "Red cups?\nAnswer with a number.", "2"),
            (SECOND, "Dogs?\nAnswer with a number.", "5"),
        ],
    ),
    "gqa": (
        {
            ("testdev_balanced_instructions", "testdev"): [
                {"id": "n1", "imageId": "n2", "question": "Who?", "answer": "man"}
            ],
            ("testdev_balanced_images", "testdev"): [{"id": "n1", "image": FIRST}, {"id": "n2", "image": SECOND}],
        },
        [(SECOND, "Who?\nAnswer with a word or a short phrase.", "man")],
    ),
    "mathvista": (
        {
            ("default", "testmini"): [
                vista(FIRST, "Choices:\n(A) B\n(B) A", "A", ["B", "A"]),
                vista(SECOND, "How far?", "1.2", None, "float", 1.0),
            ]
        },
        [(FIRST, "Choices:\n(A) B\n(B) A", "B"), (SECOND, "How far?", "1.2")],
    ),
    "mathvision": (
        {
            ("default", "test"): [
                vision(FIRST, [], r"\frac{1}{2}"),
                vision(SECOND, ["3", "4"], "B"),
                vision(FIRST, ["A", "B"], "A"),
            ]
        },
        [
            (FIRST, "Which?", r"\frac{1}{2}"),
            (SECOND, f"Which?\nA. 3\nB. 4\n{LETTER}", "B"),
            (FIRST, f"Which?\n{LETTER}", "A"),
        ],
    ),
    "logicvista": (
        {("default", "test"): [{"image": FIRST, "question": "Next?", "answer": "B, D"}]},
        [(FIRST, "Next?", "B, D")],
    ),
    "mme": (
        {
            ("default", "test"): [
                {"question_id": "count/1.png", "image": FIRST, "question": "Two?", "answer": "Yes", "category": "count"}
            ]
        },
        [(FIRST, "Two?", "Yes")],
    ),
    "vstar": (
        {
            ("default", "test"): [
                {
                    "image": "val2017/2.png",
                    "text": "Of?\n(A) wool\n(B) tin",
                    "label": "B",
                    "category": "direct_attributes",
                }
            ]
        },
        [(SECOND, "Of?\n(A) wool\n(B) tin", "B")],
    ),
    "hrbench4k": ({("hrbench_version_split", "hrbench_4k"): HR}, HR_ROWS),
    "hrbench8k": ({("hrbench_version_split", "hrbench_8k"): HR}, HR_ROWS),
    "zoombench": (
        {
            ("default", "test"): [
                {
                    "image": FIRST,
                    "crop_image": SECOND,
                    "query": "Pick.\nA. x\nB. y",
                    "response": "B",
                    "bbox": [0.0, 0.0, 100.0, 30.0],
                    "question_type": "mcq",
                },
                {
                    "image": SECOND,
                    "crop_image": FIRST,
                    "query": "Read it.",
                    "response": "EXIT",
                    "bbox": [0.0, 0.0, 20.0, 40.0],
                    "question_type": "blank",
                },
            ]
        },
        [(FIRST, "Pick.\nA. x\nB. y", "B"), (SECOND, "Read it.", "EXIT")],
    ),
    "mmstar": (
        {
            ("default", "val"): [
                {
                    "image": FIRST,
                    "question": "Mood?\nOptions: A: calm, B: sad",
                    "answer": "B",
                    "category": "coarse perception",
                }
            ]
        },
        [(FIRST, "Mood?\nOptions: A: calm, B: sad", "B")],
    ),
    "mme-realworld-lite": (
        {
            ("default", "train"): [
                {
                    "bytes": encoded(FIRST),
                    "question": "Sign?",
                    "multi-choice options": ["(A) stop", "(B) go"],
                    "answer": "A",
                }
            ]
        },
        [(FIRST, f"Sign?\n(A) stop\n(B) go\n{LETTER}", "A")],
    ),
}


def publish(folder, parts):
    for name, image in (("train2017/1.png", FIRST), ("val2017/2.png", SECOND)):
        (folder / name).parent.mkdir(parents=True)
        image.save(folder / name)
    configs = []
    for (config, split), records in parts.items():
        table = datasets.Dataset.from_dict({column: [record[column] for record in records] for column in records[0]})
        table.to_parquet(folder / f"{config}.parquet")
        configs.append({"config_name": config, "data_files": [{"split": split, "path": f"{config}.parquet"}]})
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    return str(folder)
