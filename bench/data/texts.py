"""Feeds a table of texts to a network, as rows of tokens."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BenchError
from bench.core.sizes import SEQUENCE
from bench.data import columns
from bench.data.columns import DataTable
from bench.data.items import NO_LABEL, Item
from bench.data.padding import Padder, takes_texts
from bench.data.sets import ItemSet, Tensors, WorkloadLike, digest_of
from bench.data.tables import SUFFIXES, read_table
from bench.frontends.tokenizing import Tokens

_LONGEST = 512  # of the lengths that are chosen to suit the data
_LENGTH_STEP = 32


@dataclass(frozen=True)
class Example:
    line: int
    texts: tuple[str, ...]
    label: Any = NO_LABEL  # in the form that its task reads; None if it is missing


def are_texts_for(workload: WorkloadLike, path: Path) -> bool:
    has_a_tokenizer = workload.card.tokenizer is not None
    return has_a_tokenizer and path.suffix.lower() in SUFFIXES and takes_texts(workload.summary())


def table_for(workload: WorkloadLike, path: Path) -> DataTable | None:
    """Returns the table at `path`, or None if it is none that this network could take."""
    return (
        read_table(path, workload.card.classes, has_labels=False) if are_texts_for(workload, path) else None
    )


def examples_in(table: DataTable, labels: Sequence[Any] | None = None) -> list[Example]:
    """Returns the text or pair in each row. Words that come as a list are joined."""
    names = table.texts()
    found = []
    for row, label in zip(table.rows, labels or [NO_LABEL] * len(table.rows), strict=True):
        if names[0] in columns.WORDS:
            found.append(Example(row.line, (" ".join(row.listed(names[0])),), label))
        elif any(isinstance(row.cells.get(name), list | dict) for name in names):
            raise BenchError(
                f"{table.path}:{row.line}: its text is a list. Give one text, or choose another --task."
            )
        else:
            found.append(Example(row.line, tuple(map(row.text, names)), label))
    return found


class Texts(ItemSet):
    """Each item is one row of tokens. A subclass may give an item several, which then share its place."""

    def __init__(self, path: Path, workload: WorkloadLike, examples: Sequence[Example] | None = None) -> None:
        """Without `examples`, it reads the texts of the table at `path` and leaves any labels unread."""
        super().__init__(path, workload)
        self.padder = Padder(workload)
        self.unread_labels, is_labelled = None, examples is not None
        if examples is None:
            table = read_table(path, workload.card.classes, has_labels=False)
            examples, read = examples_in(table), table.texts()
            self.unread_labels = table.column([n for n in columns.ALL_LABELS if n not in read])
        self.examples = examples
        self.items = [self._item(example) for example in examples]
        if all(item.problem for item in self.items):
            raise BenchError(
                f"{path}: no row can be used. The first is {self.items[0].name}: {self.items[0].problem}."
            )
        self._cut: dict[tuple[str, ...], int] = {}  # the full length of each text that was too long
        if is_labelled:
            self.padder.require_every_input()

    def texts_of(self, place: int) -> list[tuple[str, ...]]:
        """Returns each text, or pair of texts, that the network reads for an item."""
        return [self.examples[place].texts]

    def rows_of(self, place: int) -> list[Tokens]:
        return list(map(self._cut_to_fit, self.texts_of(place)))

    def _cut_to_fit(self, texts: tuple[str, ...]) -> Tokens:
        tokens = self.padder.tokenizer.tokens(*texts, length=self.padder.length)
        if len(tokens.ids) == self.padder.length:
            whole = len(self.padder.tokenizer.tokens(*texts).ids)
            if whole > len(tokens.ids):
                self._cut[texts] = whole
        return tokens

    def sizes(self, most: int = _LONGEST) -> dict[str, int]:
        """Returns a longer sequence if some text needs it, up to `most` and to what the tokenizer allows."""
        texts = (own for place in range(len(self.items)) for own in self.texts_of(place))
        longest = max(len(self.padder.tokenizer.tokens(*own).ids) for own in texts)
        needed = math.ceil(longest / _LENGTH_STEP) * _LENGTH_STEP
        allowed = self.padder.tokenizer.longest
        length = min(needed, most, allowed)
        return {SEQUENCE: length} if length > self.padder.length and allowed < 10**9 else {}

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        for place in places:
            if problem := self.items[place].problem:
                skipped[place] = problem
                continue
            for tokens in self.rows_of(place):
                if (token := tokens.ids.max(initial=0)) > self.padder.last_token:
                    raise BenchError(
                        f"{self.path}:{self.items[place].line}: the token {token} is past the net's last, "
                        f"{self.padder.last_token}. Give --preprocess the net's own tokenizer."
                    )
                yield place, self.padder.tensors(tokens)

    @cached_property
    def contents(self) -> list[str]:
        texts = (repr(tuple(map(str.strip, example.texts))).encode() for example in self.examples)
        return [
            f"{digest_of(np.frombuffer(text, np.uint8))} {NO_LABEL if item.problem else example.label}"
            for text, item, example in zip(texts, self.items, self.examples, strict=True)
        ]

    def reading_warnings(self) -> Iterator[str]:
        if self.padder.side.warning:
            yield self.padder.side.warning
        if self._cut:
            yield (
                f"{len(self._cut):,} of the texts were cut to {self.padder.length} tokens. The longest has "
                f"{max(self._cut.values()):,}, and --dim sequence=N sets the length."
            )

    def problem_of(self, example: Example) -> str | None:
        if not all(map(str.strip, example.texts)):
            return "it has no text"
        return "it has no label" if example.label is None else None

    def _item(self, example: Example) -> Item:
        label = example.label if isinstance(example.label, int) else NO_LABEL
        several = example.label if isinstance(example.label, tuple) else ()
        problem = self.problem_of(example)
        return Item(f"line {example.line}", label, example.line, problem=problem, labels=several)
