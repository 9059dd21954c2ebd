"""The one rule by which anything a user calls an image becomes upright 8-bit RGB."""

import io
import os
import threading
from dataclasses import dataclass
from importlib.util import find_spec
from typing import IO, Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin

from keras_convnets.core.errors import ImageError, install_advice
from keras_convnets.core.files import PathLike
from keras_convnets.core.specs import FULL_16_BIT

ImageLike = PathLike | bytes | Image.Image | np.ndarray

MAX_PIXELS = 250_000_000
TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
MAX_METADATA_BYTES = 16_000_000  # for each compressed profile or text in a PNG, once unpacked

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_HEIF_SUFFIXES = (".heic", ".heics", ".heif", ".heifs", ".hif")
# What follows the first four bytes of a HEIF file.
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")
_READS_HEIF = find_spec("pillow_heif") is not None  # an extra, since its wheels are under the GPL
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Bicubic resizing overshoots 0-255 by a little; mean subtraction by a lot.
_OVERSHOOT = 48
_STANDARDISED_MAX = 16

# A caller may pass one lazily opened image several times, and loading it is not thread-safe.
_USERS_IMAGE_LOCK = threading.Lock()

if _READS_HEIF:
    import pillow_heif

    pillow_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's default would refuse a 200-megapixel photo
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_METADATA_BYTES)

IMAGE_SUFFIXES = _HEIF_SUFFIXES + tuple(
    suffix for suffix, kind in Image.registered_extensions().items() if kind in (*_FORMATS, "MPO")
)


@dataclass(frozen=True)
class Decoded:
    image: Image.Image
    full_size: tuple[int, int]  # width and height as stored, before any reduction
    peak: int | None = None  # the highest value, if the file has 16 bits


def read_image(image: ImageLike, white_level: int = FULL_16_BIT) -> np.ndarray:
    """Return the upright uint8 RGB array that every other part of the package would see.

    Args:
        image: A path, a file's bytes, a Pillow image or an array of pixels in 0-255.
        white_level: The 16-bit value that becomes 255.
    """
    try:
        return np.array(decode(image, white_level=white_level).image)
    except ImageError as error:
        if isinstance(image, str | os.PathLike):
            raise ImageError(f"{image}: {error}") from error
        raise


def decode(
    source: ImageLike, min_side: int | None = None, white_level: int = FULL_16_BIT
) -> Decoded:
    """Decode, at reduced size if the format allows it and `min_side` pixels are enough."""
    try:
        if isinstance(source, Image.Image):
            with _USERS_IMAGE_LOCK:
                source.load()
            return _from_pillow(source, source.size, white_level)
        if isinstance(source, bytes | bytearray | memoryview):
            return _from_file(io.BytesIO(source), min_side, white_level)
        if isinstance(source, str | os.PathLike):
            with open_file(source) as file:
                return _from_file(file, min_side, white_level)
        return _from_array(np.asarray(source), white_level)
    except ImageError, MemoryError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(TOO_LARGE) from error
    except Image.UnidentifiedImageError as error:
        raise ImageError("not an image in a supported format") from error
    except Exception as error:  # the decoders raise many types for a damaged file
        if "MAX_TEXT_" in str(error):
            limit = MAX_METADATA_BYTES // 10**6
            raise ImageError(f"its metadata is over the limit of {limit} MB") from error
        raise ImageError(f"damaged or truncated ({str(error).strip()})") from error


def open_file(path: PathLike) -> IO[bytes]:
    try:
        return open(path, "rb")  # noqa: PTH123
    except OSError as error:
        raise ImageError(str(error.strerror).lower()) from error


def _opened(file: IO[bytes]) -> ImageFile.ImageFile:
    if not (start := file.read(12)):
        raise ImageError("the file is empty")
    if not _READS_HEIF and start[4:].startswith(_HEIF_BRANDS):
        raise ImageError(f"HEIC needs a decoder that is not installed. {install_advice('heic')}")
    return Image.open(file, formats=(*_FORMATS, "HEIF") if _READS_HEIF else _FORMATS)


