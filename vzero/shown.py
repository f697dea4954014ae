"""V-Zero's sampled groups, for the report."""

import math
from collections.abc import Iterator

from polia.models.vocabulary import Vocabulary
from polia.report.pictures import make_picture
from polia.report.samples import Group
from polia.training.batches import Batch
from polia.training.snapshots import make_sample, prompt_pictures
from polia_kernels import evidence_scores

_GAP_LEGEND = (
    "Tokens are coloured by their evidence gap: the teacher's log-prob with the positive crop, less that with the "
    "negative one. The gate weighs the loss, from 0 to 2."
)
_UNGATED_LEGEND = (
    "The gate is off, so there is no negative crop and no evidence gap. "
    "Tokens are coloured by the teacher's log-prob with the crop, less the student's."
)


def shown_groups(batch: Batch, vocabulary: Vocabulary) -> Iterator[Group]:
    gate, mask, logprobs, gated = batch.scores["gate"], batch.mask, batch.notes, batch.args.gate != "off"
    metrics, token_values = {}, {"teacher less student": logprobs[0] - batch.sampler_logprobs}
    if gated:
        positive, negative = logprobs
        metrics, token_values = {"gate": gate}, {"gap": positive - negative}
        if gate.dim() == 2:
            metrics, token_values["gate"] = {"mean gate": (gate * mask).sum(dim=1) / mask.sum(dim=1)}, gate
        metrics["evidence score"] = evidence_scores(positive, negative, mask, gamma=batch.args.gamma)
    indices = iter(range(len(mask)))
    for group in batch.groups:
        prompt, samples = group[0].prompt, []
        for rollout, index in zip(group, indices, strict=False):
            masked = batch.is_masked(rollout)
            own_metrics = {name: math.nan if masked else float(x[index]) for name, x in metrics.items()}
            own_values = {name: x[index].tolist() for name, x in token_values.items()}
            samples.append(make_sample(rollout, vocabulary, own_metrics, own_values, masked=masked))
        crops = map(make_picture, ("Positive crop", "Negative crop"), prompt.prepared.crops)
        legend = _GAP_LEGEND if gated else _UNGATED_LEGEND
        yield Group(prompt.row.question, None, [*prompt_pictures(prompt), *crops], legend, samples)
