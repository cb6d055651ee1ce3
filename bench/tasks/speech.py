"""Speech recognition: by a CTC model in one pass, or by an encoder-decoder through its device's decoder."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bench.agent.backends.decoding import ENCODER_INPUT, TOKENS
from bench.agent.steps.sounds import best_frames, frame_count
from bench.core.errors import BenchError
from bench.core.graph import Array
from bench.core.progress import Progress
from bench.data.arrays import shapes_in
from bench.data.sets import ItemSet
from bench.data.sound_steps import ctc_input_steps, ctc_text_steps
from bench.data.sounds import Sounds, longest_seconds
from bench.data.steps import Answer, StepPlan
from bench.data.transcripts import has_sounds
from bench.devices.link import not_understood
from bench.results.schema import DataScores, Metric
from bench.tasks.base import Fault, Sheet, Task
from bench.tasks.language import GenerationTask, Scored, SpeechWork
from bench.tasks.next_tokens import DeviceDecoder
from bench.tasks.word_errors import WER, WordErrors
from bench.workloads.workload import Workload

if TYPE_CHECKING:
    from bench.frontends.torch.speech import Speech

NAME = "speech-recognition"
_LONGEST_SECONDS = 20  # of the lengths that are chosen to suit the data; every sound costs a whole row
_MOST_LISTED = 1000


class SpeechRecognition(Task):
    """Each row is a piece of a sound, and its answer is the best token in each frame."""

    dataset: Sounds

    def __init__(self, workload: Workload, data: Path) -> None:
        _require_ctc(workload)
        self.dataset = Sounds(data, workload)

    @classmethod
    def suits(cls, workload: Workload, data: Path) -> bool:
        if workload.card.speech:
            return not shapes_in(data)
        # An exported model cannot be scored alone, and this task's error says what it needs.
        return "input_values" in workload.summary().inputs and has_sounds(data)

    @classmethod
    def sizes_for(cls, workload: Workload, data: Path) -> dict[str, int]:
        _require_ctc(workload)
        assert workload.card.speech
        seconds = min(math.ceil(longest_seconds(data)), _LONGEST_SECONDS)
        return {"samples": seconds * workload.card.speech.rate} if seconds else {}

    @classmethod
    def read_items(cls, workload: Workload, path: Path, flag: str) -> ItemSet:
        _require_ctc(workload)
        return Sounds(path, workload, needs_transcripts=False)

    @property
    def seconds_in_a_row(self) -> float | None:
        """The sound in an average row that has been read, without its filling and overlap."""
        sounds = self.dataset
        lengths = [sounds.lengths[place] for place in sounds.places if place in sounds.lengths]
        rows = sum(len(sounds.speech.pieces(count, sounds.row_length)) for count in lengths)
        return sum(lengths) / sounds.rate / rows if rows else None

    def answers(self, outputs: Mapping[str, Array]) -> Array:
        logits = outputs["logits"] if "logits" in outputs else next(iter(outputs.values()))
        if logits.ndim != 3 or logits.shape[2] != self.dataset.speech.model.config.vocab_size:
            raise ValueError("they are not the scores of each token in each frame")
        return _as_rows(best_frames(logits))

    def steps(self) -> StepPlan:
        return ctc_text_steps(self.dataset.workload)

    @classmethod
    def usual_steps(cls, workload: Workload) -> StepPlan:
        _require_ctc(workload)
        return ctc_input_steps(workload) | ctc_text_steps(workload)

    def rows_of(self, places: Sequence[int], answers: Sequence[Answer]) -> Array:
        """Puts each sound's frames back into its pieces. They must spell the pipeline's own transcript."""
        sounds, speech, rows = self.dataset, self.dataset.speech, []
        for place, answer in zip(places, answers, strict=True):
            frames = np.asarray(answer["frames"], int)
            if frames.min(initial=0) >= 0 and speech.text_of(frames.tolist()) != answer["text"]:
                raise BenchError(f"the pipeline's text for {sounds.mention(place)} is not the tokenizer's.")
            for _, own in speech.pieces(sounds.lengths[place], sounds.row_length):
                rows.append(np.zeros(frame_count(sounds.row_length, *speech.framing)))
                count = len(rows[-1][own])
                rows[-1][own], frames = frames[:count], frames[count:]
        return _as_rows(np.array(rows))

    def transcripts(self, sheet: Sheet) -> tuple[list[int], list[str], list[str] | None]:
        """Returns the places of the items, with the engine's and the reference's transcript of each."""
        sounds, (places, starts) = self.dataset, np.unique(sheet.places, return_index=True)

        def texts(rows: Array) -> list[str]:
            parts = np.split(np.nan_to_num(rows).astype(int), starts[1:])
            return [
                sounds.speech.text_of_frames(part, sounds.lengths[place], sounds.row_length)
                for place, part in zip(places.tolist(), parts, strict=True)
            ]

        return places.tolist(), *sheet.each(texts)

    def metrics(self, sheet: Sheet) -> dict[str, Metric]:
        return {WER: WordErrors(self.dataset, *self.transcripts(sheet)).metric}

    def detailed(self, scores: DataScores, sheet: Sheet) -> DataScores:
        return replace(scores, items=len(np.unique(sheet.places)))

    def worst_fault(self, scores: DataScores, sheet: Sheet, precision: str) -> Fault | None:
        """The usual rule is in shares of the reference's score, which here may well be 0."""
        broken = np.unique(sheet.places[np.isnan(sheet.engine).any(axis=1)])
        return self.fault_of_nans(broken) or WordErrors(self.dataset, *self.transcripts(sheet)).fault()


