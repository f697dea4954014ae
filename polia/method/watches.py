"""Warnings for a run that goes on without learning what it should."""

import logging
from collections import deque
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

logger = logging.getLogger(__name__)

_SILENT_BATCHES_BEFORE_WARNING = 5
_WINDOW = 10  # log lines
_FEW_MATCHES = 0.05  # of the true boxes


class SignalWatch(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._last_signal, self._warned = state.global_step, False

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if logs.get("no_signal_share", 1) < 1:
            self.on_train_begin(args, state, control)
        batches = (state.global_step - self._last_signal) // args.updates_per_batch if "no_signal_share" in logs else 0
        if batches >= _SILENT_BATCHES_BEFORE_WARNING and not self._warned:
            self._warned = True
            logger.warning(
                "No reward has given an advantage for %d batches, so no answer is learned: %s.",
                batches,
                _why(logs, args),
            )


def _why(logs: dict[str, float], args: Any) -> str:
    if "reward" not in logs or (args.mask_truncated and logs["truncated_share"] == 1):
        return "every reward is missing, or masked because its completion hit max_completion_length"
    if not args.extrinsic_weight:
        return "extrinsic_weight is 0, and no two rollouts match the same objects with different scores"
    if not logs["reward"]:
        return "every reward is 0. The model may not know the answer format yet; `polia warmup` teaches it"
    return (
        f"the rollouts of each prompt all get the same reward (on average {logs['reward']:.3g}). "
        "The rows are too easy or too hard, or temperature or group_size is too low"
    )


class BoxWatch(TrainerCallback):
    """Says once when almost no box matches, and once when the number of boxes runs away."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._lines, self._said = deque[dict[str, float]](maxlen=_WINDOW), set[str]()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "true_boxes" not in logs:
            return
        self._lines.append(dict(logs))
        if len(self._lines) < _WINDOW:
            return
        names = "boxes", "true_boxes", "matched_boxes", "iou"
        written, true, matched, iou = (fmean(line.get(name, 0) for line in self._lines) for name in names)
        if matched < _FEW_MATCHES * true and (args.omega or args.penalty_per_box) and "few" not in self._said:
            self._said.add("few")
            logger.warning("Almost no box matches, so boxes are not trained: %s.", _why_unmatched(written, iou, args))
        if written > 2 * true + 2 and "many" not in self._said:
            self._said.add("many")
            logger.warning(
                "Rollouts write %.1f boxes where the rows have %.1f: a box too many costs too little. "
                "Raise unmatched_penalty (now %g), or add boxes to the rewards.",
                *(written, true, args.penalty_per_box),
            )


def _why_unmatched(written: float, iou: float, args: Any) -> str:
    if written < 0.2:
        return "the model writes hardly any. The instruction must ask for them, and `polia warmup` teaches them"
    if iou < 0.1:
        return (
            f"they lie far from the true ones (IoU {iou:.2f}). Check box_frame, and the data with `polia preview`; "
            "or warm up for longer"
        )
    return f"they are too rough (IoU {iou:.2f}) for match_iou {args.match_iou:g}. Lower that, or warm up for longer"
