"""Reads texts and their labels from a CSV, TSV, JSONL or plain text file."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.files import MIB, read_text

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".txt")
MAX_TABLE_BYTES = 256 * MIB
_TEXTS = ("text", "sentence", "review", "content", "document", "body", "comment", "tweet", "message", "input")
_PAIRS = (
    *(("text", "text_pair"), ("text_a", "text_b"), ("sentence1", "sentence2"), ("premise", "hypothesis")),
    *(("question1", "question2"), ("question", "sentence"), ("query", "passage")),
)
_LABELS = ("label", "labels", "class", "target", "sentiment", "category", "intent", "gold_label", "y")
_MAX_TITLE_LINES = 10
_ROWS_SAMPLED = 200
_EXAMPLE = "Give it the columns text and label, named in its first line."

Row = tuple[int, list[str]]  # a line's number and its cells


@dataclass(frozen=True)
class Entry:
    line: int
    texts: tuple[str, ...]  # one text or a pair
    label: str | None


def read_entries(path: Path, is_label: Callable[[str], bool] | None) -> list[Entry]:
    """`is_label` recognises a label in a table without a heading. None means that none is needed."""
    text = read_text(path, "file of texts", MAX_TABLE_BYTES)
    if "\N{REPLACEMENT CHARACTER}" in text:
        line = text.count("\n", 0, text.index("\N{REPLACEMENT CHARACTER}")) + 1
        raise BenchError(
            f"{path}:{line}: this line is not UTF-8, or was damaged earlier. Save the file as UTF-8."
        )
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        entries = list(_from_json(path, text, bool(is_label)))
    elif path.suffix.lower() == ".txt" and not is_label:
        entries = [
            Entry(n, (line.strip(),), None) for n, line in enumerate(text.split("\n"), 1) if line.strip()
        ]
    else:
        entries = list(_from_table(path, text, is_label))
    if not entries:
        raise BenchError(f"{path}: it has no texts. {_EXAMPLE}")
    return entries


def _columns(names: Sequence[str], needs_labels: bool) -> tuple[list[int], int | None] | None:
    """Returns the positions of the texts and of the label, or None if these are not the names of columns."""
    places = {re.sub(r"[\s-]+", "_", name.strip().lower()): place for place, name in enumerate(names)}
    label = next((places[name] for name in _LABELS if name in places), None)
    named = next((pair for pair in (*_PAIRS, *zip(_TEXTS)) if places.keys() >= set(pair)), ())
    texts = [places[name] for name in named]
    if label is not None and not texts:
        texts = [
            place
            for name, place in places.items()
            if place != label and name not in ("", "id", "idx", "index")
        ]
        texts = texts if len(texts) == 1 else []
    if texts and needs_labels and label is None and len(names) == len(texts) + 1:
        label = next(place for place in range(len(names)) if place not in texts)
    return (texts, label) if texts and (label is not None or not needs_labels) else None


def _from_json(path: Path, text: str, needs_labels: bool) -> Iterator[Entry]:
    is_one_list = text.lstrip().startswith("[")
    lines = (
        [(1, text)]
        if is_one_list
        else [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    )
    for number, line in lines:
        try:
            found = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BenchError(
                f"{path}:{number}: not valid JSON ({error}). Write one object on each line."
            ) from None
        for place, record in enumerate(found, 1) if is_one_list else [(number, found)]:
            record = {"text": record} if isinstance(record, str) else record
            if not (columns := isinstance(record, dict) and _columns(list(record), needs_labels)):
                raise BenchError(
                    f'{path}:{place}: write each entry as in {{"text": "A fine film.", "label": 1}}.'
                )
            cells = ["" if value is None else str(value) for value in record.values()]
            yield _entry(place, cells, *columns)


def _entry(line: int, cells: list[str], texts: list[int], label: int | None) -> Entry:
    return Entry(
        line, tuple(cells[place].strip() for place in texts), None if label is None else cells[label].strip()
    )


def _from_table(path: Path, text: str, is_label: Callable[[str], bool] | None) -> Iterator[Entry]:
    csv.field_size_limit(MAX_TABLE_BYTES)
    signs = "\t,;|" if path.suffix.lower() != ".csv" else ",;\t|"
    samples = {sign: _rows(path, text[:MIB], sign, is_whole=False)[:_ROWS_SAMPLED] for sign in signs}
    headings = [
        (-len(cells), index, sign, columns)
        for sign, rows in samples.items()
        for index, (_, cells) in enumerate(rows[:_MAX_TITLE_LINES])
        if (columns := _columns(cells, bool(is_label)))
    ]
    if headings:
        width, index, sign, columns = min(headings, key=lambda heading: heading[:2])
        width, rows = -width, _rows(path, text, sign)[index + 1 :]
    else:
        sign, columns = _unnamed_columns(path, samples, is_label)
        width, rows = len(samples[sign][-1][1]), _rows(path, text, sign)
    for number, cells in rows:
        cells = [sign.join(cells)] if width == 1 else cells
        if any(cells[width:]) or len(cells) <= max(*columns[0], columns[1] or 0):
            raise BenchError(
                f"{path}:{number}: this row has {len(cells)} cells, and the others have {width}. "
                f"Put a text that holds {sign!r} in double quotes."
            )
        yield _entry(number, cells, *columns)


def _unnamed_columns(
    path: Path, samples: dict[str, list[Row]], is_label: Callable[[str], bool] | None
) -> tuple[str, tuple[list[int], int | None]]:
    for sign, rows in samples.items():
        for label in (1, 0) if rows and all(len(cells) == 2 for _, cells in rows[-2:]) else ():
            fits = [len(cells) == 2 and bool(is_label and is_label(cells[label])) for _, cells in rows]
            if fits[0] and 2 * sum(fits) > len(fits):
                return sign, ([1 - label], label)
    sign, rows = next(iter(samples.items()))
    if not is_label and rows and all(len(cells) == 1 for _, cells in rows):
        return sign, ([0], None)
    first = f' Its first line is "{sign.join(rows[0][1])[:80]}".' if rows else ""
    raise BenchError(f"{path}: its texts{' and labels' * bool(is_label)} cannot be found.{first} {_EXAMPLE}")


def _rows(path: Path, text: str, sign: str, is_whole: bool = True) -> list[Row]:
    """Returns the rows that are not empty. A TSV file whose quotes do not pair up has them as plain text."""
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        reader = csv.reader(
            io.StringIO(text), delimiter=sign, quoting=quoting, strict=True, skipinitialspace=True
        )
        rows: list[Row] = []
        try:
            rows += ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
        except csv.Error as error:
            if sign == "\t":
                continue
            if is_whole:
                line = rows[-1][0] + 1 if rows else 1
                raise BenchError(
                    f"{path}:{line}: its quotes do not pair up ({error}). Double each inner one."
                ) from None
        return rows
    return rows
