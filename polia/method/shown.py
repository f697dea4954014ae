"""POLIA's sampled groups, for the report."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..models.vocabulary import Vocabulary
from ..report.pictures import corners
from ..report.samples import Group, WrittenBox
from ..training.batches import Batch
from ..training.snapshots import make_sample, prompt_pictures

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
