"""Reads a table from a CSV, TSV, JSON, JSONL, CoNLL or plain text file, unless it is ambiguous."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.core.files import MIB, read_text, require_file
from bench.data.columns import KNOWN, Row, Table, class_number, name_of
from bench.data.separated import MAX_TABLE_BYTES, MAX_TITLE_LINES, filled_lines, read_separated

_JSON = (".jsonl", ".ndjson", ".json")
_BINARY = (".parquet", ".arrow", ".xlsx")
SUFFIXES = (".csv", ".tsv", ".txt", ".conll", *_JSON, *_BINARY)
_LINES_SAMPLED = 200
_CONLL_NOTE = re.compile(r"-DOCSTART-|# (?!(.* )?(O|[BIESLU]-\S+)\s*$)")


def read_table(path: Path, classes: Mapping[str, int], has_labels: bool = True) -> Table:
    """`classes` has the class numbers by name. Without `has_labels`, a .txt file has a text on each line."""
    require_file(path, "file of texts", MAX_TABLE_BYTES)
    if path.suffix.lower() in _BINARY:
        raise BenchError(
            f"{path}: this format is not read. Save it as CSV or JSONL, as Dataset.to_json does."
        )
    text = read_text(path, "file of texts", MAX_TABLE_BYTES)
    return _parsed(path, text, tuple(classes.items()), has_labels or path.suffix.lower() != ".txt")


@lru_cache(1)  # each task looks at the table, to see whether it suits
def _parsed(path: Path, text: str, classes: tuple[tuple[str, int], ...], is_a_table: bool) -> Table:
    if "\N{REPLACEMENT CHARACTER}" in text:
        line = text.count("\n", 0, text.index("\N{REPLACEMENT CHARACTER}")) + 1
        raise BenchError(
            f"{path}:{line}: this line is not UTF-8, or was damaged earlier. Save the file as UTF-8."
        )
    numbers = dict(classes)
    if path.suffix.lower() in _JSON:
        rows = list(_from_json(path, text))
        table = Table(path, list({name: None for row in rows for name in row.cells}), rows)
    elif _is_conll(text):
        table = Table(path, ["tokens", "ner_tags"], list(_from_conll(text)))
    elif is_a_table or _has_columns(text):
        table = read_separated(path, text, lambda cell: class_number(cell, numbers) is not None)
    else:
        rows = [Row(number, {"text": line.strip()}) for number, line in filled_lines(text)]
        table = Table(path, ["text"], rows)
    if not table.rows:
        raise BenchError(f"{path}: it has no texts. Give it a row for each.")
    return table


def _has_columns(text: str) -> bool:
    """Returns whether a .txt file is a table, and not a text on each line."""
    lines = [line for _, line in filled_lines(text[:MIB])[:_LINES_SAMPLED]]
    names = ({name_of(cell) for cell in re.split(r"[,;|\t]", line)} for line in lines[:MAX_TITLE_LINES])
    return all("\t" in line for line in lines) or any(len(own & KNOWN) > 1 for own in names)


def _is_conll(text: str) -> bool:
    """CoNLL has a word on each line, its tag last, and an empty line after each sentence."""
    rows = [
        line.split() for _, line in filled_lines(text[:MIB])[:_LINES_SAMPLED] if not _CONLL_NOTE.match(line)
    ]
    has_tags = all(re.fullmatch(r"O|[BIESLU]-\S+", row[-1]) for row in rows)
    return has_tags and len({len(row) for row in rows}) == 1 and len(rows[0]) > 1


def _from_conll(text: str) -> Iterator[Row]:
    for has_words, group in groupby(enumerate(text.split("\n"), 1), lambda line: bool(line[1].strip())):
        lines = [
            (number, line.split()) for number, line in group if has_words and not _CONLL_NOTE.match(line)
        ]
        if lines:
            yield Row(
                lines[0][0],
                {"tokens": [row[0] for _, row in lines], "ner_tags": [row[-1] for _, row in lines]},
            )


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
