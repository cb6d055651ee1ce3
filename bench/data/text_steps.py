"""Plans the steps from texts to a network's inputs, and holds them to the network's own tokenizer."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bench.agent.steps import tokens
from bench.agent.steps.items import Unreadable
from bench.core.errors import BenchError
from bench.data.passes import in_passes, lengths_of
from bench.data.sets import WorkloadLike
from bench.data.steps import Step, StepPlan, made_once, on_batch, on_each, with_other_inputs
from bench.frontends.tokenizing import DEFINITION, Tokens

if TYPE_CHECKING:
    from bench.data.texts import Padder

TOKENIZE = "tokenize"
# Tokenizers differ in what they do with letter case, accents, spaces, their own marks and long texts.
PROBES = ("A Café's  price: 3.50€!", " 東京 [SEP] </s>\tend\n", "Ünder " + "a longer text, " * 40)


class TextSteps:
    """The steps for one network. Each method takes some real items, on which it checks them."""

    def __init__(self, padder: "Padder", workload: WorkloadLike) -> None:
        self._padder, self._workload, self._tokenizer = padder, workload, padder.tokenizer
        self._library = self._tokenizer.library
        self._file = definition_in(padder.fitted_tokenizer.files, workload.name, self._library)
        self._least, most = lengths_of(workload, padder.length)
        self._length = min(most, self._tokenizer.longest)
        self._has_types = bool(self._tokenizer.tokens("a", "b").types.any())
        self._loading: dict[str, Any] = {"splits_marks": bool(self._library.split_special_tokens)}

    def for_texts(self, samples: Iterable[Sequence[str]] = ()) -> StepPlan:
        """Each item is a text or a pair, which is cut to fit one row."""
        steps = [
            on_each(TOKENIZE, tokens.read_texts),
            self._cutting(on_batch, tokens.tokenize, samples),
            on_batch(TOKENIZE, tokens.pad_tokens, **self._padder.settings(self._least)),
        ]
        if mask := self._padder.parts.get("mask"):
            steps.append(on_batch(TOKENIZE, tokens.note_mask, name=mask))
        plan = StepPlan("text", steps, files={DEFINITION: self._file})
        summary, fed = self._workload.summary(), list(self._padder.parts.values())
        return with_other_inputs(plan, summary.inputs, fed, lambda: self._workload.inputs(summary.batch))

    def for_passages(self, samples: Iterable[Sequence[str]] = ()) -> StepPlan:
        """Each item is a query and its passages, which have a row each. `samples` are pairs."""
        read = on_each(TOKENIZE, tokens.read_texts, least=2, most=None)
        return self._in_passes(read, self._cutting(on_each, tokens.tokenize_passages, samples))

    def for_windows(self, count: int, overlap: int, samples: Iterable[Sequence[str]] = ()) -> StepPlan:
        """Each item has `count` texts, of which the last takes as many rows as it needs."""
        settings = {
            "length": self._length,
            "overlap": overlap,
            "has_types": self._has_types,
            "cuts": self._library.truncation_side,
            "is_reversed": self._library.padding_side == "left",
        }
        loaded = tokens.load_tokenizer(self._file, **self._loading)
        for texts in [*(("a", probe)[-count:] for probe in PROBES), *samples]:
            try:
                ours = tokens.tokenize_windows(list(texts), {}, loaded, **settings)
            except Unreadable:  # the data set leaves such an item out
                continue
            self._require_same(ours, self._tokenizer.windows(*texts, length=self._length, overlap=overlap))
        tokenizer = made_once(tokens.load_tokenizer, DEFINITION, **self._loading)
        step = on_each(TOKENIZE, tokens.tokenize_windows, tokenizer=tokenizer, **settings)
        read = on_each(TOKENIZE, tokens.read_texts, least=count, most=count)
        return self._in_passes(read, step.needing("tokenizers"))

    def _cutting(
        self, make: Callable[..., Step], function: Callable[..., Any], samples: Iterable[Sequence[str]]
    ) -> Step:
        loading = {"length": self._length, "cuts": self._library.truncation_side, **self._loading}
        settings: dict[str, Any] = {"prompt": self._tokenizer.prompt, "has_types": self._has_types}
        items = [*([probe] for probe in PROBES), list(PROBES[:2]), list(PROBES[1:]), *map(list, samples)]
        self._require_same(
            tokens.tokenize(items, tokens.load_tokenizer(self._file, **loading), **settings),
            [self._tokenizer.tokens(*texts, length=self._length) for texts in items],
        )
        tokenizer = made_once(tokens.load_tokenizer, DEFINITION, **loading)
        return make(TOKENIZE, function, tokenizer=tokenizer, **settings).needing("tokenizers")

    def _in_passes(self, *steps: Step) -> StepPlan:
        pad = on_batch(TOKENIZE, tokens.pad_token_passes, **self._padder.settings(self._least))
        plan = StepPlan("text", steps, files={DEFINITION: self._file})
        return in_passes(plan, pad, self._workload, list(self._padder.parts.values()))

    def _require_same(self, ours: Sequence[tokens.TokenRow], theirs: Sequence[Tokens]) -> None:
        if len(ours) != len(theirs) or not all(map(_are_same, ours, theirs)):
            raise other_tokens(self._workload.name, self._library)


def _are_same(ours: tokens.TokenRow, theirs: Tokens) -> bool:
    if not np.array_equal(ours["ids"], theirs.ids) or np.any(ours["types"] != theirs.types):
        return False
    return theirs.spans is None or np.array_equal(ours["spans"], theirs.spans)


def other_tokens(name: str, library: Any) -> BenchError:
    return BenchError(
        f"{name}: its {type(library).__name__} gives other tokens than its {DEFINITION} alone, "
        "as with a chat template, so a device cannot tokenise for it."
    )


def definition_in(files: dict[str, bytes], name: str, library: Any) -> bytes:
    if DEFINITION not in files:
        raise BenchError(
            f"{name}: its {type(library).__name__} has no {DEFINITION}, which a device needs to tokenise. "
            "Save a fast tokenizer beside the model."
        )
    return files[DEFINITION]
