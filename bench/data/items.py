"""What a set of files comes down to."""

from dataclasses import dataclass
from pathlib import Path

PICTURE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".ppm",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".jfif",
)
NO_LABEL = -1


@dataclass(frozen=True, slots=True)
class Item:
    name: str  # a picture, a .npy file or a folder of frames, from the set's folder
    label: int
    line: int | None = None  # in a list
    first_frame: int | None = None  # counted from 1


def children(folder: Path) -> list[Path]:
    """Without what file managers and archivers leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
