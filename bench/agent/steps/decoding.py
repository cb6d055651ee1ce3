"""Steps that turn a picture's file into its pixels."""

import io
from typing import Any

import numpy as np

from .items import Unreadable

Picture = Any  # an image of Pillow, or an array of bytes with the axes height, width and channels


def decode_picture(content: bytes, grey: bool = False, upright: bool = False) -> Picture:
    """Returns an RGB or grey image. Only if `upright` is it turned as its EXIF data says."""
    from PIL import Image, ImageOps

    try:
        picture: Any = Image.open(io.BytesIO(content))
    except Exception as error:  # each decoder raises different exception types
        raise Unreadable("not a picture" if "cannot identify" in str(error) else error) from None
    try:
        picture.load()
        kind = picture.format
        if upright and picture.getexif().get(0x0112, 1) != 1:
            picture = ImageOps.exif_transpose(picture)
        if picture.mode[0] in "IF":
            picture = Image.fromarray(as_bytes(np.asarray(picture), picture.mode, kind))
        elif picture.mode not in ("RGB", "L"):
            picture = picture.convert("RGB")
        mode = "L" if grey else "RGB"
        return picture if picture.mode == mode else picture.convert(mode)
    except Exception as error:
        raise Unreadable(error) from None


def as_bytes(values: Any, mode: str, kind: str) -> Any:
    """Converts grey values of more than 8 bits to 8 bits. Pillow would clip them to 0 to 255."""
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
