"""Opens an image as a person would see it: upright, and in 8-bit RGB."""

import hashlib
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import PoliaError

MAX_IMAGE_PIXELS = 80_000_000

ImageSource = Path | bytes | Image.Image
Size = tuple[int, int]  # width, height


def load_image(source: ImageSource) -> Image.Image:
    name = f"image {source}" if isinstance(source, Path) else "the embedded image"
    too_large = PoliaError(f"{name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels")
    try:
        if isinstance(source, Image.Image):
            image = source
        else:
            image = Image.open(source if isinstance(source, Path) else io.BytesIO(source))
        if image.width * image.height <= MAX_IMAGE_PIXELS:
            return _to_rgb(ImageOps.exif_transpose(image))
    except FileNotFoundError:
        raise PoliaError(f"{name} does not exist") from None
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError) as error:
        raise PoliaError(f"{name} cannot be read: {error}") from error
    raise too_large


def image_digest(source: ImageSource) -> str:
    """Tells images apart by their content."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    image = load_image(source)
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floating-point, with no known range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit values at 255 instead of scaling them.
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
