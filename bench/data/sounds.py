"""Decodes a set of sounds, each to one channel at the rate that a model wants."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.agent.steps.sounds import sound_in
from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.graph import Array
from bench.core.notices import Notice, Warn
from bench.data.items import Item, Unreadable, files_digest, read_file
from bench.data.sets import ItemSet, Padded, Tensors, WorkloadLike, decoded
from bench.data.sound_steps import ctc_input_steps
from bench.data.steps import StepPlan
from bench.data.transcripts import Utterance, find_utterances


def require_speech() -> None:
    require_extra("speech", "Scoring speech", "soundfile", "soxr", "jiwer")


def _require_libsndfile() -> Any:
    try:
        import soundfile
    except OSError as error:
        raise BenchError(f"soundfile cannot be loaded ({error}). Install the library libsndfile.") from None
    return soundfile


def read_sound(file: Path, rate: int) -> Array:
    _require_libsndfile()
    if not os.path.isfile(file):
        raise Unreadable("no such file")
    return np.asarray(sound_in(file, rate))


def longest_seconds(path: Path) -> float:
    """Returns the length of the longest sound of a set, by the files' headers."""
    require_speech()
    longest, soundfile = 0.0, _require_libsndfile()
    for utterance in find_utterances(path, False, lambda warning: None):
        if os.path.isfile(utterance.file):
            with suppress(soundfile.SoundFileError, TypeError), soundfile.SoundFile(utterance.file) as sound:
                longest = max(longest, sound.frames / sound.samplerate)
    return longest


class Sounds(ItemSet):
    """Each item is a sound with its transcript. `read` gives the rows of a model that runs in one pass."""

    has_own_sizes = True

    def __init__(self, path: Path, workload: WorkloadLike, needs_transcripts: bool = True) -> None:
        require_speech()
        super().__init__(path, workload)
        assert workload.card.speech
        self.speech, self._needs_transcripts = workload.card.speech, needs_transcripts
        self.rate, self.spellings = self.speech.rate, self.speech.spellings  # loads them before any build
        self.utterances = find_utterances(path, needs_transcripts, self.warnings.append)
        self.items = list(map(self._item, self.utterances))
        self.lengths: dict[int, int] = {}  # the number of samples in each sound that has been read
        self._digests: dict[int, str] = {}
        skipped: dict[int, str] = {}
        if next(self.sounds(skipped, self.places), None) is None:
            raise BenchError(
                f"{path}: none of its {len(self.items):,} sounds can be used. The first is "
                f"{self.items[0].name}: {skipped[0]}. Check the names, which start from the table's folder."
            )

    @property
    def row_length(self) -> int:
        return next(iter(self._inputs.values())).shape[-1]

    def sounds(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Array]]:
        """Yields each item's index and all its samples. An unreadable one goes into `skipped`."""
        return decoded(places, (partial(self._sound, place) for place in places), skipped)

    def read(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, Tensors]]:
        for place, samples in self.sounds(skipped, places):
            rows = self.speech.rows(samples, self.row_length, list(self._inputs))
            for row, (piece, _) in zip(rows, self.speech.pieces(len(samples), self.row_length), strict=True):
                tensors = {name: values.astype(self._inputs[name].dtype) for name, values in row.items()}
                yield place, Padded(tensors, dict.fromkeys(tensors, samples[piece].shape))

    def steps(self) -> StepPlan:
        return ctc_input_steps(self.workload)

    def encoded(self, skipped: dict[int, str], places: Collection[int]) -> Iterator[tuple[int, bytes]]:
        return decoded(places, (partial(self._bytes_of, place) for place in places), skipped)

    def _bytes_of(self, place: int) -> bytes:
        if place not in self.lengths:  # it is decoded once here, so that no device is sent a damaged file
            self._sound(place)
        return read_file(self.utterances[place].file)

    def reading_warnings(self) -> Iterator[Notice]:
        lengths = [self.lengths[place] for place in self.places if place in self.lengths]
        count = sum(length < self.row_length for length in lengths)
        if count and len(self._inputs) == 1 and not self.workload.ranges:
            yield Warn.SOUNDS_REPEATED(count=count, seconds=self.row_length / self.rate)
        elif self.still_padded and len(self._inputs) == 1:
            yield Warn.STILL_PADDED(count=len(self.still_padded))

    def content_of(self, place: int) -> str:
        utterance = self.utterances[place]
        if place not in self._digests:
            self._digests[place] = self.items[place].problem or files_digest(utterance.file)
        return f"{self._digests[place]} {utterance.transcript}"

    def _item(self, utterance: Utterance) -> Item:
        folder, problem = self.path if self.path.is_dir() else self.path.parent, utterance.problem
        if self._needs_transcripts and not utterance.transcript:
            problem = problem or "it has no transcript"
        name = utterance.file.relative_to(folder) if utterance.file.is_relative_to(folder) else utterance.file
        return Item(name.as_posix(), line=utterance.line, problem=problem)

    def _sound(self, place: int) -> Array:
        if problem := self.items[place].problem:
            raise Unreadable(problem)
        samples = read_sound(self.utterances[place].file, self.rate)
        self.lengths[place] = len(samples)
        return samples
