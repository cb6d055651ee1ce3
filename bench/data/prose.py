"""Reads what a language model is scored on: a running text, or a table of prompts."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.files import MIB, read_text
from bench.data.columns import PROMPTS, QUERIES, TEXTS
from bench.data.items import Item
from bench.data.sets import ItemSet, WorkloadLike
from bench.data.tables import SUFFIXES, read_table
from bench.data.texts import as_item

MAX_TEXT_BYTES = 16 * MIB
_TEXT_SUFFIXES = (".txt", ".md")


class PromptSet(ItemSet):
    """The prompts from which a pipeline generates."""

    def __init__(self, path: Path, workload: WorkloadLike, texts: Sequence[str]) -> None:
        super().__init__(path, workload)
        self.texts, self.items = texts, [Item(f"prompt {number}") for number in range(len(texts))]

    def encoded(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, bytes]]:
        return ((place, as_item([self.texts[place]])) for place in places)


def is_a_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and path.suffix.lower() not in _TEXT_SUFFIXES


def read_prose(path: Path) -> str:
    """Returns the text of a file, or that of a folder's .txt and .md files in the order of their names."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix.lower() in _TEXT_SUFFIXES)
        if sum(file.stat().st_size for file in files) > MAX_TEXT_BYTES:
            raise BenchError(f"{path}: its texts pass the limit of {MAX_TEXT_BYTES // MIB} MiB. Give fewer.")
    texts = [_text_in(file) for file in files]
    if not any(texts):
        raise BenchError(
            f"{path}: it has no text. Give a text file, a folder of .txt files or a table of prompts."
        )
    return "\n\n".join(filter(None, texts))


def _text_in(file: Path) -> str:
    text = read_text(file, "text", MAX_TEXT_BYTES)
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise BenchError(f"{file}: it is not text in UTF-8. Give a text, saved as UTF-8.")
    return text.strip()


def read_prompts(path: Path) -> list[str]:
    table = read_table(path, {}, has_labels=False)
    others = table.others(())
    column = table.column((*PROMPTS, *TEXTS, *QUERIES)) or (others[0] if len(others) == 1 else None)
    if not column:
        raise BenchError(f'{path}: its columns are {", ".join(table.names)}. Name the one to read "prompt".')
    prompts = [row.text(column) for row in table.rows if row.text(column).strip()]
    if not prompts:
        raise BenchError(f'{path}: its column "{column}" is empty. Give a prompt in each row.')
    return prompts