def _from_file(file: IO[bytes], min_side: int | None, white_level: int) -> Decoded:
    image = _opened(file)
    size = image.size
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(TOO_LARGE)
    if min_side:
        image.draft(None, (min_side, min_side))
    if image.mode in ("RGB", "RGBA") and _has_16_bits(image):
        return _from_deep_colour(image, file, white_level)
    return _from_pillow(image, size, white_level)


def _has_16_bits(image: ImageFile.ImageFile) -> bool:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    return image.format == "PNG" and any(";16" in str(tile.args) for tile in image.tile)


def _from_deep_colour(image: Image.Image, file: IO[bytes], white_level: int) -> Decoded:
    """Of 16-bit colour Pillow keeps only the high byte, which leaves 12-bit data black."""
    file.seek(0)
    if image.format == "PNG":
        pixels = imagecodecs.png_decode(file.read())
    else:
        pixels = imagecodecs.tiff_decode(file.read())
        if image.getexif().get(ExifTags.Base.PlanarConfiguration) == 2:  # a plane for each channel
            pixels = np.moveaxis(pixels, 0, -1)
    if pixels.shape[2] == 2:  # grey with alpha
        pixels = pixels[..., [0, 0, 0, 1]]
    scaled = _from_array(pixels, white_level)
    return Decoded(_upright(scaled.image, image), image.size, scaled.peak)


def _from_pillow(image: Image.Image, size: tuple[int, int], white_level: int) -> Decoded:
    image.load()
    if image.mode == "F":
        raise ImageError("floating-point pixels have no agreed scale; save it with 8 or 16 bits")
    if not image.mode.startswith("I"):
        return Decoded(_upright(_over_white(image), image), size)
    values = np.asarray(image)
    if values.min() < 0 or values.max() > FULL_16_BIT:
        raise ImageError("its pixels are outside 0-65535; save it with 8 or 16 unsigned bits")
    scaled = _from_array(values.astype(np.uint16), white_level)
    return Decoded(_upright(scaled.image, image), size, scaled.peak)


def _upright(pixels: Image.Image, original: Image.Image) -> Image.Image:
    try:
        turn = _UPRIGHT.get(original.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a malformed EXIF block says nothing about the pixels, and viewers skip it
        turn = None
    return pixels if turn is None else pixels.transpose(turn)


def _over_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas


def _from_array(array: np.ndarray, white_level: int) -> Decoded:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    shaped = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not shaped or not array.size or array.dtype.kind not in "uif":
        raise ImageError(
            "an array must hold numbers, shaped (height, width) or (height, width, 1, 3 or 4); "
            f"got {array.dtype} {array.shape}"
        )
    peak = None
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        levels: Any = np.full(array.shape[2:], white_level)
        if array.shape[2:] == (4,):
            levels[3] = FULL_16_BIT
        peak = int((array[..., :3] if array.ndim == 3 else array).max())
        array = array * (255 / levels).astype(np.float32)
    elif array.dtype != np.uint8:
        _require_0_to_255(array)
    if array.dtype != np.uint8:
        array = array.round().clip(0, 255).astype(np.uint8)
    image = _over_white(Image.fromarray(array))
    return Decoded(image, image.size, peak)


def _require_0_to_255(array: np.ndarray) -> None:
    low, high = float(array.min()), float(array.max())
    if not (np.isfinite(low) and np.isfinite(high)):
        raise ImageError("its pixels include NaN or infinity")
    extent = f"its pixels run from {low:.3g} to {high:.3g}"
    if low < -_OVERSHOOT or (low < 0 and high < _STANDARDISED_MAX):
        raise ImageError(f"{extent}, so they are already normalised; pass RGB in 0-255")
    if array.dtype.kind == "f" and 0 < high <= 1.001:
        raise ImageError(f"{extent}, which looks like 0-1; multiply them by 255")
    if high > 255 + _OVERSHOOT:
        raise ImageError(f"{extent}; pass RGB in 0-255, or uint16 for 16-bit data")
