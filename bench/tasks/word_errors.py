"""Scores transcripts by their word error rate, and decides whether an engine has ruined them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bench.core.graph import Array
from bench.data.sounds import Sounds
from bench.results.schema import Z_95, Metric
from bench.tasks.base import Fault
from bench.tasks.metrics import percent, ratio_of, resampled

WER = "wer"
_FOREIGN_SHARE = 0.01  # of the letters; with more outside ASCII, the transcripts are taken not to be English
_LEAST_POINTS = 5.0  # a smaller rise may double a rate near 0
_MAX_CHANGED = 30.0  # percent of the reference's words


def normaliser_for(transcripts: Sequence[str], spellings: Mapping[str, str]) -> Callable[[str], str]:
    """Returns Whisper's normaliser for English, or its basic one for other languages."""
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

    letters = [letter.isascii() for text in transcripts for letter in text if letter.isalpha()]
    is_english = letters.count(False) <= _FOREIGN_SHARE * len(letters)
    normaliser = EnglishTextNormalizer(spellings) if is_english else BasicTextNormalizer()
    # The first reads "don't" as "do not", but only with a straight apostrophe.
    return lambda text: " ".join(normaliser(text.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")).split())


class WordErrors:
    """The engine's and the reference's transcripts of the items at `places`, beside the true ones."""

    def __init__(
        self, sounds: Sounds, places: Sequence[int], engine: Sequence[str], reference: Sequence[str] | None
    ) -> None:
        transcripts = [utterance.transcript for utterance in sounds.utterances]
        normalised = normaliser_for(transcripts, sounds.spellings)
        self._places, self._truths = places, [normalised(transcripts[place]) for place in places]
        self._engine = list(map(normalised, engine))
        self._reference = None if reference is None else list(map(normalised, reference))
        self.metric = error_rate(self._truths, self._engine, self._reference)

    def fault(self) -> Fault | None:
        """Returns a fault only if chance cannot explain it, so that a few words never fail a small set."""
        metric = self.metric
        if self._reference is None or metric.reference is None or not metric.change_interval:
            return None
        words = _lengths(self._reference).clip(1)
        changed = np.minimum(_edits(self._reference, self._engine), words)
        worst = self._places[int(changed.argmax())]
        if metric.change_interval[0] > max(metric.reference, _LEAST_POINTS):
            return Fault(
                worst, f"its word error rate is {metric.value:.1f}%, against {metric.reference:.1f}%"
            )
        # If the reference is itself mostly wrong, as for another language, the rate could not show it.
        share, (least, _) = percent(np.arange(words.sum()) < changed.sum())
        if least > _MAX_CHANGED:
            return Fault(worst, f"it changes {share:.0f}% of the words in the reference's transcripts")
        return None


def error_rate(truths: Sequence[str], engine: Sequence[str], reference: Sequence[str] | None) -> Metric:
    """Returns the errors as a percentage of all the true words, with the paired change from the reference.

    The intervals resample the items. A few items can agree by chance, so each interval is at least as wide
    as it would be if every word were drawn by itself.
    """
    words, ours = _lengths(truths), _edits(truths, engine)
    theirs = None if reference is None else _edits(truths, reference)
    metric = resampled(ratio_of(ours, words), None if theirs is None else ratio_of(theirs, words), len(words))
    total = max(1, int(words.sum()))

    def widened(interval: Sequence[float], errors: Array) -> list[float]:
        if errors.sum() > total:  # insertions can take the rate past 100%
            return list(interval)
        return _covering(interval, percent(np.arange(total) < errors.sum())[1])

    metric = replace(metric, interval=widened(metric.interval, ours), is_higher_better=False)
    if theirs is None:
        return metric
    assert metric.reference_interval and metric.change is not None and metric.change_interval
    reach = 100 * Z_95 * math.sqrt(1 + abs(ours - theirs).sum()) / total
    return replace(
        metric,
        reference_interval=widened(metric.reference_interval, theirs),
        change_interval=_covering(metric.change_interval, [metric.change - reach, metric.change + reach]),
    )


def _covering(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [round(min(first[0], second[0]), 2), round(max(first[1], second[1]), 2)]


def _lengths(texts: Sequence[str]) -> Array:
    return np.array([len(text.split()) for text in texts])


def _edits(truths: Sequence[str], texts: Sequence[str]) -> Array:
    """Returns how many words each text has replaced, lost or added."""
    import jiwer

    found = map(jiwer.process_words, truths, texts)
    return np.array([one.substitutions + one.deletions + one.insertions for one in found])
