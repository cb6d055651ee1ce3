"""Turns a file of texts into a network's tokens."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from bench.core.errors import BenchError, did_you_mean
from bench.core.fills import Span
from bench.core.net import Summary
from bench.data.items import NO_LABEL, Item
from bench.data.rows import whole_number
from bench.data.sets import ItemSet, Net, Tensors, digest_of
from bench.data.tables import Entry, read_entries
from bench.frontends.tokenizing import Encoder

# The part of an encoded text that each input takes, by the input's name. The first match counts.
_PARTS = {"decoder|position": None, "mask": "mask", "type|segment": "types", "": "ids"}
_TRUTHS = {"false": 0, "true": 1}


def takes_texts(summary: Summary) -> bool:
    specs = summary.inputs.values()
    return all(len(spec.shape) == 2 for spec in specs) and any(np.dtype(s.dtype).kind == "i" for s in specs)


class Texts(ItemSet):
    def __init__(self, path: Path, workload: Net, classes: int | None = None) -> None:
        """Labels are read only if `classes` is given."""
        super().__init__(path, workload)
        if not takes_texts(workload.summary()):
            raise BenchError(f"{workload.name}: its inputs are not rows of tokens. Choose another --task.")
        if not workload.card.tokenizer:
            raise BenchError(
                f"{workload.name}: it has no tokenizer. Give --preprocess its tokenizer.json, or hf:REPO."
            )
        self._parts = {name: part for name in self._inputs if (part := _part_for(name))}
        self._tokens = next(spec for name, spec in self._inputs.items() if self._parts.get(name) == "ids")
        self._length = self._tokens.batch_first().shape[1]
        self._encoder = Encoder(workload.card.tokenizer(), self._length)
        if self._length < self._encoder.shortest:
            raise BenchError(
                f"{workload.name}: {self._length} tokens hold no text. Give a larger --dim sequence."
            )
        self._classes = workload.card.classes
        self._entries = read_entries(path, (lambda cell: self._number(cell) is not None) if classes else None)
        self.items = [self._item(entry, classes) for entry in self._entries]
        if all(item.problem for item in self.items):
            raise BenchError(
                f"{path}: no row can be used. The first is {self.items[0].name}: {self.items[0].problem}."
            )
        self._cut: dict[int, int] = {}  # the full length of each text that was too long

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        for place in places:
            if problem := self.items[place].problem:
                skipped[place] = problem
                continue
            encoded = self._encoder.encode(*self._entries[place].texts)
            if (
                isinstance(fill := self._tokens.fill, Span)
                and fill.is_whole
                and encoded.ids.max() > fill.high
            ):
                raise BenchError(
                    f"{self.path}:{self.items[place].line}: the token {encoded.ids.max()} is past the "
                    f"net's last, {fill.high}. Give --preprocess the net's own tokenizer."
                )
            if encoded.full_length > self._length:
                self._cut[place] = encoded.full_length
            yield (
                place,
                {n: getattr(encoded, part).astype(self._inputs[n].dtype) for n, part in self._parts.items()},
            )

    @cached_property
    def contents(self) -> list[str]:
        texts = (np.frombuffer(repr(entry.texts).encode(), np.uint8) for entry in self._entries)
        return [f"{digest_of(text)} {item.label}" for text, item in zip(texts, self.items, strict=True)]

    def reading_warnings(self) -> Iterator[str]:
        if self._cut:
            yield (
                f"{len(self._cut):,} of the texts were cut to {self._length} tokens. The longest has "
                f"{max(self._cut.values()):,}, and --dim sequence=N sets the length."
            )

    def _number(self, label: str) -> int | None:
        word = label.strip().lower()
        with suppress(ValueError):  # spreadsheets and np.savetxt write 1 as 1.0 or 1e+00
            word = f"{float(word):.9g}" if word not in self._classes else word
        return self._classes.get(word, _TRUTHS.get(word, whole_number(word)))

    def _item(self, entry: Entry, classes: int | None) -> Item:
        name = f"line {entry.line}"
        if not all(entry.texts) or (classes and not entry.label):
            return Item(
                name, NO_LABEL, entry.line, problem=f"it has no {'label' if all(entry.texts) else 'text'}"
            )
        if not classes:
            return Item(name, NO_LABEL, entry.line)
        label = entry.label or ""
        if (number := self._number(label)) is None or not 0 <= number < classes:
            names = ", ".join(names[0] for names in self.workload.card.labels[:8])
            raise BenchError(
                f'{self.path}:{entry.line}: "{label[:80]}" is not one of the net\'s classes.'
                f"{did_you_mean(label.lower(), self._classes)} Give 0 to {classes - 1}"
                f"{f', or their names: {names}' * bool(names)}."
            )
        return Item(name, number, entry.line)


def _part_for(name: str) -> str | None:
    return next(part for pattern, part in _PARTS.items() if re.search(pattern, name.lower()))
