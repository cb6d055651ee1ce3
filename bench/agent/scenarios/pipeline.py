"""Times a pipeline: each of its stages and the whole, first in sequence and then with the stages overlapped.

A pipeline is a list of stages, each of which takes what the one before it returned. The first takes a batch
of items, and the last returns its answer. Nothing here looks inside a batch.
"""

import copy
import queue
import threading
import time
from functools import partial
from itertools import count, cycle, islice
from statistics import mean, median
from typing import Any, Callable, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from .. import timing
from ..backends.base import Engine
from ..errors import Failure
from ..ranges import ShapeRanges, require_within
from ..wire import Arrays, Fields
from .load import percentile

COPY_IN, ENGINE, COPY_OUT = "copy in", "engine", "copy out"
_LEAST_SAMPLES = 6  # the fewest that give an interval
_PATIENCE = 4  # finishing a pass over the batches may take this many times the time limit
_ADDS_UP = 0.05
_COMPARED_BATCHES = 16  # an answer may be a large mask, so only these are kept


class Stage(NamedTuple):
    """One step of a pipeline. It must not write into an array that it has been given or has returned."""

    name: str
    run: Callable[[Any], Any]
    library: Optional[str] = None  # what does the work, with its version
    is_pinned: bool = False  # if so, it stays on the agent's own thread, which may own a GPU's context


def engine_stages(engine: Engine, prefix: str = "", ranges: Optional[ShapeRanges] = None) -> List[Stage]:
    """Returns the stages from an engine's inputs to its outputs.

    They share a thread, so one batch has left the engine's buffers before the next enters them. A list of
    inputs gives a list of outputs, and the copies between those passes count as the engine's time.
    """

    def copy_in(inputs: Any) -> Optional[List[Arrays]]:
        """Returns the later passes, if there is a list."""
        first, later = (inputs[0], inputs[1:]) if isinstance(inputs, list) else (inputs, None)
        require_within(ranges, first)
        engine.copy_in(first)
        return later

    def compute(later: Optional[List[Arrays]]) -> Optional[List[Arrays]]:
        """Returns the outputs of all the passes but the last."""
        earlier = []
        engine.enqueue()
        for inputs in later or ():
            engine.wait()
            earlier.append(engine.copy_out())
            copy_in(inputs)
            engine.enqueue()
        engine.wait()
        return None if later is None else earlier

    def copy_out(earlier: Optional[List[Arrays]]) -> Any:
        return engine.copy_out() if earlier is None else [*earlier, engine.copy_out()]

    steps: Dict[str, Callable[[Any], Any]] = {COPY_IN: copy_in, ENGINE: compute, COPY_OUT: copy_out}
    return [Stage(prefix + name, run, is_pinned=True) for name, run in steps.items()]


def run_stage(stage: Stage, value: Any) -> Any:
    try:
        return stage.run(value)
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}"
        raise Failure(f'the stage "{stage.name}" failed: {cause}') from error


def answer(stages: Sequence[Stage], batch: Any) -> Any:
    for stage in stages:
        batch = run_stage(stage, batch)
    return batch


def are_alike(ours: Any, theirs: Any) -> bool:
    """Returns whether two answers are the same, but for the last bits, which a GPU may not repeat."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(are_alike(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, (list, tuple)) and isinstance(theirs, (list, tuple)):
        return len(ours) == len(theirs) and all(map(are_alike, ours, theirs))
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape == theirs.shape and ours.dtype.kind == theirs.dtype.kind == "f":
        return bool(np.allclose(ours, theirs, rtol=1e-4, atol=1e-6, equal_nan=True))
    return bool(np.array_equal(ours, theirs))


def time_pipeline(
    stages: Sequence[Stage], batches: Sequence[Any], seconds: float, is_queued: bool = False
) -> Fields:
    """Returns the fields of the host's `PipelineTimes`. `is_queued` says that an engine is on a GPU.

    Time may run out before the last of the batches, so they should not be in order of size.
    """
    warming = cycle(batches)
    timing.warm_up(
        lambda runs: [sum(_timed(stages, batch)[1]) for batch in islice(warming, runs)],
        seconds / 4,
        least=timing.GPU_WARM_UP_SECONDS if is_queued else timing.CPU_WARM_UP_SECONDS,
    )
    samples, answers = _in_sequence(stages, batches, seconds)
    wholes = [sum(sample) for sample in samples]
    timed = batches[: len(samples)]
    overlapped_ms, overlapped_answers = _overlapped(stages, timed, len(samples))
    return {
        "median_ms": median(wholes),
        "p99_ms": percentile(sorted(wholes), 99),
        "interval_ms": _interval(wholes, len(batches)),
        "sustained_ms": mean(wholes),
        "overlapped_ms": overlapped_ms if are_alike(answers, overlapped_answers) else None,
        "batches": len(timed),
        "stages": [
            {
                "name": stage.name,
                "median_ms": ms,
                "p99_ms": percentile(sorted(times), 99),
                "library": stage.library,
            }
            for stage, ms, times in zip(stages, stage_medians(samples), zip(*samples))
        ],
    }


def stage_medians(samples: Sequence[Sequence[float]]) -> List[float]:
    """Returns each stage's median, given the times of the stages in each sample.

    Medians do not add up if different items are slow in different stages. Each stage then gets its time in
    the samples whose whole time is the median's.
    """
    whole, medians = median(map(sum, samples)), [median(times) for times in zip(*samples)]
    if abs(sum(medians) - whole) <= _ADDS_UP * whole:
        return medians
    ordered = sorted(samples, key=sum)
    middle = ordered[(len(ordered) - 1) // 2 : len(ordered) // 2 + 1]
    near = [sample for sample in samples if abs(sum(sample) - whole) <= _ADDS_UP * whole]
    return [mean(times) for times in zip(*(near or middle))]


def _timed(stages: Sequence[Stage], value: Any) -> Tuple[Any, List[float]]:
    """Returns a batch's answer and each stage's milliseconds. One stage's end is the next one's start."""
    marks = [time.perf_counter()]
    for stage in stages:
        value = run_stage(stage, value)
        marks.append(time.perf_counter())
    return value, [1000 * (end - start) for start, end in zip(marks, marks[1:])]


def _in_sequence(
    stages: Sequence[Stage], batches: Sequence[Any], seconds: float
) -> Tuple[List[List[float]], Dict[int, Any]]:
    """Returns the samples and the first batches' answers. Passes are whole, so that items count alike."""
    samples: List[List[float]] = []
    answers: Dict[int, Any] = {}
    start = time.perf_counter()
    while True:
        index = len(samples) % len(batches)
        found, times = _timed(stages, batches[index])
        samples.append(times)
        if index < _COMPARED_BATCHES and index not in answers:
            answers[index] = copy.deepcopy(found)
        elapsed = time.perf_counter() - start
        is_spent = elapsed >= seconds or len(samples) >= timing.MAX_SAMPLES
        may_stop = index == len(batches) - 1 or elapsed >= _PATIENCE * seconds
        if is_spent and may_stop and len(samples) >= _LEAST_SAMPLES:
            return samples, answers


