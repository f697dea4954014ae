"""The benchmarks that `polia eval` knows by name: where each lies, and how its records become rows."""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from string import ascii_uppercase
from typing import Any

from .journal import Record

_MME_CATEGORIES = 14


@dataclass(frozen=True)
class Benchmark:
    hub_id: str
    part: str  # `split` or `config:split`
    columns: tuple[str, ...]  # those that `to_row` reads
    to_row: Callable[[Record], Record]
    # The publisher's own figure, where that is not plain accuracy: its name, and how it follows from the predictions.
    official: tuple[str, Callable[[Sequence[Record]], float | None]] | None = None


def _row(image: Any, question: str, answer: Any, **extra: Any) -> Record:
    return {"image": image, "question": question, "answer": answer} | extra


def _multiple_choice(question: str, options: Iterable[str]) -> str:
    return "\n".join([question.strip(), *options, "Answer with the option's letter."])


def _lettered(options: Iterable[str]) -> list[str]:
    return [f"{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False)]


def _vsr(record: Record) -> Record:
    question = f"Is this statement about the image true or false? {record['caption']}"
    return _row(record["image"], question, "true" if record["label"] else "false")


def _tallyqa(record: Record) -> Record:
    qa = record["qa"]
    category = "simple" if qa["is_simple"] else "complex"
    return _row(record["image"], f"{qa['question']}\nAnswer with a number.", qa["answer"], category=category)


def _gqa(record: Record) -> Record:
    return _row(record["image"], f"{record['question']}\nAnswer with a word or a short phrase.", record["answer"])


def _mathvista(record: Record) -> Record:
    choices, answer = record["choices"] or [], record["answer"]
    reference = ascii_uppercase[choices.index(answer)] if answer in choices else answer
    decimals = record["precision"] if record["answer_type"] == "float" else None
    return _row(record["decoded_image"], record["query"], reference, decimals=decimals)


def _mathvision(record: Record) -> Record:
    question, options = record["question"], record["options"]
    if options:
        # Where the options are pictures, each one's text is just its letter.
        are_pictures = ascii_uppercase.startswith("".join(options))
        question = _multiple_choice(question, [] if are_pictures else _lettered(options))
    return _row(record["decoded_image"], question, record["answer"])


def _plain(record: Record) -> Record:
    return _row(record["image"], record["question"], record["answer"], category=record.get("category"))


def _mme(record: Record) -> Record:
    return _plain(record) | {"pair": record["question_id"]}


def _vstar(record: Record) -> Record:
    return _row(record["image"], record["text"], record["label"], category=record["category"])


def _hrbench(record: Record) -> Record:
    question = _multiple_choice(record["question"], _lettered(record[letter] for letter in "ABCD"))
    return _row(base64.b64decode(record["image"]), question, record["answer"], category=record["category"])


def _zoombench(record: Record) -> Record:
    row = _row(record["image"], record["query"], record["response"])
    return row | {"boxes": record["bbox"], "category": record["question_type"]}


def _mme_realworld(record: Record) -> Record:
    question = _multiple_choice(record["question"], record["multi-choice options"])
    return _row(base64.b64decode(record["bytes"]), question, record["answer"], category=record.get("category"))


def grouped(predictions: Iterable[Record], key: str) -> dict[Any, list[Record]]:
    groups = defaultdict(list)
    for prediction in predictions:
        groups[prediction.get(key)].append(prediction)
    return groups


def _mme_sum(predictions: Sequence[Record]) -> float | None:
    """Each category earns up to 100 for its questions, and 100 for images with both of their questions right."""
    total, categories = 0.0, grouped(predictions, "category")
    for members in categories.values():
        pairs = [[record["accuracy"] for record in pair] for pair in grouped(members, "pair").values()]
        if any(len(pair) != 2 for pair in pairs):
            return None
        total += 100 * fmean(fmean(pair) + min(pair) for pair in pairs)
    return total if len(categories) == _MME_CATEGORIES else None


def _category_mean(predictions: Sequence[Record]) -> float | None:
    means = [fmean(record["accuracy"] for record in members) for members in grouped(predictions, "category").values()]
    return 100 * fmean(means) if len(means) == 2 else None


def _letter_or_judge(predictions: Sequence[Record]) -> float | None:
    scores: list[Any] = [
        record["accuracy"] if record["reference"] in tuple("ABCD") else record.get("judge") for record in predictions
    ]
    return None if None in scores else 100 * fmean(scores)


def _hr(split: str) -> Benchmark:
    columns = "image", "question", *"ABCD", "answer", "category"
    official = "mean of single and cross", _category_mean
    return Benchmark("DreamMr/HR-Bench", f"hrbench_version_split:{split}", columns, _hrbench, official)


_PLAIN = "image", "question", "answer"
_GQA = "imageId", "question", "answer"
_MATHVISTA = "decoded_image", "query", "choices", "answer", "answer_type", "precision"
_MATHVISION = "decoded_image", "question", "options", "answer"
_MME = *_PLAIN, "question_id", "category"
_ZOOM = "image", "query", "response", "bbox", "question_type"
_REALWORLD = "bytes", "question", "multi-choice options", "answer"
BENCHMARKS: Mapping[str, Benchmark] = {
    "vsr": Benchmark("cambridgeltl/vsr_random", "test", ("image", "caption", "label"), _vsr),
    "tallyqa": Benchmark("vikhyatk/tallyqa-test", "test", ("image", "qa"), _tallyqa),
    "gqa": Benchmark("lmms-lab-encoder/GQA", "testdev_balanced_instructions:testdev", _GQA, _gqa),
    "mathvista": Benchmark("AI4Math/MathVista", "testmini", _MATHVISTA, _mathvista),
    "mathvision": Benchmark("MathLLMs/MathVision", "test", _MATHVISION, _mathvision),
    "logicvista": Benchmark("lscpku/LogicVista", "test", _PLAIN, _plain),
    "mme": Benchmark("lmms-lab-encoder/MME", "test", _MME, _mme, ("sum out of 2,800", _mme_sum)),
    "vstar": Benchmark("craigwu/vstar_bench", "test", ("image", "text", "label", "category"), _vstar),
    "hrbench4k": _hr("hrbench_4k"),
    "hrbench8k": _hr("hrbench_8k"),
    "zoombench": Benchmark(
        "inclusionAI/ZoomBench", "test", _ZOOM, _zoombench, ("letter, or judge if open", _letter_or_judge)
    ),
    "mmstar": Benchmark("Lin-Chen/MMStar", "val", _PLAIN, _plain),
    "mme-realworld-lite": Benchmark("yifanzhang114/MME-RealWorld-lite-lmms-eval", "train", _REALWORLD, _mme_realworld),
}
