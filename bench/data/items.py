"""What a set of files comes down to."""

from dataclasses import dataclass
from pathlib import Path

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".jxl", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".webp", ".avif", ".heic", ".heif"),
)
_COMPANION_SUFFIXES = (
    *(".txt", ".csv", ".tsv", ".lst", ".list", ".json", ".xml", ".yaml", ".yml", ".md", ".html"),
    *(".xmp", ".aae", ".db", ".ini", ".log", ".py", ".sh"),
)
_COMPANION_NAMES = ("readme", "license", "licence", "copying", "notice")
NO_LABEL = -1


@dataclass(frozen=True, slots=True)
class Item:
    name: str  # a picture, a .npy file or a folder of frames, from the set's folder
    label: int
    line: int | None = None  # in a list
    first_frame: int | None = None  # counted from 1
    problem: str | None = None  # why it cannot be scored, where that is known before it is read


def children(folder: Path) -> list[Path]:
    """Without what file managers and archivers leave behind."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def is_companion(path: Path) -> bool:
    """Notes and annotations that lie beside items. Any other file is an item, even an unreadable one."""
    return path.suffix.lower() in _COMPANION_SUFFIXES or path.name.lower() in _COMPANION_NAMES
