"""Turns a sample of verl's, which is a row's columns plus its `raw_prompt` messages, into a row of ours."""

import io
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from ...data.boxes import fit_to_image
from ...data.images import Size
from ...data.parsing import parse_row
from ...data.rows import Row
from ...errors import PoliaError

_UNREAD = ("prompt", "raw_prompt", "image")


def read_sample(sample: Mapping[str, Any]) -> tuple[Row, Size]:
    """The row's boxes and crops, and the size of the image that its boxes refer to; (1, 1) with no boxes."""
    parts = [part for turn in sample["raw_prompt"] if not isinstance(turn["content"], str) for part in turn["content"]]
    images = [part.get("bytes") or part.get("image") for part in parts if part["type"] == "image"][:1]
    images = [image.removeprefix("file://") if isinstance(image, str) else image for image in images]
    # verl has already made the prompt, so the question is not needed.
    record = {name: value for name, value in sample.items() if name not in _UNREAD}
    row = parse_row(record | {"question": "?", "images": images}, Path(), unread=["answer"])
    if not row.boxes:
        return row, (1, 1)
    size = _upright_size(row)
    return fit_to_image(row, size), size


def _upright_size(row: Row) -> Size:
    source = io.BytesIO(row.images[0]) if isinstance(row.images[0], bytes) else row.images[0]
    with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
        if image.getexif().get(ExifTags.Base.Orientation, 1) > 1:
            name = f"image {source}" if isinstance(source, Path) else "an embedded image"
            raise PoliaError(
                f"{name} has an EXIF orientation, which verl does not apply, so its boxes would be in another "
                "frame than what the model sees; save it upright"
            )
        return image.size
