"""Finds sounds and their transcripts: in a table, in a folder that has one, or in LibriSpeech's layout."""

import csv
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from bench.core.errors import BenchError, counted
from bench.core.files import read_text
from bench.core.notices import Notice, Warn
from bench.data.columns import FILES, SOUNDS, TRANSCRIPTS, Row
from bench.data.items import children
from bench.data.tables import MAX_TABLE_BYTES, SUFFIXES, filled_lines, read_table

SOUND_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus")
_FOLDERS = ("", "clips", "wavs", "audio")  # Common Voice and LJSpeech keep their sounds below the table
_CHAPTER = ".trans.txt"  # LibriSpeech has such a file beside the sounds of each chapter
_STARTS = ("offset", "start", "start_time", "begin_time")
_EXAMPLE = "Name its columns in its first line, as in: file_name,transcription"


@dataclass(frozen=True)
class Utterance:
    file: Path
    transcript: str = ""
    line: int | None = None
    problem: str | None = None  # why it cannot be scored, if that is known before it is read


def find_utterances(path: Path, needs_transcripts: bool, note: Callable[[Notice], None]) -> list[Utterance]:
    """`note` is called with any warning."""
    if not path.exists():
        raise BenchError(f"{path}: no such file or folder. Give a folder of sounds with a metadata.csv.")
    tables = _tables_in(path) if path.is_dir() else [path]
    if tables and path.suffix.lower() not in SOUND_SUFFIXES:
        found = [
            one for table in tables for one in _once_each(table, _rows_of(table, needs_transcripts), note)
        ]
    elif needs_transcripts:
        raise BenchError(
            f"{path}: no transcripts were found. Give a folder that has a metadata.csv with the columns "
            f"file_name and transcription, such a table, or a folder with LibriSpeech's *{_CHAPTER} files."
        )
    else:
        found = [Utterance(file) for file in _files_below(path) if file.suffix.lower() in SOUND_SUFFIXES]
    if not found:
        raise BenchError(f"{path}: it has no sounds. Give WAV, FLAC, MP3 or Ogg files.")
    return found


def has_sounds(path: Path) -> bool:
    with suppress(BenchError):
        found = find_utterances(path, False, lambda warning: None)
        return any(one.file.suffix.lower() in SOUND_SUFFIXES for one in found)
    return False