def _interval(wholes: List[float], period: int) -> Optional[Tuple[float, float]]:
    """Takes the interval over whole passes if there are enough, since each pass has the same items."""
    passes = [median(wholes[start : start + period]) for start in range(0, len(wholes) - period + 1, period)]
    found, centre = timing.median_interval(passes) or timing.median_interval(wholes), median(wholes)
    return found and (min(found[0], centre), max(found[1], centre))


def _overlapped(stages: Sequence[Stage], batches: Sequence[Any], runs: int) -> Tuple[float, Dict[int, Any]]:
    """Returns the milliseconds for each batch in the steady state, and the first batches' last answers."""
    answers: Dict[int, Any] = {}
    finished = []
    # The clock leaves out the batches that fill the pipeline, and those that drain it.
    margin = _capacity(stages)
    for number, found in enumerate(overlap(stages, islice(cycle(batches), margin + runs + margin))):
        finished.append(time.perf_counter())
        if number % len(batches) < _COMPARED_BATCHES:
            answers[number % len(batches)] = found
    return 1000 * (finished[margin - 1 + runs] - finished[margin - 1]) / runs, answers


def _capacity(stages: Sequence[Stage]) -> int:
    """Returns how many batches are under way at once: one for each thread, and one that waits."""
    return sum(not stage.is_pinned for stage in stages) + 2


def overlap(stages: Sequence[Stage], batches: Iterable[Any]) -> Iterator[Any]:
    """Yields the batches' answers in order. Each stage that is not pinned has a thread of its own.

    The queues are bounded by the number of batches under way, so no thread ever waits to hand one on.
    """
    # This thread takes the batch that is furthest along first, so that the earlier stages get new work.
    own: "queue.PriorityQueue[Any]" = queue.PriorityQueue()
    inboxes = [own if stage.is_pinned else queue.Queue() for stage in stages] + [own]
    failed = len(stages) + 1

    def work(place: int) -> None:
        for _, number, value in iter(inboxes[place].get, None):
            try:
                inboxes[place + 1].put((-place - 1, number, run_stage(stages[place], value)))
            except BaseException as error:
                own.put((-failed, place, error))
                return

    threads = {
        place: threading.Thread(target=partial(work, place), daemon=True)
        for place, stage in enumerate(stages)
        if not stage.is_pinned
    }
    for thread in threads.values():
        thread.start()
    waiting, under_way = zip(count(), batches), 0
    try:
        while True:
            for number, batch in islice(waiting, _capacity(stages) - under_way):
                inboxes[0].put((0, number, batch))
                under_way += 1
            if not under_way:
                return
            rank, number, value = own.get()
            place = -rank
            if place == failed:
                raise value
            if place == len(stages):
                under_way -= 1
                yield value
                continue
            while place < len(stages) and stages[place].is_pinned:
                value = run_stage(stages[place], value)
                place += 1
            inboxes[place].put((-place, number, value))
    finally:
        for place in threads:
            inboxes[place].put(None)
        for thread in threads.values():
            thread.join()


class PipelineLoop(Engine):
    """Stands for a pipeline in a scenario. Each inference takes the next batch through all the stages."""

    def __init__(self, stages: Sequence[Stage], batches: Sequence[Any]) -> None:
        self._stages, self._batches = stages, cycle(batches)
        self._last: Optional[Tuple[Any, Any]] = None

    def enqueue(self) -> None:
        batch = next(self._batches)
        self._last = batch, answer(self._stages, batch)

    def forget_outputs(self) -> None:
        self._last = None

    def outputs(self) -> Arrays:
        """Checks the last answer here, since only an engine's outputs could be checked on the host."""
        if self._last and not are_alike(copy.deepcopy(self._last[1]), answer(self._stages, self._last[0])):
            raise Failure("under load, the pipeline gave an answer that it does not give otherwise")
        return {}