def _as_rows(frames: Array) -> Array:
    return np.where(frames < 0, np.nan, frames).astype(np.float32)


def _require_ctc(workload: Workload) -> None:
    if not workload.card.speech:
        raise BenchError(
            f"{workload.name}: {NAME} is for Whisper and the CTC models of transformers. For an exported CTC "
            "model, give the original to --reference."
        )
    if not workload.card.speech.is_ctc:
        raise BenchError(
            f"{workload.name}: it transcribes by generating, so one pass has no transcript to score. Leave "
            "out --dim, --input-shape, --input and --output."
        )


class DeviceLogits:
    """Gives the next token's logits from a device, and runs the encoder again only for another sound."""

    def __init__(self, decoder: DeviceDecoder, speech: "Speech") -> None:
        from bench.frontends.torch.speech import Transcriber

        self._decoder, self._transcriber = decoder, Transcriber(speech, decoder.generator, self)
        self._features = self._tokens = np.zeros((0, 0))
        self.prefills = self.steps = 0  # counted once for each row in use
        self.are_finite = True

    def texts(self, batch: Mapping[int, Array], skipped: dict[int, str]) -> dict[int, str]:
        return dict(zip(batch, self._transcriber.texts(list(batch.values())), strict=True))

    def __call__(self, features: Array, tokens: Array) -> Array:
        decoder, count, fed = self._decoder, len(tokens), self._tokens.shape[1]
        goes_on = fed < tokens.shape[1] and np.array_equal(tokens[:, :fed], self._tokens)
        is_first = not (goes_on and np.array_equal(features, self._features))
        if is_first:
            decoder.set_prompt({ENCODER_INPUT: features, TOKENS: tokens})
            self._features, fed = features, tokens.shape[1]
            self.prefills += count
        self._tokens, forced = tokens, tokens[:, fed:]
        self.steps += forced.size
        logits = decoder.connection.decode(decoder.filled(forced), range(count), is_first)[0][:, -1]
        self.are_finite = self.are_finite and bool(np.isfinite(logits.max(axis=1)).all())
        return logits


