"""Splits each line of a list file into a file name and a class number."""

import re
from dataclasses import dataclass

from bench.data.items import Item

GAP = " \t,;|\N{NO-BREAK SPACE}"
_WHOLE = re.compile(r"""["']?([-+]?\d{1,9})(?:\.0+)?["']?""")


@dataclass(frozen=True)
class Layout:
    """The extra columns of a list file: an index before the name and class, or a word such as "val" after."""

    has_first: bool = False
    has_last: bool = False

    def parts(self, line: str) -> tuple[str, str, str]:
        """Splits a line into the extra first column, the name with its class, and the extra last column."""
        gap = next((sign for sign in "\t,;|" if sign in line), " ")
        first = last = ""
        if self.has_first:
            first, _, line = line.partition(gap)
        if self.has_last:
            line, _, last = line.rpartition(gap)
        return unquoted(first), line.strip(GAP), unquoted(last)


LAYOUTS = (Layout(), Layout(has_first=True), Layout(has_last=True), Layout(True, True))


def unquoted(text: str) -> str:
    return text.strip("\"'" + GAP)


def cells_of(line: str) -> list[str]:
    return [unquoted(cell) for cell in re.split(f"[{GAP}]+", line)]


def whole_number(text: str) -> int | None:
    return int(found[1]) if (found := _WHOLE.fullmatch(text)) else None


def parse(line: str, number: int, has_clips: bool) -> Item | None:
    name, label = _last_number(line)
    # C3D's lists have the number of the first frame between the name and the class.
    name, first_frame = _last_number(name) if has_clips else (name, None)
    if label is None and len(words := re.split(f"[{GAP}]+", line, maxsplit=1)) == 2:
        name, label = words[1], whole_number(words[0])
    if label is None:
        return None
    return Item(name.strip("\"'").replace("\\", "/"), label, number, first_frame)


def _last_number(text: str) -> tuple[str, int | None]:
    cut = max(map(text.rfind, GAP))
    number = whole_number(text[cut + 1 :]) if cut > 0 else None
    return (text, None) if number is None else (text[:cut].rstrip(GAP), number)
