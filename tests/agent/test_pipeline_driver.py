import random
import threading
import time
from statistics import median

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.agent.backends.base import CpuEngine
from bench.agent.errors import Failure
from bench.agent.scenarios import pipeline
from bench.agent.scenarios.pipeline import Stage
from bench.devices.replies import PipelineTimes, understood


class Doubler(CpuEngine):
    def __init__(self):
        self.threads = set()

    def run(self, inputs):
        self.threads.add(threading.get_ident())
        return {"y": 2 * inputs["x"]}


def around(engine):
    before, after = (
        Stage("decode", lambda n: {"x": np.full(2, n)}, "numpy"),
        Stage("sum", lambda o: o["y"].sum()),
    )
    return [before, *pipeline.engine_stages(engine), after]


def test_each_stage_and_the_whole_are_timed_and_the_engine_keeps_its_thread():
    engine = Doubler()
    times = understood(PipelineTimes, pipeline.time_pipeline(around(engine), range(20), 0.01))
    assert [stage.name for stage in times.stages] == ["decode", "copy in", "engine", "copy out", "sum"]
    assert sum(stage.median_ms for stage in times.stages) == pytest.approx(times.median_ms, rel=0.051)
    assert times.interval_ms[0] <= times.median_ms <= times.interval_ms[1] <= times.p99_ms
    assert times.overlapped_ms and times.stages[0].library == "numpy"
    assert engine.threads == {threading.get_ident()}


@given(st.lists(st.lists(st.floats(0.001, 1000), min_size=3, max_size=3), min_size=1, max_size=30))
def test_the_stages_add_up_to_the_whole_however_skewed_the_times(samples):
    assert sum(pipeline.stage_medians(samples)) == pytest.approx(median(map(sum, samples)), rel=0.0501)


def test_medians_that_add_up_are_left_as_they_are():
    assert pipeline.stage_medians([[1, 10], [2, 20], [900, 21]]) == [2, 20]


@settings(max_examples=20, deadline=None)
@given(st.lists(st.booleans(), min_size=1, max_size=6))
def test_overlapped_answers_are_those_in_sequence_wherever_the_pinned_stages_are(pins):
    def step(place):
        return lambda value: time.sleep(random.random() / 5000) or [*value, place]

    stages = [Stage(str(place), step(place), is_pinned=pin) for place, pin in enumerate(pins)]
    batches = [[number] for number in range(12)]
    assert list(pipeline.overlap(stages, batches)) == [pipeline.answer(stages, batch) for batch in batches]


def test_stages_work_at_the_same_time_on_a_bounded_number_of_batches():
    meeting, fed = threading.Barrier(2, timeout=20), []

    def meets_at(number):
        return lambda value: (value == number and meeting.wait(), value)[1]

    stages = [Stage("first", meets_at(1)), Stage("second", meets_at(0), is_pinned=True)]
    for found in pipeline.overlap(stages, (fed.append(number) or number for number in range(50))):
        assert len(fed) - found <= 3


def test_a_stage_that_reuses_its_buffer_gets_no_overlapped_figure():
    buffer = np.zeros(1)

    def fill(number):
        buffer[0] = number
        return buffer

    stages = [Stage("fill", fill), Stage("read", lambda values: time.sleep(0.003) or float(values[0]))]
    assert pipeline.time_pipeline(stages, range(6), 0.02)["overlapped_ms"] is None


@pytest.mark.parametrize("is_pinned", [False, True])
def test_an_exception_names_its_stage_and_leaves_no_thread(is_pinned):
    stages = [
        Stage("pass", int),
        Stage("divide", lambda n: 1 / (n - 5), is_pinned=is_pinned),
        Stage("last", str),
    ]
    threads = threading.active_count()
    for run in (lambda: list(pipeline.overlap(stages, range(9))), lambda: pipeline.answer(stages, 5)):
        with pytest.raises(Failure, match='the stage "divide" failed: ZeroDivisionError'):
            run()
    assert threading.active_count() == threads


@pytest.mark.parametrize("count", [1, 3])
def test_a_list_of_passes_gives_a_list_of_outputs_and_each_is_held_to_the_range(count):
    stages = pipeline.engine_stages(Doubler(), ranges={"x": [[1], [2], [3]]})
    passes = [{"x": np.full(size, size)} for size in range(1, count + 1)]
    assert [own["y"].tolist() for own in pipeline.answer(stages, passes)] == [[2], [4, 4], [6, 6, 6]][:count]
    with pytest.raises(Failure, match="outside the engine's range"):
        pipeline.answer(stages, [*passes, {"x": np.ones(4)}])
