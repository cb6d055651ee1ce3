"""Names the columns of a table as Hugging Face's data sets do, and reads the values in its cells."""

import ast
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError, did_you_mean
from bench.frontends.base import Card

# In each list, the first name that a table has is used.
TEXTS = (
    "text",
    "sentence",
    "review",
    "content",
    "document",
    "body",
    "comment",
    "tweet",
    "message",
    "input",
    "comment_text",
)
PROMPTS = ("prompt", "prompts", "instruction")
WORDS = ("tokens", "words")
QUERIES = ("query", "question", "anchor")
PASSAGES = (
    "passage",
    "passages",
    "document",
    "documents",
    "doc",
    "docs",
    "answer",
    "response",
    "text",
    "sentence",
)
PAIRS = (
    ("text", "text_pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    *(("question", second) for second in ("sentence", "context", "passage")),
    *(("query", second) for second in ("passage", "document", "doc", "text")),
)
FILES = ("file_name", "filename", "file", "image", "path", "image_path")
SOUNDS = (
    "audio",
    "audio_file",
    "audio_filepath",
    "audio_path",
    "filepath",
    "file_path",
    "wav",
    "wav_filename",
)
TRANSCRIPTS = (
    "transcription",
    "transcriptions",
    "transcript",
    "transcripts",
    "text",
    "sentence",
    "normalized_text",
)
LABELS = (
    "label",
    "labels",
    "class",
    "target",
    "sentiment",
    "category",
    "intent",
    "gold_label",
    "y",
    "label_id",
    "class_id",
)
TAGS = ("ner_tags", "tags", "ner", "labels", "label", "pos_tags", "upos", "chunk_tags")
ANSWERS = ("answers", "answer", "answer_text")
GRADES = ("label", "labels", "relevance", "score", "scores", "grade", "is_selected")
ALL_LABELS = (*LABELS, *TAGS, *ANSWERS, *GRADES, "positive", "negative")
KNOWN = {
    *TEXTS,
    *PROMPTS,
    *WORDS,
    *QUERIES,
    *PASSAGES,
    *FILES,
    *SOUNDS,
    *TRANSCRIPTS,
    *ALL_LABELS,
    *(name for pair in PAIRS for name in pair),
}
_ROW_NUMBER = re.compile(
    r"|#|n|nr|no\.?|num|number|row|line|key|item|unnamed.*|.*(id|idx|index|_no|number)_*\d*_*"
)
_TRUTHS = {"false": 0, "true": 1}
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_LIST = rf"""\[(?:{_QUOTED}|[^\]'"])*\]"""
_TEXTS_LIST = rf"\[(?:{_QUOTED}|[\s,])*\]"
ONE_VALUE = "(?!)"  # a separator that never matches
_WHOLE = re.compile(r"""["']?([-+]?\d{1,9})(?:\.0+)?["']?""")


@dataclass(frozen=True)
class Row:
    line: int
    cells: Mapping[str, Any]  # by the column's name; a cell of a JSON file may hold a list or a table

    def text(self, name: str) -> str:
        value = self.cells.get(name)
        return "" if value is None else str(value)

    def listed(self, name: str, separator: str = r"\s+") -> list[str]:
        """Returns a cell's list. A CSV file has it as Python or numpy prints it, or between separators."""
        value = self.cells.get(name)
        if isinstance(value, list):
            return ["" if part is None else str(part) for part in value]
        text = self.text(name).strip()
        # A text such as [deleted] is no list of texts.
        if re.fullmatch(_TEXTS_LIST if separator == ONE_VALUE else _LIST, text):
            return _parts_of(text)
        return [part.strip() for part in re.split(separator, text) if part.strip()]

    def inner(self, name: str, key: str) -> list[str] | None:
        """Returns the list under `key` in a cell such as {"text": [...]}, or None if there is none."""
        value = self.cells.get(name)
        if isinstance(value, dict) and key in value:
            return Row(self.line, value).listed(key, ONE_VALUE)
        parts = value if isinstance(value, list) else []
        if parts and all(isinstance(part, dict) and key in part for part in parts):
            return [str(part[key]) for part in parts]
        printed = re.fullmatch(rf"""(?s)\{{.*?['"]{key}['"]: *(?:array\()?({_LIST}).*\}}""", self.text(name))
        return _parts_of(printed[1]) if printed else None

    def is_a_list(self, name: str) -> bool:
        value = self.cells.get(name)
        return isinstance(value, list) or bool(isinstance(value, str) and re.fullmatch(_LIST, value))


@dataclass(frozen=True)
class DataTable:
    path: Path
    names: list[str]
    rows: list[Row]

    def column(self, names: Collection[str]) -> str | None:
        return next((name for name in names if name in self.names), None)

    def pair(self) -> tuple[str, str] | None:
        return next((pair for pair in PAIRS if set(pair) <= set(self.names)), None)

    def others(self, taken: Collection[str | None]) -> list[str]:
        """Returns the remaining columns, except those that only number the rows."""
        return [name for name in self.names if name not in taken and not _ROW_NUMBER.fullmatch(name)]

    def texts(self) -> tuple[str, ...]:
        """Returns the column of texts, or the two columns of a pair."""
        if pair := self.pair():
            return pair
        if name := self.column((*TEXTS, *WORDS)):
            return (name,)
        others = self.others([self.column(LABELS)])
        if len(others) != 1:
            raise self.lacks("texts", "text and label")
        return (others[0],)

    def lacks(self, what: str, wanted: str) -> BenchError:
        found = ", ".join(name[:40] or "one without a name" for name in self.names[:12])
        return BenchError(
            f"{self.path}: its {what} cannot be found among its columns ({found}). "
            f"Give it the columns {wanted}."
        )


class Classes:
    """Reads labels, each of which is a class's number or its name in any letter case."""

    def __init__(self, card: Card, count: int) -> None:
        self.count, self._numbers, self._names = count, card.classes, [names[0] for names in card.labels]

    def number(self, label: str, path: Path, line: int) -> int:
        number = class_number(label, self._numbers)
        if number is None or not 0 <= number < self.count:
            names = f", or their names: {', '.join(self._names[:12])}" if self._names else ""
            raise BenchError(
                f'{path}:{line}: "{label[:80]}" is not one of the net\'s classes.'
                f"{did_you_mean(label.lower(), self._numbers)} Give 0 to {self.count - 1}{names}."
            )
        return number


def class_number(label: str, classes: Mapping[str, int]) -> int | None:
    word = label.strip().lower()
    with suppress(ValueError):  # spreadsheets and np.savetxt write 1 as 1.0 or 1e+00
        word = f"{float(word):.9g}" if word not in classes else word
    return classes.get(word, _TRUTHS.get(word, whole_number(word)))


def name_of(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def _parts_of(printed: str) -> list[str]:
    parts = re.findall(rf"""{_QUOTED}|[^\s,'"]+""", printed[1:-1])
    for index, part in enumerate(parts):
        with suppress(SyntaxError, ValueError):  # an escape that Python lacks stays as it is
            parts[index] = ast.literal_eval(part) if part[0] in "'\"" else part
    return parts


def whole_number(text: str) -> int | None:
    found = _WHOLE.fullmatch(text)
    return int(found[1]) if found else None
