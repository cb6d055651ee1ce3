"""The first release's forms of functions and classes whose arguments have changed since.

Each is a thin layer over today's code, and is reached only through its old path in `bench.moved`.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from bench.agent.backends.base import Engine, LayerTimes, Profiler
from bench.agent.scenarios import streams
from bench.agent.scenarios.latency import BackToBack
from bench.agent.scenarios.layers import median_times
from bench.agent.wire import Arrays, Fields
from bench.calibration.request import Calibration
from bench.check.answers import answer_all
from bench.core.files import StrPath
from bench.core.graph import Array
from bench.core.net import Summary
from bench.core.options import BuildOptions, QuantizationOptions
from bench.core.progress import Progress
from bench.data import sets
from bench.data.dataset import Dataset
from bench.devices.config import Device
from bench.devices.connection import Connection, program_chunks, recipe_for
from bench.precision.quantize import Target
from bench.running import host, plan, shipment
from bench.running.request import Extras
from bench.running.request import Request as RunRequest
from bench.runtimes import trial
from bench.tasks import classification
from bench.workloads.workload import Workload, checked_batch

Request = QuantizationOptions
Source = Literal["caffe", "caffe-recorded", "onnxruntime"]
PAST_THE_EDGE = "its last window lies wholly past the edge"
SEVERAL_SCORES = "each class gets several scores"
caffe_chunks = program_chunks


def _constructs(current: type) -> Callable[[Callable[..., Any]], type]:
    """Turns a function into a class that takes its arguments, and whose instances are those of `current`."""

    class Former(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, current)

    def decorate(make: Callable[..., Any]) -> type:
        def new(cls: type, *positional: Any, **named: Any) -> Any:
            return make(*positional, **named)

        return Former(
            current.__name__, (current,), {"__new__": new, "__signature__": inspect.signature(make)}
        )

    return decorate


@_constructs(sets.Batch)
def Batch(places: list[int], tensor: Array) -> sets.Batch:
    return sets.Batch(places, {"data": tensor})


def in_batches(items: Iterator[tuple[int, Array]], size: int) -> Iterator[sets.Batch]:
    return sets.in_batches(((place, {"data": tensor}) for place, tensor in items), size)


@dataclass
class Task(classification.Classification):
    dataset: Dataset
    output: str
    classes: int
    without: frozenset[str] = frozenset()
    name = "classification"


@dataclass(frozen=True)
class Answers:
    places: Array
    best: Array
    skipped: dict[int, str]
    tensors_sha256: str


def plan_task(workload: Workload, data: StrPath) -> Task:
    task = classification.Classification(workload, Path(data))
    assert isinstance(task.dataset, Dataset)
    return Task(task.dataset, task.output, task.classes)


def classify(connection: Connection, task: Task, batch: int, progress: Progress) -> Answers:
    found = answer_all(connection, task, batch, progress, getattr(task, "without", ()))
    return Answers(found.places, found.rows, found.skipped, found.tensors_sha256)


def recipe_warnings(task: Task, input_shape: tuple[int, ...], is_default: bool) -> Iterator[str]:
    return classification.preprocessing_warnings(task.dataset, input_shape, is_default)


def check_choices(precisions: Iterable[str], batches: Iterable[int], effort: str) -> None:
    RunRequest(precisions=tuple(precisions), build=BuildOptions(effort=effort))
    for batch in batches:
        checked_batch(batch)


@_constructs(plan.Cell)
def Cell(
    workload: Workload,
    device: Device,
    precision: str,
    batch: int,
    effort: str,
    summary: Summary,
    task: Task | None = None,
    keep_fp32: tuple[str, ...] = (),
    calibration: Calibration | None = None,
    extras: Extras | None = None,
    swept: tuple[int, ...] = (),
) -> plan.Cell:
    options, extras = BuildOptions(precision, keep_fp32, effort), extras or Extras()
    return plan.Cell(workload, device, options, batch, summary, task, calibration, extras, swept)


def plan_cells(
    workload: Workload,
    devices: Sequence[Device],
    precisions: Sequence[str],
    batches: Sequence[int],
    effort: str,
    data: StrPath | None = None,
    keep_fp32: Sequence[str] = (),
    request: QuantizationOptions | None = None,
    extras: Extras | None = None,
) -> list[plan.Cell]:
    whole = RunRequest(
        batches=tuple(batches),
        data=None if data is None else Path(data),
        precisions=tuple(precisions),
        build=BuildOptions(keep_fp32=tuple(keep_fp32), effort=effort),
        quantization=request or QuantizationOptions(),
        extras=extras or Extras(),
    )
    return plan.plan_cells(workload, devices, whole)


def _wanted(opset: int | None, target: Target) -> shipment.Wanted:
    return shipment.Wanted("onnx" if opset else "caffe", opset, target)


def prepare(cell: plan.Cell, opset: int | None, target: Target, progress: Progress) -> shipment.Shipment:
    return shipment.prepare(cell, _wanted(opset, target), progress)


class Host(host.Host):
    """Takes today's arguments too, since it may be handed to today's code."""

    def shipment(  # type: ignore[override]
        self,
        cell: plan.Cell,
        opset: int | shipment.Wanted | None,
        target: Any = "flags",
        progress: Progress = lambda done, total: None,
    ) -> shipment.Shipment:
        if isinstance(opset, shipment.Wanted):
            return super().shipment(cell, opset, target if callable(target) else progress)
        return super().shipment(cell, _wanted(opset, target), progress)

    def expect(self, device: str, cell: plan.Cell | None, opset: Any, target: Target = "flags") -> None:
        super().expect(device, cell, opset if isinstance(opset, shipment.Wanted) else _wanted(opset, target))


@_constructs(trial.Trial)
def Trial(
    connection: Connection, precision: str, effort: str, label: str, keep_fp32: Collection[str] = ()
) -> trial.Trial:
    return trial.Trial(connection, BuildOptions(precision, effort=effort), label, keep_fp32)


def engine_recipe(sha256: str, precision: str, effort: str, fp32_tensors: list[str], label: str) -> Fields:
    return recipe_for(sha256, BuildOptions(precision, effort=effort), fp32_tensors, label)


def _timer(engine: Engine) -> BackToBack:
    own = vars(engine)
    if "_timer" not in own:
        engine.settle()
        own["_timer"] = timer = BackToBack(engine)
        own["exercised_ms"] = timer.exercised_ms if engine.is_queued else None
    found: BackToBack = own["_timer"]
    return found


class EngineMethods:
    """The methods by which an engine timed itself."""

    @staticmethod
    def time(engine: Engine, seconds: float) -> tuple[Fields, Arrays]:
        figures, outputs = _timer(engine).measure(seconds)
        return figures | {"launch_bound": bool(figures.get("launch_remedy"))}, outputs

    @staticmethod
    def exercise(engine: Engine) -> int:
        return _timer(engine).exercise()

    @staticmethod
    def profile(engine: Engine, seconds: float) -> LayerTimes:
        return median_times(engine.profiler(), seconds)

    @staticmethod
    def time_streams(engine: Engine, count: int, seconds: float) -> tuple[Fields, Arrays]:
        _timer(engine)
        return streams.time_streams(engine, count, seconds)


def layer_medians(run: Callable[[], LayerTimes], seconds: float) -> LayerTimes:
    return median_times(Profiler(run), seconds)


def make_profiler(trt: Any) -> Any:
    class Collector(trt.IProfiler):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProfiler.__init__(self)
            self.times: LayerTimes = []

        def report_layer_time(self, name: str, milliseconds: float) -> None:
            self.times.append((name, milliseconds))

    return Collector()
