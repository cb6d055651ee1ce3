"""Steps that turn a picture's file into its pixels.

Pillow defines what the pixels are. The quicker decoders take only the files for which they give the same
ones, and leave the others to it.
"""

import io
import re
import struct
import zipfile
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from .items import Array, Unreadable, read_arrays

Picture = Any  # an image of Pillow, or an array of bytes with the axes height, width and perhaps channels
MAX_QUICK_PIXELS = 2**26  # Pillow decides whether a larger picture is safe to open
_EXIF_ORIENTATION = 0x0112


def decode_picture(content: bytes, grey: bool = False, upright: bool = False) -> Picture:
    """Returns an RGB or grey image. Only if `upright` is it turned as its EXIF data says."""
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise Unreadable("only Pillow could read such a file, so run `pip install pillow`") from None
    try:
        picture: Any = Image.open(io.BytesIO(content))
        picture.load()
        kind = picture.format
        # Pillow has already turned a TIFF.
        if upright and kind != "TIFF" and picture.getexif().get(_EXIF_ORIENTATION, 1) != 1:
            picture = ImageOps.exif_transpose(picture)
        if picture.mode[0] in "IF":
            picture = Image.fromarray(in_eight_bits(np.asarray(picture), picture.mode, kind))
        elif picture.mode not in ("RGB", "L"):
            picture = picture.convert("RGB")
        mode = "L" if grey else "RGB"
        return picture if picture.mode == mode else picture.convert(mode)
    except UnidentifiedImageError:
        raise Unreadable("not a picture") from None
    except Exception as error:  # each decoder raises different exception types
        raise Unreadable(error) from None


def in_eight_bits(values: Array, mode: str, kind: str) -> Array:
    """Converts grey values of more than 8 bits. Pillow would clip them to 0 to 255."""
    if mode.startswith("I;16") or (mode == "I" and kind in ("PPM", "PNG")):
        return (values >> 8).astype(np.uint8)
    # These formats do not say which value is white, so accept only the usual ranges: 0 to 1 and 0 to 255.
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 255:
        raise Unreadable(
            f"its 32-bit values go from {low:.6g} to {high:.6g}, so white is unknown; save it in 8 or 16 bits"
        )
    white = 1 if mode == "F" and high <= 1 else 255
    return np.rint(values * (255 / white)).astype(np.uint8)


def is_plain_jpeg(content: bytes) -> bool:
    """Whether this is a whole JPEG file, of 8 bits in colour or grey, and of an ordinary size."""
    at = 2
    while content[:2] == b"\xff\xd8" and at + 10 < len(content) and content[at] == 0xFF:
        marker, length, bits, height, width, channels = struct.unpack_from(">BHBHHB", content, at + 1)
        if marker in (0xC0, 0xC1, 0xC2):  # the frame's header
            is_whole = content.endswith(b"\xff\xd9") or content.rfind(b"\xff\xd9") > content.rfind(
                b"\xff\xda"
            )
            return is_whole and bits == 8 and channels in (1, 3) and width * height <= MAX_QUICK_PIXELS
        at += 2 + length
    return False


def is_plain_png(content: bytes) -> bool:
    """Whether this is a PNG file of an ordinary size, and no animation."""
    if content[:8] != b"\x89PNG\r\n\x1a\n" or len(content) < 24:
        return False
    width, height = struct.unpack_from(">II", content, 16)
    return bool(width * height <= MAX_QUICK_PIXELS) and b"acTL" not in content[: content.find(b"IDAT")]


def decode_with_simplejpeg(content: bytes) -> Picture:
    import simplejpeg

    try:
        return simplejpeg.decode_jpeg(content) if is_plain_jpeg(content) else decode_picture(content)
    except ValueError:  # it is stricter about small flaws
        return decode_picture(content)


def decode_with_opencv(content: bytes, grey: bool = False, upright: bool = False) -> Picture:
    import cv2

    is_plain = is_plain_jpeg(content) or is_plain_png(content)
    # OpenCV finds the orientation only in a JPEG's EXIF data.
    if not is_plain or (upright and (b"tiff:Orientation" in content[: 2**17] or has_png_exif(content))):
        return decode_picture(content, grey, upright)
    flags = cv2.IMREAD_ANYCOLOR | (0 if upright else cv2.IMREAD_IGNORE_ORIENTATION)
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        return decode_picture(content, grey, upright)
    if pixels.ndim == 3:
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)
    return in_colour_or_grey(pixels, grey)


def has_png_exif(content: bytes) -> bool:
    return content[1:4] == b"PNG" and (b"eXIf" in content or b"Raw profile type exif" in content)


def in_colour_or_grey(pixels: Array, grey: bool) -> Array:
    if (pixels.ndim == 2) == grey:
        return pixels
    if not grey:
        return np.dstack([pixels] * 3)
    weights = np.array([19595, 38470, 7471], np.int32)  # those of Pillow, with 16 fractional bits
    return ((pixels.dot(weights) + 2**15) >> 16).astype(np.uint8)


def decode_array_or_picture(content: bytes, grey: bool = False) -> Picture:
    """Also reads an .npy file of a picture's bytes."""
    if not content.startswith(b"\x93NUMPY"):
        return decode_picture(content, grey)
    pixels = read_arrays(content)[""]
    if pixels.dtype != np.uint8 or not pixels.size or not (pixels.ndim == 2 or pixels.shape[2:] == (3,)):
        raise Unreadable(f"it holds {pixels.dtype} of the shape {pixels.shape}, and not a picture's bytes")
    return in_colour_or_grey(pixels, grey)


def frames_of(files: Sequence[Path], count: int, first: Optional[int] = None) -> List[Path]:
    """Returns a clip's frames by the numbers in their names, from `first` or else from the middle."""
    files = sorted(files, key=lambda file: [int(number) for number in re.findall(r"\d+", file.stem)])
    start = max((len(files) - count) // 2 if first is None else first - 1, 0)
    if start + count > len(files):
        raise Unreadable(f"it has {len(files)} frames, and the clip needs {start + count}")
    return files[start : start + count]


def pack_clip(frames: Sequence[Path]) -> bytes:
    """Returns the item for a clip, which is a zip file of its frames."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for number, frame in enumerate(frames):
            archive.writestr(zipfile.ZipInfo(str(number)), frame.read_bytes())
    return packed.getvalue()


def unpack_clips(clips: List[bytes], notes: List[Dict[str, Any]], frames: int) -> List[bytes]:
    """Makes each frame an item with a note of its own, until `join_frames` undoes that."""
    files = []
    for clip in clips:
        try:
            with zipfile.ZipFile(io.BytesIO(clip)) as archive:
                files += [archive.read(str(number)) for number in range(frames)]
        except (zipfile.BadZipFile, KeyError):
            raise Unreadable(f"not a clip of {frames} frames") from None
    notes[:] = [{} for _ in files]
    return files


def join_frames(pictures: List[Array], notes: List[Dict[str, Any]], frames: int) -> List[Array]:
    notes[:] = notes[::frames]
    return [np.stack(pictures[start : start + frames]) for start in range(0, len(pictures), frames)]
