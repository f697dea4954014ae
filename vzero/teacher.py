"""The teacher, which scores a group under both crops in one forward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel

from polia.errors import PoliaError
from polia.models.prompts import Prompt, PromptEncoder
from polia.replay import replay
from polia.segments import Segment, completion_tokens
from polia_kernels import linear_logprobs

BEFORE_CROP = "\nHere is a crop of the region of interest:\n"
AFTER_CROP = "\nAnswer the question above, with the crop as evidence and the full image as context."


class TeacherScores(NamedTuple):
    logprobs: Tensor  # [views, B, T]; the positive view is first
    hidden: Tensor  # [B, T, H], under the positive view


@dataclass
class Teacher:
    model: PreTrainedModel
    encoder: PromptEncoder
    excluded_ids: tuple[int, ...]

    def prompt(self, prompt: Prompt, crops: Sequence[Image.Image]) -> Segment:
        """The image and question, and below them each crop. The student's own token ids go below those."""
        return self.encoder.encode_branches(prompt, BEFORE_CROP, crops, AFTER_CROP)

    @torch.no_grad()
    def score(self, trees: Sequence[Segment], workspace_bytes: int | None = None) -> TeacherScores:
        device, head = self.model.device, self.model.get_output_embeddings()
        token_ids, mask = (tensor.to(device) for tensor in completion_tokens(trees))
        hidden = replay(self.model, trees)
        options = {"bias": head.bias, "excluded_ids": self.excluded_ids, "workspace_bytes": workspace_bytes}
        logprobs = linear_logprobs(hidden, head.weight, token_ids, mask, **options)
        # The leaves come group by group, and within a group view by view.
        sizes = [sum(len(view.children) for view in tree.children) for tree in trees]
        groups = torch.arange(len(mask), device=device).split(sizes)
        by_view = torch.cat([leaves.view(len(trees[0].children), -1) for leaves in groups], dim=1)  # [views, B]
        return TeacherScores(logprobs[by_view], hidden[by_view[0]])

    @torch.no_grad()
    def ema_update(self, student: PreTrainedModel, decay: float) -> None:
        for own, theirs in zip(self.model.parameters(), student.parameters(), strict=True):
            if theirs.requires_grad:
                own.lerp_(theirs.to(own.dtype), 1 - decay)


def check_same_tokenizer(student: Any, teacher: Any) -> None:
    ours, theirs = student.get_vocab(), teacher.get_vocab()
    if differing := [token for token in {**ours, **theirs} if ours.get(token) != theirs.get(token)]:
        token = min(differing)
        raise PoliaError(
            "the teacher reads the student's token ids, so both need the same tokenizer; "
            f"they differ on {len(differing):,} tokens, such as {token!r}, which is {ours.get(token, 'missing')} "
            f"for the student and {theirs.get(token, 'missing')} for the teacher"
        )
