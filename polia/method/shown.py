"""What POLIA shows of itself: sampled groups for the report, and a warning when nothing is learned."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from transformers import TrainerCallback

from ..models.vocabulary import Vocabulary
from ..report.samples import Group, WrittenBox
from ..training.batches import Batch
from ..training.snapshots import corners, make_sample, prompt_pictures

logger = logging.getLogger(__name__)

_SILENT_BATCHES_BEFORE_WARNING = 5
_LEGEND = (
    "A box's tokens are coloured by its intrinsic advantage, times omega. "
    "The loss adds that to the rollout's extrinsic advantage, which all its tokens get."
)


def shown_groups(batch: Batch, vocabulary: Vocabulary) -> Iterator[Group]:
    rewards, advantages = batch.notes
    found, extrinsic = advantages.matches, enumerate(advantages.per_rollout.tolist())
    intrinsic = batch.args.omega * found.advantage
    matches = zip(found.object.tolist(), found.confidence.tolist(), intrinsic.tolist(), strict=True)
    first_object = 0  # objects are numbered through the whole batch
    for group in batch.groups:
        prompt, samples = group[0].prompt, []
        for rollout, (index, own_extrinsic) in zip(group, extrinsic, strict=False):
            values, boxes = [math.nan] * len(rollout.completion.token_ids), []
            for box, (start, stop) in zip(rollout.boxes, rollout.spans, strict=True):
                match, confidence, advantage = next(matches)
                # Two boxes may share a token, which then gets both advantages.
                values[start:stop] = [advantage + (0 if math.isnan(x) else x) for x in values[start:stop]]
                own = {"confidence": confidence, "advantage": advantage} if match >= 0 else {}
                boxes.append(WrittenBox(corners(box, prompt.image_size), match - first_object if own else None, own))
            metrics = {"reward": rewards[index], "extrinsic advantage": own_extrinsic}
            metrics |= {name: terms[index] for name, terms in batch.metrics.items() if name.startswith("reward/")}
            token_values = {"intrinsic advantage": values}
            sample = make_sample(rollout, vocabulary, metrics, token_values, masked=batch.is_masked(rollout))
            samples.append(replace(sample, boxes=boxes))
        yield Group(prompt.row.question, prompt.row.answer, prompt_pictures(prompt), _LEGEND, samples)
        first_object += len(prompt.row.boxes)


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
                "Every advantage has been 0 for %d batches, so nothing is learned: %s.", batches, _why(logs, args)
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
