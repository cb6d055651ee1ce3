"""Finds the separator, the heading and the rows of a CSV or TSV file, and refuses one that is ambiguous."""

import csv
import io
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.files import MIB
from bench.data.columns import ALL_LABELS, KNOWN, Row, Table, name_of

MAX_TABLE_BYTES = 256 * MIB
MAX_TITLE_LINES = 10
_ROWS_SAMPLED = 200
_TOTAL = re.compile(r"(?i)(grand |sub-? ?)?(totals?|sum|count|average|mean)( rows| items)?\s*:?")
_EXAMPLE = "Name its columns in its first line, as in: text,label"

Line = tuple[int, list[str]]  # a line's number and its cells
IsLabel = Callable[[str], bool]


def filled_lines(text: str) -> list[tuple[int, str]]:
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_separated(path: Path, text: str, is_label: IsLabel) -> Table:
    csv.field_size_limit(MAX_TABLE_BYTES)
    signs = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    samples = {sign: _cells(path, text[:MIB], sign, is_whole=False)[:_ROWS_SAMPLED] for sign in signs}
    sign, start, names = _layout(path, samples, is_label)
    lines = _cells(path, text, sign)[start:]
    if repeated := [name for name in names if name in KNOWN and names.count(name) > 1]:
        raise BenchError(f'{path}: two of its columns are called "{repeated[0]}". Rename one.')
    if len(names) == 1:
        lines = [(number, [sign.join(cells)]) for number, cells in lines]
    _refuse_a_total(path, lines, names)
    rows = []
    for number, cells in lines:
        if any(cell.strip() for cell in cells[len(names) :]) or set(names[len(cells) :]) & KNOWN:
            raise BenchError(
                f"{path}:{number}: this row has {len(cells)} cells, and the others have {len(names)}. "
                f"Put a text that holds {sign!r} in double quotes."
            )
        _refuse_merged_rows(path, number, cells, sign, names, is_label)
        rows.append(Row(number, dict(zip(names, map(str.strip, cells), strict=False))))
    return Table(path, names, rows)


def _layout(path: Path, samples: Mapping[str, list[Line]], is_label: IsLabel) -> tuple[str, int, list[str]]:
    """Returns the separator, the index of the first row of data, and the names of the columns."""
    for sign, lines in samples.items():
        if names := _unnamed_columns(path, lines, is_label):
            return sign, 0, names
    headings = [
        (sign, index, [name_of(cell) for cell in cells])
        for sign, lines in samples.items()
        for index, (_, cells) in enumerate(lines[:MAX_TITLE_LINES])
        if _is_a_heading(cells, lines[index + 1 :])
    ]
    if headings:
        sign, index, names = max(
            headings, key=lambda found: (_known_in(found[2], is_label), -found[1], len(found[2]))
        )
        lines = samples[sign]
        for number, cells in lines[:index]:
            if not _is_a_title(cells, names, is_label):
                raise BenchError(
                    f"{path}:{lines[index][0]}: this line could be the heading, but then line {number} above "
                    f"it is no row. Remove any title. {_EXAMPLE}"
                )
        return sign, index + 1, names
    sign, lines = next(iter(samples.items()))
    if all(len(cells) == 1 for _, cells in lines):
        return sign, 0, ["text"]
    raise BenchError(
        f'{path}: its columns cannot be found. Its first line is "{sign.join(lines[0][1])[:80]}". {_EXAMPLE}'
    )


def _unnamed_columns(path: Path, lines: list[Line], is_label: IsLabel) -> list[str] | None:
    """Returns the columns of a table of texts and labels that has no heading."""
    pairs = [cells[:2] for _, cells in lines if len(cells) > 1 and not any(cells[2:])]
    if 2 * len(pairs) <= len(lines) or lines[0][1][:2] != pairs[0]:
        return None
    for place, names in ((1, ["text", "label"]), (0, ["label", "text"])):
        first, *others = labels = [cells[place].strip() for cells in pairs]
        # In `text,spam` above labels of 0 and 1, the class's name is a heading.
        is_alike = _is_a_number(first) or not others or not all(map(_is_a_number, others))
        if not (is_label(first) and is_alike and 2 * sum(map(is_label, labels)) > len(labels)):
            continue
        if counts_rows(labels):
            raise BenchError(f"{path}: its numbers could be labels, or count the rows. {_EXAMPLE}")
        return names
    return None