class PipelineTexts:
    """Does as `DeviceLogits`, with the transcripts that a device's pipeline makes of the sounds' files."""

    def __init__(self, decoder: DeviceDecoder, sounds: Sounds) -> None:
        assert decoder.pipeline
        self._pipeline, self._size, self._sounds = decoder.pipeline, decoder.batch, sounds
        self.prefills = self.steps = 0
        self.are_finite = True

    def texts(self, batch: Mapping[int, Array], skipped: dict[int, str]) -> dict[int, str]:
        items = dict(self._sounds.encoded(skipped, list(batch)))
        reply = self._pipeline.answer_readable(items, self._size, skipped) if items else None
        places = [place for place in items if place not in skipped]
        answers = dict(zip(places, reply[0] if reply else (), strict=False))
        try:
            self.prefills += sum(int(answer["windows"]) for answer in answers.values())
            self.steps += sum(int(answer["steps"]) for answer in answers.values())
            self.are_finite = all(answer["is_finite"] for answer in answers.values())
            return {place: str(answer["text"]) for place, answer in answers.items()}
        except (KeyError, TypeError, ValueError, OverflowError):
            raise not_understood("its answers are not transcripts") from None


class Transcription(GenerationTask):
    """The engine writes its own transcripts, so that an early mistake has its full effect."""

    name = NAME
    dataset: Sounds

    def __init__(self, workload: Workload, path: Path, limit: int | None) -> None:
        super().__init__(workload, path, limit)
        assert workload.card.speech
        self._speech = workload.card.speech
        if not self._speech.window:
            raise BenchError(
                f"{workload.name}: its encoder reads sounds of any length, but an engine has one, so it "
                "cannot be scored. Leave out --data to check and time it."
            )
        sounds = Sounds(path, workload)
        self.dataset = sounds.limited(limit) if limit else sounds
        self.sha256 = self.dataset.sha256
        self._expected: dict[int, str] = {}  # the reference's transcripts, kept for the model's other cells

    def score(self, decoder: DeviceDecoder, progress: Progress) -> Scored:
        from bench.frontends.torch.speech import Transcriber

        sounds, skipped, found = self.dataset, dict[int, str](), dict[int, str]()
        reference = Transcriber(self._speech, decoder.generator)
        engine = PipelineTexts(decoder, sounds) if decoder.pipeline else DeviceLogits(decoder, self._speech)
        for batch in self._batches(decoder.batch, skipped):
            progress(len(found), len(sounds.places))
            for place in batch.keys() - self._expected.keys():
                (self._expected[place],) = reference.texts([batch[place]])
            found.update(engine.texts(batch, skipped))
            if not engine.are_finite:
                break
        if not found:
            raise BenchError(f"{self.path}: none of the chosen sounds can be read. Give a larger --limit.")
        places = sorted(found)
        errors = WordErrors(sounds, places, *([side[n] for n in places] for side in (found, self._expected)))
        fault = errors.fault()
        reason = fault.reason if fault else None
        if not engine.are_finite:
            reason = f"its logits have NaN or infinity for {sounds.mention(min(batch))}"
        seconds = sum(sounds.lengths[place] for place in places) / sounds.rate
        return Scored(
            self._scores(places, skipped, errors.metric),
            warnings=sounds.warnings,
            fault=reason,
            speech_work=SpeechWork(seconds, engine.prefills, engine.steps),
        )

    def _batches(self, size: int, skipped: dict[int, str]) -> Iterator[dict[int, Array]]:
        """A long sound goes alone, since the library would give its neighbours timestamps too."""
        batch: dict[int, Array] = {}
        for place, samples in self.dataset.sounds(skipped, self.dataset.places):
            if len(samples) > (self._speech.window or 0):
                yield {place: samples}
                continue
            batch[place] = samples
            if len(batch) == size:
                yield batch
                batch = {}
        if batch:
            yield batch

    def _scores(self, places: list[int], skipped: dict[int, str], metric: Metric) -> DataScores:
        sounds = self.dataset
        sounds.left_out.update(skipped)
        unreadable = [f"{sounds.mention(place)} ({why})" for place, why in skipped.items()]
        items_sha256 = sounds.sha256_of(places)
        return DataScores(
            name=sounds.name,
            items=len(places),
            unreadable=len(unreadable),
            unreadable_items=unreadable[:_MOST_LISTED],
            tensors_sha256=hashlib.sha256(f"{items_sha256} {self._speech.extractor}".encode()).hexdigest(),
            reference_source=self.workload.frontend.reference_name,
            items_sha256=items_sha256,
            metrics={WER: metric},
        )
