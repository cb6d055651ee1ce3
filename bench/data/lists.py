"""Caffe-style lists: a file's name and its class number on each line."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from bench.data.items import Item
from bench.errors import BenchError
from bench.files import MIB, read_text

SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
MAX_LIST_BYTES = 256 * MIB
_MAX_LINE = 4096
_MAX_TITLE_LINES = 10
_GAP = " \t,;|\N{NO-BREAK SPACE}"
_WHOLE = re.compile(r"""["']?([-+]?\d{1,9})(?:\.0+)?["']?""")


def read_list(path: Path, has_clips: bool) -> tuple[Path, list[Item]]:
    """The items, and the folder that their names start from."""
    parsed = [(number, line, _parse(line, number, has_clips)) for number, line in _lines(path)]
    folder = _folder_of(path, [item for _, _, item in parsed[: 10 * _MAX_TITLE_LINES] if item])
    items: list[Item] = []
    for index, (number, line, item) in enumerate(parsed):
        name = item.name if item else line
        could_be_a_file = re.search(r"\.[A-Za-z]{3,4}\b", name) or os.path.exists(folder / name)
        if not items and index < _MAX_TITLE_LINES and not could_be_a_file:
            continue  # a title, or the columns' names
        if not item:
            raise BenchError(
                f'{path}:{number}: "{line[:80]}" is not a file\'s name and a class number. '
                "Write each line as in: cat.jpg 281"
            )
        items.append(item)
    if not items:
        raise BenchError(f"{path}: it lists no files. Write each line as in: cat.jpg 281")
    return folder, items


def names_files(path: Path, has_clips: bool) -> bool:
    """Tells a list from a README, or from the classes' names."""
    try:
        lines = list(islice(_lines(path), 2 * _MAX_TITLE_LINES))
    except BenchError:
        return False
    items = [item for number, line in lines if (item := _parse(line, number, has_clips))]
    return any(os.path.exists(_folder_of(path, items) / item.name) for item in items)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(read_text(path, "list", MAX_LIST_BYTES).split("\n"), 1):
        if len(line) > _MAX_LINE:
            raise BenchError(
                f"{path}:{number}: this line is over {_MAX_LINE} characters. Is it the right file?"
            )
        if (line := line.strip(_GAP)).strip("\"'" + _GAP) and not line.startswith("#"):
            yield number, line


def _last_number(text: str) -> tuple[str, int | None]:
    cut = max(map(text.rfind, _GAP))
    found = _WHOLE.fullmatch(text[cut + 1 :]) if cut > 0 else None
    return (text[:cut].rstrip(_GAP), int(found[1])) if found else (text, None)


def _parse(line: str, number: int, has_clips: bool) -> Item | None:
    name, label = _last_number(line)
    # C3D's lists have the first frame between the two.
    name, first_frame = _last_number(name) if has_clips else (name, None)
    if label is None and len(words := re.split(f"[{_GAP}]+", line, maxsplit=1)) == 2:
        name, label = words[1], int(found[1]) if (found := _WHOLE.fullmatch(words[0])) else None
    if label is None:
        return None
    return Item(name.strip("\"'").replace("\\", "/"), label, number, first_frame)


def _folder_of(path: Path, items: list[Item]) -> Path:
    """val.txt often lies beside the folder val."""
    folders = (path.parent, path.parent / path.stem, path.parent / "images")
    return next((f for f in folders if any(os.path.exists(f / item.name) for item in items)), path.parent)
