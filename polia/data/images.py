"""Opens an image as a person would see it: upright, and in 8-bit RGB."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..errors import PoliaError

MAX_IMAGE_PIXELS = 89_000_000  # just under where Pillow warns; MME-RealWorld has images of 86 million

ImageSource = Path | bytes | Image.Image
Size = tuple[int, int]  # width, height


def load_image(source: ImageSource) -> Image.Image:
    with _opened(source) as image:
        return _to_rgb(ImageOps.exif_transpose(image))


def checked_size(source: ImageSource) -> Size:
    """The size that `load_image` gives, or its error, for less work."""
    with _opened(source) as image:
        if image.format != "JPEG" or image is source:
            return _to_rgb(ImageOps.exif_transpose(image)).size
        width, height = image.size
        image.draft(None, (1, 1))  # still reads the whole file, but makes an eighth of each side
        ImageOps.exif_transpose(image)
        return (height, width) if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else (width, height)


@contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    """Pillow decodes late, so faults in the caller's block are explained too."""
    name = f"image {source}" if isinstance(source, Path) else "the embedded image"
    try:
        if isinstance(source, Image.Image):
            image = source
        else:
            image = Image.open(source if isinstance(source, Path) else io.BytesIO(source))
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except FileNotFoundError:
        raise PoliaError(f"{name} does not exist") from None
    except Image.DecompressionBombError:
        raise PoliaError(f"{name} has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise PoliaError(f"{name} cannot be read: {error}") from error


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
