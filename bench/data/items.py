"""Defines an item of a data set, and tells which files in a folder are items."""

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
    name: str  # an image, a .npy file or a folder of frames, relative to the data set's folder
    label: int = NO_LABEL
    line: int | None = None  # its line number in a list file
    first_frame: int | None = None  # counted from 1
    problem: str | None = None  # why it cannot be scored, if that is known before it is read
    labels: tuple[int, ...] = ()  # in place of `label`, if an item may be of several classes


def children(folder: Path) -> list[Path]:
    """Lists a folder in sorted order, without hidden files or macOS archive metadata."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def is_companion(path: Path) -> bool:
    """Returns whether a file holds notes or annotations. Any other file is an item, even if unreadable."""
    return path.suffix.lower() in _COMPANION_SUFFIXES or path.name.lower() in _COMPANION_NAMES
