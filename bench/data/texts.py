"""Feeds a table of texts to a network, as rows of tokens."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np

from bench.core.errors import BenchError
from bench.core.sizes import SEQUENCE
from bench.data import columns
from bench.data.columns import Table
from bench.data.items import NO_LABEL, Item
from bench.data.padding import Padder, TextNet, takes_texts
from bench.data.sets import Batch, ItemSet, Tensors, digest_of, in_batches
from bench.data.tables import SUFFIXES, read_table
from bench.frontends.tokenizing import Tokens

_LONGEST = 512  # of the lengths that are chosen to suit the data
_LENGTH_STEP = 32


@dataclass(frozen=True)
class Example:
    line: int
    texts: tuple[str, ...]
    label: Any = NO_LABEL  # in the form that its task reads; None if it is missing


def table_for(workload: TextNet, path: Path) -> Table | None:
    """Returns the table at `path`, or None if it is none that this network could take."""
    if path.suffix.lower() in SUFFIXES and workload.card.tokenizer and takes_texts(workload.summary()):
        return read_table(path, workload.card.classes, has_labels=False)
    return None


def examples_in(table: Table, labels: Sequence[Any] | None = None) -> list[Example]:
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

    def __init__(self, path: Path, workload: TextNet, examples: Sequence[Example] | None = None) -> None:
        """Without `examples`, it reads the texts of the table at `path` and leaves any labels unread."""
        super().__init__(path, workload)
        self.padder = Padder(workload)
        self.unread_labels = None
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

    def require_every_input(self) -> None:
        """Made-up values in one input, or positions that padding has moved, would spoil a score."""
        if unfed := self.padder.unfed:
            raise BenchError(
                f'{self.workload.name}: no tokenizer makes its input "{unfed[0]}". Give --input if it is the '
                "same for every text, or export the net without it."
            )
        if self.padder.may_move_the_text:
            raise BenchError(
                f"{self.workload.name}: it reads its last position, and padding on the left may change its "
                "answers. Export it with position_ids, or with a padding token. If its positions are "
                'relative, set "padding_side" to "left" in its tokenizer_config.json.'
            )

    def rows_of(self, place: int) -> list[Tokens]:
        return [self.cut_to_fit(*self.examples[place].texts)]

    def cut_to_fit(self, *texts: str) -> Tokens:
        tokens = self.padder.tokenizer.tokens(*texts, length=self.padder.length)
        if len(tokens.ids) == self.padder.length:
            whole = len(self.padder.tokenizer.tokens(*texts).ids)
            if whole > len(tokens.ids):
                self._cut[texts] = whole
        return tokens

    def whole_lengths(self) -> Iterator[int]:
        return (len(self.padder.tokenizer.tokens(*example.texts).ids) for example in self.examples)

    def sizes(self, most: int = _LONGEST) -> dict[str, int]:
        """Returns a longer sequence if some text needs it, up to `most` and to what the tokenizer allows."""
        needed = -(-max(self.whole_lengths()) // _LENGTH_STEP) * _LENGTH_STEP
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

    def batches(
        self, size: int, skipped: dict[int, str], start: int = 0, without: Collection[str] = ()
    ) -> Iterator[Batch]:
        """Leaves out an item whole if any of its rows is in `without`."""
        items = (
            list(rows) for _, rows in groupby(self.read(skipped, self.places[start:]), lambda row: row[0])
        )
        kept = (
            rows
            for rows in items
            if not (without and any(digest_of(*row.values()) in without for _, row in rows))
        )
        return in_batches(chain.from_iterable(kept), size)

    @cached_property
    def contents(self) -> list[str]:
        texts = (repr(tuple(map(str.strip, example.texts))).encode() for example in self.examples)
        return [
            f"{digest_of(np.frombuffer(text, np.uint8))} {NO_LABEL if item.problem else example.label}"
            for text, item, example in zip(texts, self.items, self.examples, strict=True)
        ]

    def sha256_of(self, places: Iterable[int]) -> str:
        return super().sha256_of(set(places))

    def reading_warnings(self) -> Iterator[str]:
        if self.padder.warning:
            yield self.padder.warning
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
        return Item(
            f"line {example.line}", label, example.line, problem=self.problem_of(example), labels=several
        )
