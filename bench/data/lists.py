"""Reads Caffe-style list files, which have a file name and a class number on each line."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path

from bench.core.errors import BenchError, counted
from bench.core.files import MIB, read_text
from bench.core.notices import Notice, Warn
from bench.data.columns import whole_number
from bench.data.items import PICTURE_SUFFIXES, Item

GAP = " \t,;|\N{NO-BREAK SPACE}"
SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
MAX_LIST_BYTES = 256 * MIB
_MAX_LINE = 4096
_MAX_TITLE_LINES = 10
_LINES_SAMPLED = 100
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval"}
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z\d]{2,3}\b")
_EXAMPLE = "Write each line as in: cat.jpg 281"

Lines = list[tuple[int, str]]  # each line's number and text


@dataclass(frozen=True)
class ExtraColumns:
    """The extra columns of a list file: an index before the name and class, or a word such as "val" after."""

    has_first: bool
    has_last: bool

    def parts(self, line: str) -> tuple[str, str, str]:
        """Splits a line into the extra first column, the name with its class, and the extra last column."""
        gap = next((sign for sign in "\t,;|" if sign in line), " ")
        first = last = ""
        if self.has_first:
            first, _, line = line.partition(gap)
        if self.has_last:
            line, _, last = line.rpartition(gap)
        return unquoted(first), line.strip(GAP), unquoted(last)


def unquoted(text: str) -> str:
    return text.strip("\"'" + GAP)


def cells_of(line: str) -> list[str]:
    return [unquoted(cell) for cell in re.split(f"[{GAP}]+", line)]


def parse(line: str, number: int, has_clips: bool) -> Item | None:
    name, label = _last_number(line)
    # C3D's lists have the number of the first frame between the name and the class.
    name, first_frame = _last_number(name) if has_clips else (name, None)
    words = re.split(f"[{GAP}]+", line, maxsplit=1)
    if label is None and len(words) == 2:
        name, label = words[1], whole_number(words[0])
    if label is None:
        return None
    return Item(name.strip("\"'").replace("\\", "/"), label, number, first_frame)


def _last_number(text: str) -> tuple[str, int | None]:
    cut = max(map(text.rfind, GAP))
    number = whole_number(text[cut + 1 :]) if cut > 0 else None
    return (text, None) if number is None else (text[:cut].rstrip(GAP), number)


class _Folder:
    """Finds files relative to one folder, whichever Unicode normal form their names are in.

    macOS stores an accent separately from its letter, and most editors do not.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listings: dict[Path, dict[str, str]] = {}

    def has(self, name: str) -> bool:
        return bool(name) and os.path.exists(self.folder / self.spelling(name))

    def spelling(self, name: str) -> str:
        if name.isascii() or os.path.exists(self.folder / name):
            return name
        found = Path()
        for part in Path(name).parts:
            found /= self._listing(self.folder / found).get(unicodedata.normalize("NFC", part), part)
        return found.as_posix()

    def _listing(self, folder: Path) -> dict[str, str]:
        if folder not in self._listings:
            names = next(os.walk(folder), ("", [], []))[1:] if os.path.isdir(folder) else ()
            self._listings[folder] = {unicodedata.normalize("NFC", n): n for group in names for n in group}
        return self._listings[folder]


def read_list(
    path: Path, has_clips: bool, classes: int | None, note: Callable[[Notice], None]
) -> tuple[Path, list[Item]]:
    """Reads a list file, and returns the folder that its names are relative to, and its items.

    `note` is called with a warning about repeated rows, or about a possible item that was taken for a title.
    """
    lines = list(_lines(path))
    found, disk, layout = _best_reading(path, lines[:_LINES_SAMPLED], has_clips)
    if not found:
        _refuse_other_columns(path, lines[:_LINES_SAMPLED])
    items: list[Item] = []
    extras = []
    for index, (number, line) in enumerate(lines):
        first, middle, last = layout.parts(line)
        item = parse(middle, number, has_clips)
        if line.startswith("#") and _is_comment(None if layout.has_first else item, disk):
            continue
        if not items and index < _MAX_TITLE_LINES and _is_title(line, item, disk, classes, lines[-1][1]):
            if item and classes and 0 <= item.label < classes and not line.startswith("0"):
                note(Warn.LINE_TAKEN_FOR_A_TITLE(path=path, line=number))
            continue
        if not item:
            raise BenchError(
                f'{path}:{number}: "{line[:80]}" is not a file\'s name and a class number. {_EXAMPLE}'
            )
        if "\N{REPLACEMENT CHARACTER}" in item.name and not disk.has(item.name):
            raise BenchError(
                f'{path}:{number}: the list\'s encoding is not UTF-8, so "{item.name[:80]}" cannot be found. '
                "Save the list as UTF-8."
            )
        items.append(replace(item, name=disk.spelling(item.name)))
        extras.append((first, last))
    if not items:
        raise BenchError(f"{path}: it lists no files. {_EXAMPLE}")
    _check_extra_columns(path, extras)
    return disk.folder, _once_each(path, items, note)


