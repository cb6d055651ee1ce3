"""Defines an item of a data set, and finds the items in a folder, which may have a folder for each class."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench.agent.steps.items import Unreadable as Unreadable
from bench.core.errors import BenchError, did_you_mean
from bench.core.files import MIB, file_sha256, read_text
from bench.frontends.base import Card, words

PICTURE_SUFFIXES = words(
    ".jpg .jpeg .jpe .jfif .jp2 .jxl .png .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .webp .avif .heic .heif"
)
_COMPANION_SUFFIXES = words(
    ".txt .csv .tsv .lst .list .json .xml .yaml .yml .md .html .xmp .aae .db .ini .log .py .sh"
)
_COMPANION_NAMES = ("readme", "license", "licence", "copying", "notice")
NO_LABEL = -1
_CLASS_FILES = ("classes.txt", "synsets.txt", "synset_words.txt", "labels.txt")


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


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise Unreadable(getattr(error, "strerror", None) or error) from None


def files_digest(path: Path) -> str:
    """Returns a hash of one file or of a folder of frames.

    An unreadable file gives an empty string here, and is reported when it is decoded.
    """
    with suppress(OSError, ValueError):
        files = filter(Path.is_file, children(path) if path.is_dir() else [path])
        return hashlib.sha256("".join(map(file_sha256, files)).encode()).hexdigest()[:16]
    return ""


def read_folders(root: Path, classes: int | None, has_clips: bool, card: Card) -> list[Item]:
    folders = [path for path in children(root) if path.is_dir()]
    members = {folder: _members(folder, has_clips) for folder in folders}
    if not any(members.values()):
        what = "a folder of frames for each clip" if has_clips else "images"
        raise BenchError(
            f"{root}: no labelled data was found. Give it a val.txt with lines like `cat.jpg 281`, "
            f"a folder for each class that holds {what}, or an .npz of tensors and labels."
        )
    labels = _labels(root, [path.name for path in folders], classes, card) if classes else range(len(folders))
    items = [
        Item(path.relative_to(root).as_posix(), label)
        for folder, label in zip(folders, labels, strict=True)
        for path in members[folder]
    ]
    strays = (path for path in children(root) if path.suffix.lower() in PICTURE_SUFFIXES and path.is_file())
    return items + [Item(path.name, problem="it is in no class's folder") for path in strays]


def read_loose(root: Path, has_clips: bool) -> list[Item]:
    """Returns every item in the folder, at any depth, without labels."""
    if not (paths := _members(root, has_clips)):
        what = "a folder of frames for each clip" if has_clips else "images"
        raise BenchError(f"{root}: nothing to calibrate on or run was found. Give it {what}, or .npy files.")
    return [Item(path.relative_to(root).as_posix()) for path in paths]


def _members(folder: Path, has_clips: bool, above: tuple[Path, ...] = ()) -> list[Path]:
    if any(folder.samefile(parent) for parent in above):  # a symbolic link to an ancestor folder
        return []
    found = []
    for path in children(folder):
        if path.is_dir() and not has_clips:
            found += _members(path, has_clips, (*above, folder, folder.parent))
        elif path.is_dir() or not is_companion(path):
            found.append(path)
    return found


def _labels(root: Path, names: list[str], classes: int, card: Card) -> list[int]:
    if legend := next((path for path in children(root) if path.name.lower() in _CLASS_FILES), None):
        return _by_legend(legend, names, classes)
    if all(name.isdecimal() for name in names):
        numbers = [int(name) for name in names]
        if not (card.sorts_naturally and len(names) == classes <= max(numbers)):  # timm counts the folders
            return numbers
    known = card.classes
    named = [known.get(name.lower(), known.get(name.lower().replace("_", " "), -1)) for name in names]
    if min(named) >= 0:
        return named
    if len(names) != classes and max(named) >= 0:
        unknown = names[named.index(-1)]
        raise BenchError(
            f'{root}: the folder "{unknown}" is not the name of one of the net\'s classes.'
            f"{did_you_mean(unknown.lower(), known)} Rename it, or number the folders."
        )
    if len(names) != classes:
        raise BenchError(
            f"{root}: it has {len(names)} class folders and the net has {classes} classes, so their order "
            "cannot give their numbers. Name each folder by its number, or add a classes.txt with all "
            "the net's classes in order."
        )
    if card.sorts_naturally and sorted(names, key=_natural_key) != names:
        raise BenchError(
            f"{root}: timm and torchvision's ImageFolder number these folders in different orders, and the "
            "net could be trained with either. Add a classes.txt that lists them in its order."
        )
    return list(range(classes))


def names_in(source: Path, items: list[Item], classes: int) -> dict[int, str]:
    """Returns the classes' names from a list of them beside the items, or else from their class folders."""
    for path in children(source if source.is_dir() else source.parent):
        if path.name.lower() in _CLASS_FILES and path != source:
            with suppress(BenchError):
                if len(lines := _lines_of(path)) == classes:
                    return dict(enumerate(lines))
    in_folders = (item for item in items if source.is_dir() and item.label != NO_LABEL and "/" in item.name)
    return {item.label: item.name.partition("/")[0] for item in in_folders}


def _lines_of(legend: Path) -> list[str]:
    lines = map(str.strip, read_text(legend, "list of classes", 16 * MIB).split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def _natural_key(name: str) -> list[str | int]:
    """Puts class_2 before class_10, and ignores letter case."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _by_legend(path: Path, names: list[str], classes: int) -> list[int]:
    """Returns each folder's class number, from a file that lists the classes in order.

    A folder's name may match a whole line, or only the first word, as in synset_words.txt.
    """
    lines = [line.lower() for line in _lines_of(path)]
    if len(lines) != classes:
        raise BenchError(
            f"{path}: it has {len(lines)} lines, and the net has {classes} classes. "
            "List them all in order, with no title."
        )
    numbers = {line.split()[0]: n for n, line in enumerate(lines)} | {line: n for n, line in enumerate(lines)}
    for name in names:
        if name.lower() not in numbers:
            raise BenchError(f'{path}: the folder "{name}" is not one of these classes. Rename or move it.')
    return [numbers[name.lower()] for name in names]
