"""Read a photo as it is seen: upright, 8-bit sRGB, on white."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from cite.boxes import Size
from cite.errors import CiteError, PhotoError, missing_extra, reason
from cite.folders import Folder, walk

PhotoLike = str | PathLike[str] | Image.Image | np.ndarray

MAX_PIXELS = 250_000_000  # phones reach 200 million
# Naming the formats keeps out EPS, which Pillow would hand to Ghostscript to run.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "BMP", "GIF", "JPEG2000", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".heic", ".heif", ".avif"),
    *(".bmp", ".gif", ".jp2", ".ppm", ".pgm"),
)
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".mpg", ".mpeg")
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations that swap width and height

with suppress(ImportError):  # an extra, since its wheels are under the GPL
    import pillow_heif

    pillow_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit is below what phones produce
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def read_photo(photo: PhotoLike) -> Image.Image:
    """Return an RGB image for a path, a PIL image, or an array of (height, width[, channels])."""
    if isinstance(photo, np.ndarray):
        photo = _from_array(photo)
    with _opened(photo) as image:
        image.load()  # which already turns a TIFF
        # Not `ImageOps.exif_transpose`: it writes the EXIF back, and fails on some cameras' tags.
        turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        return _to_rgb(image if turn is None else image.transpose(turn))


def photo_size(path: str | PathLike[str]) -> Size:
    """The upright size of a photo, without decoding it."""
    with _opened(path) as image:
        # Pillow reports a TIFF's size already turned.
        turned = image.format != "TIFF" and (
            image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
        )
        return (image.height, image.width) if turned else image.size


def photo_files(folder: Folder) -> Iterator[os.DirEntry[str]]:
    for name, entry in walk(folder):
        with suppress(OSError):  # a link that leads only to itself
            if name.lower().endswith(SUFFIXES) and entry.is_file():
                yield entry


def photos_in(folder: Path) -> list[Path]:
    require_photos_in(folder)
    return sorted(Path(entry.path) for entry in photo_files(folder))


def require_photos_in(folder: Path) -> None:
    """It looks no further than the first."""
    if not folder.is_dir():
        raise CiteError(f"{folder} is not a folder.")
    if not os.access(folder, os.R_OK):
        raise CiteError(f"Cannot read {folder}: permission denied.")
    if next(photo_files(folder), None) is None:
        raise CiteError(f"{folder} holds no photos.")


def fit_longer_side(photo: Image.Image, side: int, minimum: int = 1) -> Image.Image:
    scale = side / max(photo.size)
    width, height = (max(minimum, round(length * scale)) for length in photo.size)
    return photo.resize((width, height), Image.Resampling.BICUBIC)


@contextmanager
def _opened(photo: str | PathLike[str] | Image.Image) -> Iterator[Image.Image]:
    if not isinstance(photo, str | PathLike | Image.Image):
        raise PhotoError(f"A photo is a path, a PIL image or an array, not {type(photo).__name__}.")
    name = "The image" if isinstance(photo, Image.Image) else str(photo)
    too_large = f"{name} has more than {MAX_PIXELS:,} pixels. Save a smaller copy."
    try:
        with _open_without_closing_callers(photo) as image:
            if image.width * image.height > MAX_PIXELS:
                raise PhotoError(too_large)
            if 0 in image.size:
                raise PhotoError(f"{name} has no pixels.")
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise PhotoError(too_large) from error
    except FileNotFoundError as error:
        raise PhotoError(f"{name} does not exist.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise PhotoError(_why_unreadable(name, error)) from error


def _why_unreadable(name: str, error: Exception) -> str:
    suffix = Path(name).suffix.lower()
    if Path(name).is_dir():
        return f"{name} is a folder. Give a photo."
    if isinstance(error, PermissionError):
        return f"Cannot read {name}: permission denied."
    if not isinstance(error, UnidentifiedImageError):
        return f"{name} cannot be read as a photo ({reason(error)}). Copy or export it again."
    if suffix in VIDEO_SUFFIXES:
        return f"{name} is a video. Save its frames as photos."
    if suffix in (".heic", ".heif") and "HEIF" not in Image.OPEN:
        return str(missing_extra(f"The HEIC photo {name}", "heic"))
    return f"{name} cannot be read as a photo: it is no JPEG, PNG or other format that CITE reads."


def open_image(path: str | PathLike[str]) -> Image.Image:
    usable = [kind for kind in FORMATS if kind != "HEIF" or kind in Image.OPEN]
    return Image.open(path, formats=usable)


@contextmanager
def _open_without_closing_callers(
    photo: str | PathLike[str] | Image.Image,
) -> Iterator[Image.Image]:
    if isinstance(photo, Image.Image):
        yield photo
    else:
        with open_image(photo) as image:
            yield image


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise PhotoError(
            f"An array photo has the shape (height, width[, 3 or 4 channels]), not {array.shape}."
        )
    return Image.fromarray(_eight_bits(array))


def _eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale by the smallest usual range (1, 8, 10, 12, 14 or 16 bits) that holds the values."""
    if values.dtype == np.uint8:
        return values
    peak = float(values.max())
    if not np.isfinite(peak) or values.min() < -0.1 * peak:
        raise PhotoError("The photo has negative or undefined values. Scale it to 0-1 or 0-255.")
    # Edited floating-point photos overshoot 1 a little.
    if values.dtype.kind in "fb" and peak < 2:
        white = 1.0
    else:
        white = next((top for top in (255, 1023, 4095, 16383, 65535) if peak <= top), peak)
    return (values.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK", "L"):
        try:
            srgb = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
        except ImageCms.PyCMSError:
            pass  # viewers, too, ignore a profile that is broken or for another mode
    return image if image.mode == "RGB" else image.convert("RGB")
