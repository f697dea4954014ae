"""Opens an image as a person would see it: upright, and in 8-bit RGB."""

import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ..errors import PoliaError

MAX_IMAGE_PIXELS = 89_000_000  # just under where Pillow warns; MME-RealWorld has images of 86 million
IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")

ImageSource = Path | bytes | Image.Image
Size = tuple[int, int]  # width, height


def load_image(source: ImageSource) -> Image.Image:
    with _opened(source) as image:
        return _upright_rgb(image)


def checked_size(source: ImageSource) -> Size:
    """The size that `load_image` gives, or its error, for less work."""
    with _opened(source) as image:
        if image.format != "JPEG" or image is source:
            return _upright_rgb(image).size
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


def _upright_rgb(image: Image.Image) -> Image.Image:
    has_16_bits = re.search(";16[BLN]", str(getattr(image, "tile", "")))  # decoding forgets it
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point, with no known range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        image = _to_8_bits(np.asarray(image))
    # Of 16-bit colours Pillow keeps the upper 8 bits, so the picture is already lost.
    elif has_16_bits and np.asarray(image.convert("RGB")).max() < 16:
        raise ValueError("its 16-bit colours use 12 bits or fewer, and would be nearly black; save it with 8 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bits(pixels: np.ndarray) -> Image.Image:
    """Pillow would clip at 255. Files seldom say how many of their bits are in use, so the brightest pixels do."""
    if pixels.min() < 0:
        raise ValueError("its pixels are negative or use all 32 bits, with no known range; save it with 8 or 16 bits")
    brightest = np.quantile(pixels, 0.999, method="higher")  # not a sensor's few stuck ones
    white = next(2**bits - 1 for bits in range(8, 33, 2) if int(brightest) < 2**bits)
    return Image.fromarray(np.rint(pixels / (white / 255)).clip(max=255).astype(np.uint8))
