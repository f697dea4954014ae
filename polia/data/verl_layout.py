"""Renames the columns of V-Zero's verl layout to our own. A record without them is left as it is."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..errors import PoliaError

_PLACEHOLDER = re.compile(r"<image>\n?")
_RENAMED = {"teacher_images": "positive_crop", "teacher_neg_images": "negative_crop"}


def from_verl_layout(record: Mapping[str, Any]) -> dict[str, Any]:
    fields = {_RENAMED.get(name, name): value for name, value in record.items()}
    if isinstance(fields.get("prompt"), list):
        match fields["prompt"]:
            case [{"role": "user", "content": str(content)}]:
                fields["question"] = _question(content, fields.get("images", []))
                del fields["prompt"]
            case _ if "question" not in fields:
                raise PoliaError("'prompt' must be a single user message whose content is text")

    details = fields.get("extra_info")
    if isinstance(details, str) and "bbox_pixel" in details:
        try:
            details = json.loads(details)
        except ValueError:
            raise PoliaError(f"'extra_info' is not valid JSON: {details!r:.60}") from None
    if isinstance(details, Mapping) and details.get("bbox_pixel") is not None:
        fields.setdefault("boxes", details["bbox_pixel"])
    return fields


def _question(content: str, images: object) -> str:
    question, placeholders = _PLACEHOLDER.subn("", content)
    if placeholders and isinstance(images, list) and images and placeholders != len(images):
        raise PoliaError(f"the prompt has {placeholders} <image> placeholders for {len(images)} images")
    return question
