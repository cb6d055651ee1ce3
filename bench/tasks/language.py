"""The tasks of a model that generates: predicting a running text, and answering a table of prompts."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TypeVar

import numpy as np

from bench.agent.steps.generating import prompt_row
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.homes import name_of_folder
from bench.core.notices import Notice, Warn
from bench.core.progress import Progress
from bench.core.sizes import NEW_TOKENS, PROMPT_TOKENS
from bench.data.prose import PromptSet, read_prompts, read_prose
from bench.data.sets import ItemSet
from bench.frontends.tokenizing import LOCK
from bench.inputs import OWN_TEXT
from bench.results.schema import DataScores, Metric
from bench.tasks.next_tokens import POSITION, DeviceDecoder, agreement_metrics, loss_metric, perplexity
from bench.workloads.workload import Workload

T = TypeVar("T")
_OWN_NAME = "bench's own text"
_MOST_PROMPTS = 256


@dataclass(frozen=True)
class SpeechWork:
    """What a decoder did to transcribe some sounds. The counts are summed over the rows of its batch."""

    audio_seconds: float
    prefills: int
    steps: int


@dataclass(frozen=True)
class Scored:
    scores: DataScores
    positions: Array = field(default_factory=lambda: np.zeros(0, POSITION))  # those that the check may judge
    warnings: Sequence[Notice] = ()
    fault: str | None = None  # why the engine fails on this data, apart from its logits
    speech_work: SpeechWork | None = None


class GenerationTask:
    """The base class of the tasks that score a decoder. They read and check their data when they are made."""

    name = ""
    sha256: str  # of the data
    dataset: ItemSet | None = None  # set if its items are files, of which some may be unreadable

    def __init__(self, workload: Workload, path: Path | None, limit: int | None) -> None:
        self.workload, self.path, self.limit = workload, path, limit

    def score(self, decoder: DeviceDecoder, progress: Progress) -> Scored:
        raise NotImplementedError

    def pipeline_items(self) -> ItemSet:
        """Returns the items from which --pipeline starts."""
        assert self.dataset
        return self.dataset

    def sampled(self, items: Sequence[T]) -> list[T]:
        """Returns as many of the items as --limit allows, spread evenly."""
        count = min(self.limit or len(items), len(items))
        return [items[index * len(items) // count] for index in range(count)]


class Tokenized:
    """Turns texts into tokens, and tokens into a prompt with the marks that the tokenizer puts around one."""

    def __init__(self, workload: Workload) -> None:
        self.library, self._workload = workload.generator.read_tokenizer(), workload
        plain, marked = self.tokens("a"), self.tokens("a", with_marks=True)
        start = next((n for n in range(len(marked)) if marked[n : n + len(plain)] == plain), 0)
        # A mark at the end tells a decoder that the text is over.
        self.before, self.after = (
            marked[:start],
            marked[start + len(plain) :] if workload.generator.has_encoder else [],
        )
        self.length = workload.options.dims[PROMPT_TOKENS]
        self.room = max(1, self.length - len(self.before) - len(self.after))

    def tokens(self, text: str, with_marks: bool = False) -> list[int]:
        with LOCK:
            tokens: list[int] = self.library(text, add_special_tokens=with_marks, verbose=False)["input_ids"]
        if max(tokens, default=0) >= self._workload.generator.vocabulary:
            raise BenchError(
                f"{self._workload.name}: its tokenizer has more tokens than the model. Save the two together."
            )
        return tokens

    def text(self, tokens: Sequence[int], with_marks: bool = True) -> str:
        with LOCK:
            return str(
                self.library.decode(
                    tokens, skip_special_tokens=not with_marks, clean_up_tokenization_spaces=False
                )
            )

    def row(self, tokens: Sequence[int]) -> list[int]:
        return prompt_row(tokens, self.before, self.after, self.length)


class RunningText(GenerationTask):
    """Predicts each token of a text once, in windows of one generation, each prompted by the text before."""

    name = "text-generation"

    def __init__(self, workload: Workload, path: Path | None, limit: int | None) -> None:
        super().__init__(workload, path, limit)
        self._text, self._words = read_prose(path or OWN_TEXT), Tokenized(workload)
        self.sha256 = _sha256_of(self._text, limit)
        self._tokens, self._length = self._words.tokens(self._text), workload.options.dims[NEW_TOKENS]
        if len(self._tokens) < 3:
            raise BenchError(f"{path}: it has fewer than 3 tokens. Give a longer text.")

    def timed_rows(self, count: int) -> tuple[Array, Array]:
        """Returns prompts of the full length from different parts of the text, and the tokens after each."""
        starts, room = np.arange(count) * len(self._tokens) // count, self._words.room
        rows = np.take(self._tokens, starts[:, None] + np.arange(room + self._length), mode="wrap")
        return np.array([self._words.row(row[:room].tolist()) for row in rows]), rows[:, room:]

    def score(self, decoder: DeviceDecoder, progress: Progress) -> Scored:
        starts, found = self.sampled(range(1, len(self._tokens), self._length)), list[Array]()
        windows = [self._tokens[start : start + self._length] for start in starts]
        for prompts, tokens in _batches(list(map(self._prompt_at, starts)), windows, decoder.batch):
            progress(sum(map(len, found)), sum(map(len, windows)))
            found.append(decoder.follow(decoder.generator.prompt(prompts), tokens).ravel())
        positions = np.concatenate(found)
        metrics = {"perplexity": perplexity(positions), **agreement_metrics(positions)}
        identity = [self.sha256, sorted(self.workload.options.dims.items())]
        tokens_sha256 = _sha256_of(*identity, windows)
        # Bits for each byte are comparable between vocabularies, unless a tokenizer loses some of the text.
        if self._words.text(self._tokens).strip() == self._text and not decoder.generator.has_encoder:
            size = sum(len(self._words.text(window).encode()) for window in windows)
            metrics = {
                "bits_per_byte": loss_metric(positions, len(positions) / size / math.log(2)),
                **metrics,
            }
        # A sample of windows is other bytes in another vocabulary.
        is_shared = "bits_per_byte" in metrics and len(positions) == len(self._tokens) - 1
        items_sha256 = _sha256_of(*identity) if is_shared else tokens_sha256
        return Scored(_scores(self, positions, metrics, items_sha256, tokens_sha256), positions)

    def pipeline_items(self) -> ItemSet:
        """Each prompt is a stretch of the text, of as many tokens as the timed one has."""
        room = self._words.room
        starts = self.sampled(range(0, max(1, len(self._tokens) - room + 1), room))[:_MOST_PROMPTS]
        texts = [self._words.text(self._tokens[start : start + room]) for start in starts]
        return PromptSet(self.path or OWN_TEXT, self.workload, texts)

    def _prompt_at(self, start: int) -> list[int]:
        return self._words.row(self._tokens[max(0, start - self._words.length) : start])


class Prompts(GenerationTask):
    """Follows the reference's greedy answer to each prompt, up to its end."""

    name = "prompts"

    def __init__(self, workload: Workload, path: Path, limit: int | None) -> None:
        super().__init__(workload, path, limit)
        texts, self._words = self.sampled(read_prompts(path)), Tokenized(workload)
        self._prompts = list(filter(None, map(self._words.tokens, texts)))
        self.sha256, self._texts = _sha256_of(texts), texts
        self._answers: dict[int, Array] = {}  # kept for the model's other cells
        if not self._prompts:
            raise BenchError(f"{path}: the tokenizer finds no token in its prompts. Give other texts.")

    def score(self, decoder: DeviceDecoder, progress: Progress) -> Scored:
        generator, found = decoder.generator, []
        for index, tokens in enumerate(self._prompts):
            progress(index, len(self._prompts))
            prompt = generator.prompt(np.array([self._words.row(tokens)]))
            if index not in self._answers:
                answer = generator.greedy(prompt, self.workload.options.dims[NEW_TOKENS])
                ends = np.flatnonzero(np.isin(answer[0], generator.end_tokens))
                self._answers[index] = answer[:, : ends[0] + 1] if len(ends) else answer
            found.append(decoder.follow(prompt, self._answers[index]).ravel())
        positions = np.concatenate(found)
        metrics = {**agreement_metrics(positions), "perplexity": perplexity(positions)}
        # Each model is scored on its own answers, so only its own engines can be ranked together.
        identity = _sha256_of(self.sha256, self.workload.sha256)
        return Scored(_scores(self, positions, metrics, identity, identity), positions, self._warnings)

    def pipeline_items(self) -> ItemSet:
        assert self.path
        return PromptSet(self.path, self.workload, self._texts)

    @cached_property
    def _warnings(self) -> list[Notice]:
        lengths = [len(tokens) for tokens in self._prompts if len(tokens) > self._words.room]
        if not lengths:
            return []
        return [Warn.PROMPTS_CUT(count=len(lengths), length=self._words.length, longest=max(lengths))]


def _batches(prompts: list[list[int]], windows: list[list[int]], batch: int) -> Iterator[tuple[Array, Array]]:
    """Yields batches whose rows have the same lengths."""
    for _, group in groupby(zip(prompts, windows, strict=True), key=lambda pair: tuple(map(len, pair))):
        rows, tokens = map(np.array, zip(*group, strict=True))
        for start in range(0, len(rows), batch):
            yield rows[start : start + batch], tokens[start : start + batch]


def _scores(
    task: GenerationTask, positions: Array, metrics: dict[str, Metric], items_sha256: str, tokens_sha256: str
) -> DataScores:
    return DataScores(
        name=name_of_folder(task.path) if task.path else _OWN_NAME,
        items=len(positions),
        unreadable=0,
        unreadable_items=[],
        tensors_sha256=tokens_sha256,
        reference_source=task.workload.frontend.reference_name,
        items_sha256=items_sha256,
        metrics=metrics,
    )


def _sha256_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
