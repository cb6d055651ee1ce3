"""Runs and times a TensorRT engine."""

import time
from functools import partial
from statistics import median
from typing import Any, List, Tuple

import numpy as np

from .. import timing
from ..cuda import Cuda
from ..errors import Failure
from ..wire import Arrays, Fields
from .base import Engine, latency_fields, layer_medians
from .tensorrt_calls import Calls
from .tensorrt_logs import LayerTimes
from .tensorrt_outputs import VaryingOutput

_LAUNCH_BOUND = 0.9
_SUSTAINED_MS = 10.0


class TensorRTEngine(Engine):
    def __init__(
        self, cuda: Cuda, calls: Calls, logger: Any, engine: Any, events: List[Any], facts: Fields
    ) -> None:
        self.facts = facts
        self._cuda, self._calls, self._logger = cuda, calls, logger
        self._engine, self._events = engine, events
        ports = calls.ports(engine)
        self._varying = {p.name: VaryingOutput(calls.trt, cuda, p.dtype) for p in ports if p.varies}
        self._context = self._new_context()
        ports = [port for port in ports if not port.varies]
        buffers = {port.name: cuda.allocate(port.shape, port.dtype) for port in ports}
        self._inputs = {port.name: buffers[port.name] for port in ports if port.is_input}
        self._outputs = {port.name: buffers[port.name] for port in ports if not port.is_input}
        self._addresses = {name: buffer.address for name, buffer in buffers.items()}
        self._execute = calls.bind(self._context, self._addresses, cuda.stream)
        self._graph: Any = None
        self._has_run = False
        self._runs = 1
        self._queueing_ms: List[float] = []
        self.exercised_ms: List[float] = []

    def infer(self, inputs: Arrays) -> Arrays:
        for name, buffer in self._inputs.items():
            buffer.host[...] = inputs[name]
            self._cuda.upload(buffer)
        if not self._has_run:
            # The first run sets things up in ways that cannot be captured.
            self._enqueue()
            self._cuda.synchronize()
            # A CUDA graph can hold neither the DLA's work nor a wait for a size.
            if not self.facts.get("dla_layers") and not self._varying:
                self._graph = self._cuda.capture(self._enqueue)
            self._has_run = True
        self._spoil_outputs()
        self._launch()
        return self._read_outputs()

    def time(self, seconds: float) -> Tuple[Fields, Arrays]:
        started = time.perf_counter()
        typical = timing.warm_up(self._latencies, seconds / 4, least=timing.GPU_WARM_UP_SECONDS)
        self._spoil_outputs()
        latency = timing.measure(self._latencies, timing.block_size(typical), seconds)
        figures = latency_fields(latency, started)
        outputs = self._read_outputs()
        self._runs = runs = max(2, int(_SUSTAINED_MS / typical))
        sustained = timing.measure(
            lambda count: [self._sustained(runs) for _ in range(count)], 1, seconds / 2
        )
        end_to_end = timing.measure(self._round_trips, timing.block_size(typical), seconds / 4)
        figures.update(
            method="cuda-events" if self._graph is None else "cuda-events, graph replay",
            sustained_ms=sustained.median,
            memory_bytes=self._memory_bytes(),
            end_to_end_ms=end_to_end.median,
            launch_bound=not self._varying and median(self._queueing_ms) > _LAUNCH_BOUND * sustained.median,
        )
        return figures, outputs

    def exercise(self) -> int:
        self.exercised_ms.append(self._sustained(self._runs))
        return self._runs + 1

    def profile(self, seconds: float) -> List[Tuple[str, float]]:
        """On a context of its own, since a profiler slows every later run of the one that it is given to."""
        # TensorRT 8 gives an engine with varying sizes only one context.
        context, times = self._context if self._varying else self._new_context(), LayerTimes(self._calls.trt)
        self._profiled = times  # which the context still calls
        context.profiler = times.profiler
        execute = partial(context.execute_v2, list(self._addresses.values()))

        def run() -> List[Tuple[str, float]]:
            with times.listening():
                has_run = self._execute() if self._varying else execute()
                self._cuda.synchronize()
            if not has_run:
                raise self._logger.failure("profile the engine")
            return times.take()

        return layer_medians(run, seconds)

    def time_streams(self, count: int, seconds: float) -> Tuple[Fields, Arrays]:
        if self._varying and count > 1:
            raise Failure(
                'the size of "{}" depends on the data, so the engine runs on one stream. '
                "Leave --streams out, or stop the net before it with --output.".format(min(self._varying))
            )
        inputs = {name: buffer.host for name, buffer in self._inputs.items()}
        lanes = [self]
        try:
            while len(lanes) < count:
                cuda = lanes[-1]._cuda.sibling()
                lanes.append(TensorRTEngine(cuda, self._calls, self._logger, self._engine, [], self.facts))
                lanes[-1].infer(inputs)
            for lane in lanes:
                lane._spoil_outputs()
            latencies: List[float] = []

            def sample(rounds: int) -> List[float]:
                return [self._together(lanes, latencies) for _ in range(rounds)]

            timing.warm_up(sample, seconds / 4)
            del latencies[:]
            figures = {
                "sustained_ms": timing.measure(sample, 1, seconds).median,
                "median_ms": median(latencies),
            }
            return figures, {
                "{}/{}".format(index, name): values
                for index, lane in enumerate(lanes)
                for name, values in lane._read_outputs().items()
            }
        finally:
            for lane in lanes[1:]:
                lane.close()

    def close(self) -> None:
        self._cuda.synchronize()
        if self._graph is not None:
            self._cuda.discard(self._graph)
        del self._execute, self._context, self._engine
        for buffer in (*self._inputs.values(), *self._outputs.values()):
            self._cuda.release(buffer)
        for output in self._varying.values():
            output.release()

    def _memory_bytes(self) -> int:
        """The engine with its weights, its scratch memory, and its inputs and outputs."""
        has_newer = hasattr(self._engine, "device_memory_size_v2")
        scratch = self._engine.device_memory_size_v2 if has_newer else self._engine.device_memory_size
        buffers = (*self._inputs.values(), *self._outputs.values())
        return int(self.facts["bytes"] + scratch + sum(buffer.host.nbytes for buffer in buffers))

    def _new_context(self) -> Any:
        with self._logger.listening():
            context = self._engine.create_execution_context()
        if context is None:
            raise self._logger.failure("make an execution context")
        # The details that the inspector reads would otherwise be spelt out for NVTX at every launch.
        if hasattr(context, "nvtx_verbosity"):
            context.nvtx_verbosity = self._calls.trt.ProfilingVerbosity.NONE
        for name, output in self._varying.items():
            context.set_output_allocator(name, output.allocator)
        return context

    def _together(self, lanes: List["TensorRTEngine"], latencies: List[float]) -> float:
        """The wall clock's time for each inference, while every lane is kept busy."""
        pairs = [lane._event_pairs(1)[0] for lane in lanes]
        began = time.perf_counter()
        for lane, (start, _) in zip(lanes, pairs):
            lane._cuda.record(start)
        for _ in range(self._runs):
            for lane in lanes:
                lane._launch()
        for lane, (_, end) in zip(lanes, pairs):
            lane._cuda.record(end)
        for lane in lanes:
            lane._cuda.synchronize()
        elapsed = (time.perf_counter() - began) * 1000
        latencies.extend(self._cuda.elapsed_ms(start, end) / self._runs for start, end in pairs)
        return elapsed / (self._runs * len(lanes))

    def _enqueue(self) -> None:
        if not self._execute():
            raise self._logger.failure("run the engine")

    def _launch(self) -> None:
        if self._graph is None:
            self._enqueue()
        else:
            self._cuda.replay(self._graph)

    def _spoil_outputs(self) -> None:
        """So that a run which writes nothing cannot pass on an earlier run's answer."""
        for buffer in self._outputs.values():
            buffer.host[...] = np.nan if buffer.host.dtype.kind == "f" else 0
            self._cuda.upload(buffer)
        for output in self._varying.values():
            output.forget()
        self._cuda.synchronize()

    def _download(self) -> None:
        for buffer in self._outputs.values():
            self._cuda.download(buffer)
        for output in self._varying.values():
            output.download()
        self._cuda.synchronize()

    def _read_outputs(self) -> Arrays:
        self._download()
        outputs = {name: buffer.host.copy() for name, buffer in self._outputs.items()}
        outputs.update((name, output.values()) for name, output in self._varying.items())
        return outputs

    def _event_pairs(self, count: int) -> List[Tuple[Any, Any]]:
        while len(self._events) < 2 * count:
            self._events.append(self._cuda.event())
        return list(zip(self._events[:count], self._events[count:]))

    def _latencies(self, count: int) -> List[float]:
        """An event pair round each inference. All are queued before any is awaited."""
        pairs = self._event_pairs(count)
        for start, end in pairs:
            self._cuda.record(start)
            self._launch()
            self._cuda.record(end)
        self._cuda.synchronize()
        return [self._cuda.elapsed_ms(start, end) for start, end in pairs]

    def _sustained(self, runs: int) -> float:
        """Many inferences inside one pair, so that the events' own cost vanishes."""
        ((start, end),) = self._event_pairs(1)
        # One goes ahead, so that the GPU is not found idle. Only its launch is timed, as later ones may
        # wait for room in the queue.
        began = time.perf_counter()
        self._launch()
        self._queueing_ms.append((time.perf_counter() - began) * 1000)
        self._cuda.record(start)
        for _ in range(runs):
            self._launch()
        self._cuda.record(end)
        self._cuda.synchronize()
        return self._cuda.elapsed_ms(start, end) / runs

    def _round_trips(self, count: int) -> List[float]:
        """Copy in, infer, copy out and wait, by the host's clock."""
        samples = []
        for _ in range(count):
            began = time.perf_counter()
            for buffer in self._inputs.values():
                self._cuda.upload(buffer)
            self._launch()
            self._download()
            samples.append((time.perf_counter() - began) * 1000)
        return samples
