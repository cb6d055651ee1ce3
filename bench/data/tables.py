"""Reads a table from a CSV, TSV, JSON, JSONL, CoNLL or plain text file, unless it is ambiguous."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.core.files import MIB, read_text
from bench.data.columns import ALL_LABELS, KNOWN, DataTable, Row, class_number, name_of

MAX_TABLE_BYTES = 256 * MIB
MAX_TITLE_LINES = 10
_TOTAL = re.compile(r"(?i)(grand |sub-? ?)?(totals?|sum|count|average|mean)( rows| items)?\s*:?")
_EXAMPLE = "Name its columns in its first line, as in: text,label"

Line = tuple[int, list[str]]  # a line's number and its cells
IsLabel = Callable[[str], bool]
_JSON = (".jsonl", ".ndjson", ".json")
_BINARY = (".parquet", ".arrow", ".xlsx")
SUFFIXES = (".csv", ".tsv", ".txt", ".conll", *_JSON, *_BINARY)
_LINES_SAMPLED = 200
_CONLL_NOTE = re.compile(r"-DOCSTART-|# (?!(.* )?(O|[BIESLU]-\S+)\s*$)")


def filled_lines(text: str) -> list[tuple[int, str]]:
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_separated(path: Path, text: str, is_label: IsLabel) -> DataTable:
    csv.field_size_limit(MAX_TABLE_BYTES)
    signs = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    samples = {sign: _cells(path, text[:MIB], sign, is_whole=False)[:_LINES_SAMPLED] for sign in signs}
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
    return DataTable(path, names, rows)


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
            headings, key=lambda one: (_known_in(one[2], is_label), -one[1], len(one[2]))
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
        first = [cells for _, cells in quoted[:1]]  # it may be a title
        widths = {len(cells) for _, cells in plain if len(cells) > 1 or cells not in first}
        is_split_alike = [len(cells) for _, cells in plain] == [len(cells) for _, cells in quoted]
        if problem or (len(widths) == 1 and not is_split_alike):
            return plain
    if problem and is_whole:
        raise BenchError(problem)
    return quoted


def read_table(path: Path, classes: Mapping[str, int], has_labels: bool = True) -> DataTable:
    """`classes` has the class numbers by name. Without `has_labels`, a .txt file has a text on each line."""
    if path.suffix.lower() in _BINARY and path.is_file():
        raise BenchError(
            f"{path}: this format is not read. Save it as CSV or JSONL, as Dataset.to_json does."
        )
    text = read_text(path, "file of texts", MAX_TABLE_BYTES)
    return _parsed(path, text, tuple(classes.items()), has_labels or path.suffix.lower() != ".txt")


@lru_cache(1)  # each task looks at the table, to see whether it suits
def _parsed(path: Path, text: str, classes: tuple[tuple[str, int], ...], is_a_table: bool) -> DataTable:
    if "\N{REPLACEMENT CHARACTER}" in text:
        line = text.count("\n", 0, text.index("\N{REPLACEMENT CHARACTER}")) + 1
        raise BenchError(
            f"{path}:{line}: this line is not UTF-8, or was damaged earlier. Save the file as UTF-8."
        )
    numbers = dict(classes)
    if path.suffix.lower() in _JSON:
        rows = list(_from_json(path, text))
        table = DataTable(path, list({name: None for row in rows for name in row.cells}), rows)
    elif _is_conll(text):
        table = DataTable(path, ["tokens", "ner_tags"], list(_from_conll(text)))
    elif is_a_table or _has_columns(text):
        table = read_separated(path, text, lambda cell: class_number(cell, numbers) is not None)
    else:
        rows = [Row(number, {"text": line.strip()}) for number, line in filled_lines(text)]
        table = DataTable(path, ["text"], rows)
    if not table.rows:
        raise BenchError(f"{path}: it has no texts. Give it a row for each.")
    return table


def _first_lines(text: str) -> list[str]:
    return [line for _, line in filled_lines(text[:MIB])[:_LINES_SAMPLED]]


def _has_columns(text: str) -> bool:
    """Returns whether a .txt file is a table, and not a text on each line."""
    lines = _first_lines(text)
    names = ({name_of(cell) for cell in re.split(r"[,;|\t]", line)} for line in lines[:MAX_TITLE_LINES])
    return all("\t" in line for line in lines) or any(len(own & KNOWN) > 1 for own in names)


def _is_conll(text: str) -> bool:
    """CoNLL has a word on each line, its tag last, and an empty line after each sentence."""
    rows = [line.split() for line in _first_lines(text) if not _CONLL_NOTE.match(line)]
    has_tags = all(re.fullmatch(r"O|[BIESLU]-\S+", row[-1]) for row in rows)
    return has_tags and len({len(row) for row in rows}) == 1 and len(rows[0]) > 1


def _from_conll(text: str) -> Iterator[Row]:
    for has_words, group in groupby(enumerate(text.split("\n"), 1), lambda line: bool(line[1].strip())):
        lines = {number: line.split() for number, line in group if not _CONLL_NOTE.match(line)}
        if has_words and lines:
            words, tags = [row[0] for row in lines.values()], [row[-1] for row in lines.values()]
            yield Row(min(lines), {"tokens": words, "ner_tags": tags})


def _from_json(path: Path, text: str) -> Iterator[Row]:
    """Reads an object on each line, one list of objects, or SQuAD's nested file."""
    lines = filled_lines(text)
    is_one_value = bool(lines) and (lines[0][1].lstrip()[0] == "[" or lines[0][1].rstrip()[-1] != "}")
    for number, line in [(1, text)] if is_one_value and text.lstrip()[0] != '"' else lines:
        try:
            found = json.loads(line)
        except (ValueError, RecursionError) as error:
            place = number + getattr(error, "lineno", 1) - 1
            raise BenchError(
                f"{path}:{place}: not valid JSON ({error}). Write one object on each line."
            ) from None
        if isinstance(found, dict) and isinstance(found.get("data"), list):
            found = [row for record in found["data"] for row in _questions_in(path, record)]
        for place, record in enumerate(found, 1) if isinstance(found, list) else [(number, found)]:
            if not isinstance(record, dict | str):
                raise BenchError(
                    f'{path}:{place}: write each entry as in {{"text": "A fine film.", "label": 1}}.'
                )
            cells = {"text": record} if isinstance(record, str) else record
            yield Row(place, {name_of(name): value for name, value in cells.items()})


def _questions_in(path: Path, article: Any) -> list[Any]:
    if not (isinstance(article, dict) and "paragraphs" in article):
        return [article]
    try:
        return [{"context": part["context"], **one} for part in article["paragraphs"] for one in part["qas"]]
    except (KeyError, TypeError):
        raise BenchError(f'{path}: give each of its "paragraphs" a "context" and a list of "qas".') from None
