"""Makes the record that is kept for each row: what was asked, what the model wrote, and the scores."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tqdm.auto import tqdm

from ..data.fingerprint import digest, row_fingerprint
from ..data.rows import Row
from ..errors import PoliaError
from ..rollout.reading import Rollout
from ..scoring.answers import final_answer
from ..scoring.boxes import answer_iou, union_iou
from ..scoring.judge import Judge
from ..scoring.matching import USUAL_IOU, match_boxes
from .baselines import is_right
from .journal import Journal, Record
from .results import FORMAT

logger = logging.getLogger(__name__)

OUTPUT_FIELDS = {"id": str, "output": str, "tokens": int, "truncated": bool, "boxes": list}
_JUDGE_FIELDS = {"case": str, "score": int | float}
_CASES_PER_SAVE = 256


def describe_truth(row: Row) -> Record:
    more = {"true_boxes": row.boxes, "answer_box": row.answer_box, "other_references": row.other_answers}
    more_known = {name: own for name, own in (more | {"nothing_to_box": row.nothing_to_box}).items() if own}
    return {"question": row.question, "reference": row.answer} | more_known


def describe_row(row: Row, source: str, extra_columns: Sequence[str]) -> Record:
    row_id, image_id = row_fingerprint(row)
    record = {"id": row_id, "image": image_id, "source": source} | describe_truth(row)
    if "category" in row.extra:
        record["category"] = str(row.extra["category"])
    return record | {name: row.extra[name] for name in extra_columns if name in row.extra}


def describe_output(rollout: Rollout) -> Record:
    tokens, truncated = len(rollout.completion.token_ids), rollout.completion.truncated
    boxes = {"boxes": rollout.boxes, "scale": rollout.prompt.scale}
    return {"output": rollout.text, "tokens": tokens, "truncated": truncated} | boxes


def score(row: Record, output: Record, *, thinking: bool) -> Record:
    """With `thinking` the chat template has opened the reasoning, so an output that never closes it has no answer."""
    prediction = row | {name: output[name] for name in ("output", "tokens", "truncated")}
    answer = prediction["answer"] = final_answer("<think>" * thinking + output["output"])
    if "answer_box" in row:
        if "scale" not in output:
            raise PoliaError("these outputs are too old to score answers that are boxes; choose another output_dir")
        prediction["answer_iou"] = answer_iou(answer, row["answer_box"], output["scale"])
        prediction["accuracy"] = float(prediction["answer_iou"] >= USUAL_IOU)
    elif row["reference"] is not None:
        prediction["accuracy"] = float(is_right(answer, row))
    prediction["boxes"] = output["boxes"]
    if "true_boxes" in row:
        prediction["iou"] = union_iou(output["boxes"], row["true_boxes"])
    if "true_boxes" in row or "nothing_to_box" in row:
        prediction["matches"] = len(match_boxes(output["boxes"], row.get("true_boxes", ())))
    return prediction


def add_judge_scores(predictions: Sequence[Record], judge: Judge, folder: Path) -> None:
    """Scores are saved as they come, so that none is paid for twice. A missing one is asked for again next time."""
    journal = Journal(folder / f"judge-{judge.identity}.jsonl", {"format": FORMAT, "job": "judge"}, _JUDGE_FIELDS)
    known = {record["case"]: record["score"] for record in journal.records}
    answerable = [record for record in predictions if record["reference"] and "answer_box" not in record]
    cases = [
        (x["question"], " or ".join([x["reference"], *x.get("other_references", ())]), x["answer"]) for x in answerable
    ]
    waiting = list(dict.fromkeys(case for case in cases if digest(case) not in known))
    with tqdm(desc="Judging", total=len(waiting), leave=False, delay=1) as bar:
        for start in range(0, len(waiting), _CASES_PER_SAVE):
            asked = waiting[start : start + _CASES_PER_SAVE]
            graded = zip(map(digest, asked), judge.grade(asked), strict=True)
            scores = {case: value for case, value in graded if value is not None}
            journal.add([{"case": case, "score": value} for case, value in scores.items()])
            known |= scores
            if judge.gave_up:
                break
            bar.update(len(asked))
    for prediction, case in zip(answerable, cases, strict=True):
        prediction["judge"] = known.get(digest(case))
    if missing := sum(prediction["judge"] is None for prediction in answerable):
        logger.warning("The judge's scores are incomplete: %d of %d are missing.", missing, len(answerable))
