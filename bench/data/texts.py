"""Feeds a table of texts to a network, as rows of tokens."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bench.agent.steps.tokens import pad_tokens, token_places
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.net import Span, Summary
from bench.core.notices import Notice, Warn
from bench.core.sizes import SEQUENCE
from bench.data import columns
from bench.data.columns import DataTable
from bench.data.items import NO_LABEL, Item
from bench.data.sets import ItemSet, Padded, Tensors, WorkloadLike, digest_of, spread
from bench.data.steps import StepPlan
from bench.data.tables import SUFFIXES, read_table
from bench.data.text_steps import TextSteps
from bench.frontends.base import Frontend, Infer
from bench.frontends.onnx.probe import Probe, ProbeError
from bench.frontends.tokenizing import Tokenizer, Tokens

# What each input takes, by its name. The first match counts, and None is an input that no tokenizer makes.
_PARTS = {
    "decoder|global|head|special|cache": None,
    "position": "positions",
    "mask": "mask",
    "type|segment": "types",
    "": "ids",
}
_UNCHANGED = 1e-3  # relative to the largest output
_SAMPLE = "A short text, which leaves room for padding."
_LONGEST = 512  # of the lengths that are chosen to suit the data
_LENGTH_STEP = 32
_CHECKED_ITEMS = 32  # on which a device's steps are held to the tokenizer


class PaddingSide(NamedTuple):
    is_left: bool
    warning: Notice | None = None


# Trying takes a few inferences, and every cell of a network needs the answer.
_sides: WeakKeyDictionary[Frontend, tuple[Tokenizer, PaddingSide]] = WeakKeyDictionary()


def takes_texts(summary: Summary) -> bool:
    specs = summary.inputs.values()
    return all(len(spec.shape) == 2 for spec in specs) and any(np.dtype(s.dtype).kind == "i" for s in specs)


class Padder:
    """Turns tokens into the inputs of one network."""

    def __init__(self, workload: WorkloadLike) -> None:
        self._workload, self._inputs = workload, workload.summary().inputs
        self.parts = _parts_of(workload.summary())
        if not takes_texts(workload.summary()) or "ids" not in self.parts:
            raise BenchError(f"{workload.name}: its inputs are not rows of tokens. Choose another --task.")
        if not workload.card.tokenizer:
            raise BenchError(
                f"{workload.name}: it has no tokenizer. Give --preprocess its tokenizer.json, or hf:REPO."
            )
        self.tokenizer = workload.card.tokenizer()
        spec = self._inputs[self.parts["ids"]]
        self.length = spec.batch_first().shape[1]
        self.last_token = spec.fill.high if isinstance(spec.fill, Span) and spec.fill.is_whole else np.inf
        if self.length <= self.tokenizer.library.num_special_tokens_to_add(True):
            raise BenchError(
                f"{workload.name}: {self.length} tokens hold no text. Give a larger --dim sequence."
            )

    def require_every_input(self) -> None:
        """Made-up values in one input, or positions that padding has moved, would spoil a score."""
        for name in self._inputs:
            if name not in (*self.parts.values(), *self._workload.given):
                raise BenchError(
                    f'{self._workload.name}: no tokenizer makes its input "{name}". Give --input if it is '
                    "the same for every text, or export the net without it."
                )
        if self.side.is_left and not self.tokenizer.pads_on_the_left and "positions" not in self.parts:
            raise BenchError(
                f"{self._workload.name}: it reads its last position, and padding on the left may change its "
                "answers. Export it with position_ids, or with a padding token. If its positions are "
                'relative, set "padding_side" to "left" in its tokenizer_config.json.'
            )

    def tensors(self, tokens: Tokens) -> Tensors:
        return self._tensors(tokens, self.side.is_left, self.tokenizer.padding)

    def place_of(self, tokens: Tokens) -> slice:
        """Returns where the tokens are in their row."""
        return token_places(len(tokens.ids), self.length, self.side.is_left)

    def settings(self, least: int) -> dict[str, Any]:
        """Returns the arguments with which `pad_tokens` pads for this network."""
        return self._settings(least, self.side.is_left, self.tokenizer.padding)

    @property
    def fitted_tokenizer(self) -> Tokenizer:
        return replace(self.tokenizer, pads_on_the_left=self.side.is_left)

    @cached_property
    def side(self) -> PaddingSide:
        frontend = self._workload.frontend
        if frontend not in _sides or _sides[frontend][0] is not self.tokenizer:
            _sides[frontend] = self.tokenizer, self._tried_side()
        return _sides[frontend][1]

    def _tried_side(self) -> PaddingSide:
        """A tokenizer's own side may shift the text, so the network is tried with both."""
        usual, frontend = self.tokenizer.pads_on_the_left, self._workload.frontend
        if "mask" not in self.parts:
            return PaddingSide(usual)
        try:
            judge = frontend.reference(None)
            if not callable(judge) and not self._workload.has_graph:
                return PaddingSide(usual)
            infer = judge if callable(judge) else Probe(frontend.graph(None)).run
            if self._ignores_padding(infer, is_left=False):
                return PaddingSide(False)
            reads_the_end = self._ignores_padding(infer, is_left=True)
        except (BenchError, ProbeError):  # only its device can run it
            return PaddingSide(usual)
        if not reads_the_end:
            return PaddingSide(usual, Warn.PADDING_MATTERS(length=self.length))
        keeps_positions = usual or "positions" in self.parts
        return PaddingSide(True, None if keeps_positions else Warn.PADDING_MAY_MOVE_THE_TEXT())

    def _ignores_padding(self, infer: Infer, is_left: bool) -> bool:
        """An encoder ignores what is under the mask. A decoder ignores the mask after the end of the text."""
        found = self.tokenizer.tokens(_SAMPLE, length=max(self.length // 2, 3))
        tokens = Tokens(found.ids[: self.length - 1], found.types[: self.length - 1])
        if tokens.ids.max(initial=self.tokenizer.padding) > self.last_token:
            raise BenchError("The tokenizer is another net's.")
        padding, mask = self.tokenizer.padding, self.parts["mask"]
        other = next(token for token in (*tokens.ids[1:-1], 0, 1) if token != padding)
        usual = self._tensors(tokens, is_left, padding)
        changes = [self._tensors(tokens, is_left, other), usual | {mask: np.ones_like(usual[mask])}]
        place = token_places(len(tokens.ids), self.length, is_left)
        before = self._outputs(infer, usual, place)
        return any(_are_equal(before, self._outputs(infer, changed, place)) for changed in changes)

    def _outputs(self, infer: Infer, row: Tensors, place: slice) -> list[Array]:
        """Returns the outputs for one text, without those that belong to its padding."""
        batch = self._workload.summary().batch
        rows = {name: np.stack([row[name]] * batch, self._inputs[name].batch_axis or 0) for name in row}
        outputs = infer(self._workload.inputs(batch) | rows).values()
        return [values[:, place] if values.shape[1:2] == (self.length,) else values for values in outputs]

    def _tensors(self, tokens: Tokens, is_left: bool, padding: int) -> Tensors:
        padded = pad_tokens([vars(tokens)], **self._settings(self.length, is_left, padding))
        return {name: rows[0] for name, rows in padded.items()}

    def _settings(self, least: int, is_left: bool, padding: int) -> dict[str, Any]:
        return {
            "inputs": {name: (part, self._inputs[name].dtype) for part, name in self.parts.items()},
            "least": least,
            "padding": padding,
            "is_left": is_left,
            "first_position": self.tokenizer.first_position,
        }


def text_steps(workload: WorkloadLike) -> TextSteps:
    return TextSteps(Padder(workload), workload)


def as_item(texts: Sequence[str]) -> bytes:
    return json.dumps(texts, ensure_ascii=False).encode(errors="backslashreplace")


def _parts_of(summary: Summary) -> Mapping[str, str]:
    """Returns the input that takes each part of a tokenized text. The library's own name wins."""
    parts: dict[str, str] = {}
    usual = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
    for name in sorted(summary.inputs, key=lambda name: name not in usual):
        if part := next(part for pattern, part in _PARTS.items() if re.search(pattern, name.lower())):
            parts.setdefault(part, name)
    order = list(summary.inputs)
    return dict(sorted(parts.items(), key=lambda pair: order.index(pair[1])))


def _are_equal(first: list[Array], second: list[Array]) -> bool:
    return all(
        np.allclose(a, b, 0, _UNCHANGED * np.abs(a[np.isfinite(a)], dtype=float).max(initial=0))
        for a, b in zip(first, second, strict=True)
    )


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

    has_own_sizes = True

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
                tensors = self.padder.tensors(tokens)
                yield place, Padded(tensors, dict.fromkeys(tensors, tokens.ids.shape))

    @property
    def minds_padding(self) -> bool:
        return "mask" not in self.padder.parts or self.padder.side != PaddingSide(False)

    @property
    def pads_on_the_left(self) -> bool:
        return self.padder.side.is_left

    def steps(self) -> StepPlan:
        return text_steps(self.workload).for_texts(self.samples())

    def samples(self) -> list[tuple[str, ...]]:
        """Returns the text or pair in the first row of a few of the items."""
        usable = [place for place in self.places if not self.items[place].problem]
        return [self.texts_of(usable[n])[0] for n in spread(len(usable), min(len(usable), _CHECKED_ITEMS))]

    def encoded(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, bytes]]:
        for place in places:
            if problem := self.items[place].problem:
                skipped[place] = problem
            else:
                yield place, as_item(self.item_texts(place))

    def item_texts(self, place: int) -> tuple[str, ...]:
        """Returns the texts from which a pipeline starts."""
        return self.examples[place].texts

    @cached_property
    def contents(self) -> list[str]:
        texts = (repr(tuple(map(str.strip, example.texts))).encode() for example in self.examples)
        return [
            f"{digest_of(np.frombuffer(text, np.uint8))} {NO_LABEL if item.problem else example.label}"
            for text, item, example in zip(texts, self.items, self.examples, strict=True)
        ]

    def reading_warnings(self) -> Iterator[Notice]:
        if self.padder.side.warning and not self.workload.ranges:
            yield self.padder.side.warning
        elif self.padder.side.warning and self.still_padded:
            yield Warn.STILL_PADDED(count=len(self.still_padded))
        if self._cut:
            longest = max(self._cut.values())
            yield Warn.TEXTS_CUT(count=len(self._cut), length=self.padder.length, longest=longest)

    def problem_of(self, example: Example) -> str | None:
        if not all(map(str.strip, example.texts)):
            return "it has no text"
        return "it has no label" if example.label is None else None

    def _item(self, example: Example) -> Item:
        label = example.label if isinstance(example.label, int) else NO_LABEL
        several = example.label if isinstance(example.label, tuple) else ()
        problem = self.problem_of(example)
        return Item(f"line {example.line}", label, example.line, problem=problem, labels=several)
