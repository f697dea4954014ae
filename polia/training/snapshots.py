"""Keeps a few sampled groups, spread over the run, for its report."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..models.prompts import Prompt
from ..models.vocabulary import Vocabulary
from ..report.pictures import make_picture
from ..report.samples import Group, Picture, Sample, snapshot_files, write_snapshot
from ..rollout.reading import Rollout
from ..run_folder import SAMPLES_PAGE, samples_folder, set_aside

logger = logging.getLogger(__name__)

_GROUPS_PER_SNAPSHOT = 2
_IMAGES_PER_ROW = 3
_MOST_TOKENS_JOINED = 8


class Snapshots(TrainerCallback):
    """Only the saving rank records, and only its own groups, so no rank ever waits for another here."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self._planned: list[int] = []  # steps, the latest first
        self._step: int | None = None  # of the snapshot that is being filled
        self._groups: list[Group] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not args.should_save:
            return
        run, samples = Path(args.output_dir), samples_folder(Path(args.output_dir))
        # As in metrics.jsonl, a resume drops what came after its checkpoint.
        later = [path for step, path in snapshot_files(run).items() if step > state.global_step]
        set_aside(later if not state.global_step else [])  # they are another run's, whose folder had this name
        for path in [*later, *samples.glob("_*.draft"), *samples.glob(SAMPLES_PAGE)]:
            path.unlink(missing_ok=True)
        last, count = state.max_steps, min(args.report_snapshots, state.max_steps)
        steps = (last - index * (last - 1) // max(count - 1, 1) for index in range(count))
        self._planned, self._step = [step for step in steps if step > state.global_step], None

    def offer(self, steps_done: int, groups: Iterator[Group]) -> None:
        """Takes a batch's groups. They are not even built, let alone fetched from the device, unless they are kept."""
        step = steps_done + 1
        while self._planned and self._planned[-1] <= steps_done + self._args.steps_per_batch:
            self._planned.pop()
            self._step, self._groups = step, []
        if step != self._step or len(self._groups) == _GROUPS_PER_SNAPSHOT:
            return
        folder = Path(self._args.output_dir)
        try:
            self._groups += islice(groups, _GROUPS_PER_SNAPSHOT - len(self._groups))
            if self._groups:
                write_snapshot(folder, step, self._groups)
            _thin_out(snapshot_files(folder), self._args.report_snapshots)
        except Exception as error:  # no picture is worth a run
            logger.warning("The groups of step %d were not recorded for the report (%r).", step, error)


def _thin_out(files: dict[int, Path], limit: int) -> None:
    """A run that is resumed with more steps plans its snapshots anew, and would otherwise pile them up."""
    while len(steps := list(files)) > limit:
        gaps = {step: after - before for before, step, after in zip(steps, steps[1:], steps[2:], strict=False)}
        files.pop(min(gaps, key=gaps.__getitem__, default=steps[0])).unlink()


def prompt_pictures(prompt: Prompt) -> list[Picture]:
    count = len(prompt.images)
    return [
        make_picture(
            f"Image {index + 1} of {count}" if count > 1 else "Image", image, () if index else prompt.row.boxes
        )
        for index, image in enumerate(prompt.images[:_IMAGES_PER_ROW])
    ]


def make_sample(
    rollout: Rollout,
    vocabulary: Vocabulary,
    metrics: Mapping[str, float],
    token_values: Mapping[str, Iterable[float]],
    *,
    masked: bool,
) -> Sample:
    """NaN is a value that is missing. `token_values` may run on past the rollout's end."""
    tokens = token_texts(rollout.completion.token_ids, vocabulary)
    values = {name: [_stored(value) for value in islice(row, len(tokens))] for name, row in token_values.items()}
    remark = "cut at the length limit" * rollout.completion.truncated + ", and left out of the loss" * masked
    return Sample(tokens, {} if masked else values, {name: _stored(value) for name, value in metrics.items()}, remark)


def token_texts(token_ids: Sequence[int], vocabulary: Vocabulary) -> list[str]:
    """A character whose bytes lie in several tokens goes to the last of them."""
    texts: list[str] = []
    start = 0
    for stop, token in enumerate(token_ids, 1):
        text = vocabulary.piece(token) if stop - start == 1 else vocabulary.decode(token_ids[start:stop])
        following = vocabulary.piece(token_ids[stop]) if stop < len(token_ids) else ""
        unfinished = text[-1:] == following[:1] == "\ufffd" and stop - start < _MOST_TOKENS_JOINED
        texts.append("" if unfinished else text)
        start = start if unfinished else stop
    return texts


def _stored(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None