def names_files(path: Path, has_clips: bool) -> bool:
    """Returns whether a text file names existing files, which a README or a list of classes does not."""
    try:
        return _best_reading(path, list(islice(_lines(path), 2 * _MAX_TITLE_LINES)), has_clips)[0] > 0
    except BenchError:
        return False


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_text(path, "list", MAX_LIST_BYTES).split("\n"), 1):
        if len(line) > _MAX_LINE:
            raise BenchError(
                f"{path}:{number}: this line is over {_MAX_LINE} characters. Is it the right file?"
            )
        if unquoted(line):
            yield number, line.strip(GAP)


def _disks(path: Path) -> list[_Folder]:
    """Returns the folders that a list's names may be relative to, such as val/ beside val.txt."""
    return [_Folder(folder) for folder in (path.parent, path.parent / path.stem, path.parent / "images")]


def _best_reading(path: Path, lines: Lines, has_clips: bool) -> tuple[int, _Folder, ExtraColumns]:
    """Finds the folder and column layout that locate the most files, and returns that count with them."""
    readings = []
    for disk in _disks(path):
        for has_last, has_first in product((False, True), repeat=2):
            layout = ExtraColumns(has_first, has_last)
            items = (parse(layout.parts(line)[1], number, has_clips) for number, line in lines)
            readings.append((sum(disk.has(item.name) for item in items if item), disk, layout))
    return max(readings, key=lambda reading: reading[0])


def _refuse_other_columns(path: Path, lines: Lines) -> None:
    disks = _disks(path)
    for number, line in lines:
        cells = cells_of(line)
        has_a_file = any(_EXTENSION.search(cell) and disk.has(cell) for cell in cells[:20] for disk in disks)
        if len(cells) > 2 and has_a_file and not line.startswith("#"):
            raise BenchError(
                f"{path}:{number}: this line has {len(cells)} columns, and none is clearly the class "
                f"number. {_EXAMPLE}"
            )


def _check_extra_columns(path: Path, extras: list[tuple[str, str]]) -> None:
    firsts, lasts = zip(*extras, strict=True)
    is_no_index = whole_number(firsts[0]) is not None and len(set(firsts)) < len(firsts)
    if is_no_index or whole_number(lasts[0]) is not None:
        raise BenchError(
            f"{path}: it has two columns of numbers, and either could be the class. Remove the other."
        )
    for column in (firsts, lasts):
        splits = {word.lower() for word in column} & _SPLITS
        if len(splits) > 1:
            raise BenchError(
                f"{path}: its split column mixes {' and '.join(sorted(splits))}. "
                "Give a list with only the rows that are to be scored."
            )


def _is_comment(item: Item | None, disk: _Folder) -> bool:
    """Returns whether a line that starts with # is a comment, since a file name may also start with #."""
    if not item or disk.has(item.name):
        return not item
    rest = item.name.lstrip("#")
    return rest[:1].isspace() or disk.has(rest) or not rest.lower().endswith(tuple(PICTURE_SUFFIXES))


def _is_title(line: str, item: Item | None, disk: _Folder, classes: int | None, last_line: str) -> bool:
    """Returns whether a line is a title. A row that names a missing file is not, even if it comes first."""
    name = item.name if item else line
    if _EXTENSION.search(name) or disk.has(name):
        return False
    if not item or cells_of(line) in (["0", "1"], ["0", "1", "2"]):  # pandas's default column names
        return True
    if classes and not 0 <= item.label < classes:
        return True
    return "/" not in name and (" " in name or (name.isalpha() and bool(_EXTENSION.search(last_line))))


def _once_each(path: Path, items: list[Item], note: Callable[[Notice], None]) -> list[Item]:
    kept: dict[tuple[str, int | None], Item] = {}
    repeats = []
    for item in items:
        key = os.path.normpath(item.name), item.first_frame
        first = kept.setdefault(key, item)
        if first.label != item.label:
            both = f"line {first.line} gives it class {first.label}, and line {item.line} class {item.label}"
            kept[key] = replace(first, problem=f"it is listed twice: {both}")
        elif first is not item:
            repeats.append(item)
    if repeats:
        note(Warn.REPEATED_ROWS(path=path, line=repeats[0].line, rows=counted(len(repeats), "repeated row")))
    return list(kept.values())