def _files_below(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in children(path):
        if not (child.is_symlink() and path.resolve().is_relative_to(child.resolve())):
            yield from _files_below(child)


def _tables_in(folder: Path) -> list[Path]:
    tables = [file for file in children(folder) if file.suffix.lower() in SUFFIXES and file.is_file()]
    found = [file for file in tables if file.stem.lower() == "metadata"]
    if not found:
        below = list(_files_below(folder))
        if chapters := [file for file in below if file.name.endswith(_CHAPTER)]:
            return chapters
        found = [file for file in tables if file.suffix.lower() in (".csv", ".tsv", ".jsonl")]
        found = found or [file for file in below if file.stem.lower() == "metadata"]
    if len(found) > 1:
        first, second = (file.relative_to(folder) for file in found[:2])
        raise BenchError(f"{folder}: both {first} and {second} could list its sounds. Give the one to read.")
    return found


def _rows_of(path: Path, needs_transcripts: bool) -> list[Utterance]:
    if path.suffix.lower() in (".csv", ".tsv", ".txt") and (rows := _without_a_heading(path)) is not None:
        return rows
    try:
        table = read_table(path, {})
    except BenchError as error:  # its examples are of texts and labels
        raise BenchError(
            f"{str(error).rstrip('.')}. For speech, the columns are file_name and transcription."
        ) from None
    files, texts = table.column((*FILES, *SOUNDS)), table.column(TRANSCRIPTS)
    if not files or (needs_transcripts and not texts):
        raise table.lacks("transcripts" if files else "sounds", "file_name and transcription")
    start = table.column(_STARTS)
    for row in table.rows:
        if start and re.search("[1-9]", row.text(start)):
            raise BenchError(
                f'{path}:{row.line}: its "{start}" selects a part of a sound, but only whole files are read. '
                "Save each part as a file."
            )
        if texts and isinstance(row.cells.get(texts), list | dict):
            raise BenchError(f"{path}:{row.line}: its transcript is a list or a table. Give one text.")
    return [_utterance(path, row.line, _name_in(row, files), row.text(texts or "")) for row in table.rows]


def _name_in(row: Row, column: str) -> str:
    cell = row.cells.get(column)
    return str(cell.get("path") or "") if isinstance(cell, dict) else row.text(column)


def _without_a_heading(path: Path) -> list[Utterance] | None:
    """Reads lines that each start with a sound's name. Returns None if the first line does not."""
    lines = filled_lines(read_text(path, "table", MAX_TABLE_BYTES))
    if path.name.endswith(_CHAPTER):
        return _spaced(path, lines)
    first = lines[0][1].strip() if lines else ""
    for sign in "\t|;, ":
        name = first.partition(sign)[0].strip('" ')
        is_one_cell = not re.search("[\t|;,]", name)
        if sign in first and is_one_cell and _located(path.parent, name).suffix.lower() in SOUND_SUFFIXES:
            return _spaced(path, lines) if sign == " " else _separated(path, lines, sign)
    return None


def _spaced(path: Path, lines: list[tuple[int, str]]) -> list[Utterance]:
    return [_utterance(path, number, *line.split(maxsplit=1)) for number, line in lines]


def _separated(path: Path, lines: list[tuple[int, str]], sign: str) -> list[Utterance]:
    """Of several columns after the name, the transcript is the one with the most words."""
    has_quotes = sign in ",;" or lines[0][1].startswith('"')  # in LJSpeech, a quote is a part of the text
    rows: dict[int, list[str]] = {}
    for number, line in lines:
        problem = None
        try:
            (cells,) = csv.reader(
                [line],
                delimiter=sign,
                quotechar='"' if has_quotes else None,
                skipinitialspace=True,
                strict=True,
            )
        except csv.Error:
            problem = "its quotes do not pair up"
        if not problem and rows and any(cells) and len(cells) != len(rows[lines[0][0]]):
            problem = f"it has {len(cells)} cells, and the first row has {len(rows[lines[0][0]])}"
        if problem:
            raise BenchError(f"{path}:{number}: {problem}. Quote each text that holds {sign!r}. {_EXAMPLE}")
        if any(cells):
            rows[number] = cells
    words = [len(" ".join(column).split()) for column in zip(*rows.values(), strict=True)][1:]
    if not words or (len(words) > 1 and max(words) <= len(rows)):
        raise BenchError(f"{path}: none of its columns is clearly the transcript. {_EXAMPLE}")
    column = 1 + words.index(max(words))
    return [_utterance(path, number, cells[0], cells[column]) for number, cells in rows.items()]


def _utterance(table: Path, line: int, name: str, transcript: str = "") -> Utterance:
    if "\N{REPLACEMENT CHARACTER}" in name + transcript:
        raise BenchError(f"{table}:{line}: this line is not UTF-8. Save the file as UTF-8.")
    name = name.strip().replace("\\", "/")
    problem = None if name else "it names no file"
    return Utterance(_located(table.parent, name), " ".join(transcript.split()), line, problem)


def _located(folder: Path, name: str) -> Path:
    """Returns the file that a name means. It may lack its suffix, and macOS stores accents apart."""
    spellings = dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)])
    for inner, spelling, suffix in product(_FOLDERS, spellings, ("", *SOUND_SUFFIXES)):
        if os.path.isfile(file := folder / inner / f"{spelling}{suffix}"):
            return file
    return folder / name


def _once_each(table: Path, rows: list[Utterance], note: Callable[[Notice], None]) -> list[Utterance]:
    kept: dict[object, Utterance] = {}
    repeats = []
    for row in rows:
        key = row.line if row.problem else os.path.normpath(row.file)
        first = kept.setdefault(key, row)
        if first.transcript != row.transcript:
            kept[key] = replace(
                first, problem=f"lines {first.line} and {row.line} give it different transcripts"
            )
        elif first is not row:
            repeats.append(row)
    if repeats:
        note(Warn.REPEATED_ROWS(path=table, line=repeats[0].line, rows=counted(len(repeats), "repeated row")))
    return list(kept.values())
