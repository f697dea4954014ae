"""Renames a record in the verl layout of V-Zero's authors to our own fields."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import PoliaError

_PLACEHOLDER = re.compile(r"<image>\n?")
_RENAMED = {"teacher_images": "positive_crop", "teacher_neg_images": "negative_crop"}


def from_verl_layout(record: Mapping[str, Any]) -> dict[str, Any]:
    fields = {_RENAMED.get(name, name): value for name, value in record.items()}
    match fields.pop("prompt"):
        case [{"role": "user", "content": str(content)}]:
            fields["question"], placeholders = _PLACEHOLDER.subn("", content)
        case _:
            raise PoliaError("'prompt' must be a single user message whose content is text")
    images = fields.get("images", [])
    if placeholders and isinstance(images, list) and placeholders != len(images):
        raise PoliaError(f"the prompt has {placeholders} <image> placeholders for {len(images)} images")

    details = fields.get("extra_info") or {}
    if isinstance(details, str):
        try:
            details = fields["extra_info"] = json.loads(details)
        except ValueError:
            raise PoliaError(f"'extra_info' is not valid JSON: {details!r:.60}") from None
    if isinstance(details, Mapping) and details.get("bbox_pixel") is not None:
        fields.setdefault("boxes", details["bbox_pixel"])
    return fields
