"""POLIA's object advantages for a batch of TRL's, whose groups may lie on several ranks."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.image_utils import load_image

from ..data.boxes import fit_to_image
from ..data.images import Size
from ..data.parsing import parse_row
from ..data.rows import Row
from ..errors import PoliaError
from ..method.advantages import compute_advantages
from ..method.options import AdvantageSettings
from ..models.prompts import Prompt, PromptSettings, frame_size
from ..models.vocabulary import Vocabulary
from ..rollout.reading import read_written
from ..segments import Segment
from ..settings.options import BoxFrame

_LOGGED = ("boxes", "matched_boxes", "object_groups", "intrinsic_advantage")


class BoxAdvantages:
    def __init__(
        self, processor: Any, config: PreTrainedConfig, weights: AdvantageSettings, box_frame: BoxFrame | None
    ) -> None:
        if not hasattr(processor, "image_processor"):
            raise PoliaError("a 'boxes' column needs a vision-language model; pass omega=0 to ignore it")
        self._vocabulary = Vocabulary(processor)
        self._weights = weights
        frame, images = PromptSettings(box_frame=box_frame).completed_for(config).box_frame, processor.image_processor

        @cache
        def frame_of(size: Size) -> Size:
            tensors = images([Image.new("RGB", size)], return_tensors="pt") if frame == "resized" else {}
            return frame_size(frame, size, tensors, images)

        self._frame_of = frame_of

    def __call__(
        self, rows: list[dict[str, Any]], batch: dict[str, Any], rewards: list[float], group_size: int, rank: int
    ) -> tuple[Tensor, dict[str, float]]:
        """What to add to this rank's advantages, [B, T], and metrics for the log. `rewards` are of all ranks."""
        token_ids, written = batch["completion_ids"], (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
        own = [
            read_written(self._prompt(row), ids, kept, self._vocabulary)
            for row, ids, kept in zip(rows, token_ids.tolist(), written.tolist(), strict=True)
        ]
        rollouts = gather_object(own)
        groups = [rollouts[start : start + group_size] for start in range(0, len(rollouts), group_size)]
        advantages = compute_advantages(groups, rewards, self._weights)
        # A span of another rank's, whose batch is padded to another length, may be cut short here.
        bonus = advantages.per_token(token_ids.shape[1]).split(len(own))[rank]
        return bonus, {name: fmean(values) for name in _LOGGED if (values := advantages.metrics[name])}

    def _prompt(self, record: dict[str, Any]) -> Prompt:
        """Only what matching needs, since it is sent to every rank."""
        image = (record.get("images") or [record.get("image")])[0]
        image = load_image(image) if isinstance(image, str) else image
        row: Row = parse_row({"question": "?", "image": image, "boxes": record.get("boxes")}, Path())
        size = frame = (1, 1)
        if row.boxes:
            size, frame = image.size, self._frame_of(image.size)
            row = fit_to_image(row, size)
        return Prompt(replace(row, images=()), Segment(torch.empty(0)), size, frame)