def counts_rows(cells: list[str]) -> bool:
    return len(cells) > 2 and cells in ([str(first + n) for n in range(len(cells))] for first in (0, 1))


def _is_a_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", cell.strip()))


def _known_in(names: list[str], is_label: IsLabel) -> int:
    return sum(name in KNOWN and not is_label(name) for name in names)


def _is_a_heading(cells: list[str], below: list[Line]) -> bool:
    is_named = any(name_of(cell) in KNOWN for cell in cells) and not any(map(_is_a_number, cells))
    is_split = len(cells) == 1 or not below or any(len(row) > 1 for _, row in below)
    return is_named and is_split


def _is_a_title(cells: list[str], names: list[str], is_label: IsLabel) -> bool:
    """Returns whether a line above the heading is surely no row of the table."""
    if sum(map(bool, names)) == 1:
        return False
    labels = [cell for cell, name in zip(cells, names, strict=False) if name in ALL_LABELS]
    is_full = sum(bool(cell.strip()) for cell in cells) == len(names)
    return not is_full or (_known_in(names, is_label) > 1 and not any(map(is_label, labels)))


def _refuse_a_total(path: Path, lines: list[Line], names: list[str]) -> None:
    for number, cells in lines[-1:] if len(names) > 1 else ():
        for cell, name in zip(cells, names, strict=False):
            if name not in ALL_LABELS and _TOTAL.fullmatch(cell.strip()):
                raise BenchError(
                    f'{path}:{number}: this last row, "{cell.strip()}", could be a spreadsheet\'s total. '
                    "Remove it or, if it is an item, move it up."
                )


def _refuse_merged_rows(
    path: Path, number: int, cells: list[str], sign: str, names: list[str], is_label: IsLabel
) -> None:
    """Two stray quotes are valid CSV, and make one text of all the rows between them."""
    for place, cell in enumerate(cells):
        if "\n" not in cell:
            continue
        first, second = cell.split("\n")[:2]
        for row in ([*cells[:place], *first.split(sign)], [*second.split(sign)]):
            labels = [value for value, name in zip(row, names, strict=False) if name in ALL_LABELS]
            has_labels = sign in cell and labels and all(map(is_label, labels))
            if row != [*cells[:place], first] and len(row) == len(names) and has_labels:
                raise BenchError(
                    f"{path}:{number}: a quote in this row joins it to the rows below. Double any stray "
                    "quote and put its text in quotes, or save the table as JSONL."
                )


def _cells(path: Path, text: str, sign: str, is_whole: bool = True) -> list[Line]:
    """Returns the rows that are not empty. In a TSV file, quotes that break its columns are plain text."""
    reader = csv.reader(io.StringIO(text), delimiter=sign, strict=True, skipinitialspace=True)
    quoted: list[Line] = []
    number, problem = 1, None
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                quoted.append((number, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        problem = f"{path}:{number}: its quotes do not pair up ({error}). Double each inner one."
    if sign == "\t":
        plain = [(line, row.split(sign)) for line, row in filled_lines(text)]
        widths = [
            len(cells) for _, cells in plain if len(cells) > 1 or cells not in (c for _, c in quoted[:1])
        ]
        if problem or (len(set(widths)) == 1 and _shape(plain) != _shape(quoted)):
            return plain
    if problem and is_whole:
        raise BenchError(problem)
    return quoted


def _shape(lines: list[Line]) -> list[int]:
    return [len(cells) for _, cells in lines]
