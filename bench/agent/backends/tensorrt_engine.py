"""Runs a TensorRT engine, and times it with CUDA events."""

from functools import partial
from typing import Any, List, Tuple

import numpy as np

from ..cuda import Cuda
from ..errors import Failure
from ..wire import Arrays, Fields
from .base import Engine, Profiler
from .tensorrt_calls import Calls
from .tensorrt_logs import LayerTimes
from .tensorrt_outputs import VaryingOutput


class TensorRTEngine(Engine):
    is_queued = True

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

    def set_inputs(self, inputs: Arrays) -> None:
        for name, buffer in self._inputs.items():
            buffer.host[...] = inputs[name]
            self._cuda.upload(buffer)
        if not self._has_run:
            self._run_for_the_first_time()

    def enqueue(self) -> None:
        if self._graph is None:
            self._launch_kernels()
        else:
            self._cuda.replay(self._graph)

    def wait(self) -> None:
        self._cuda.synchronize()

    def outputs(self) -> Arrays:
        self._download()
        outputs = {name: buffer.host.copy() for name, buffer in self._outputs.items()}
        outputs.update((name, output.values()) for name, output in self._varying.items())
        return outputs

    def forget_outputs(self) -> None:
        for buffer in self._outputs.values():
            buffer.host[...] = np.nan if buffer.host.dtype.kind == "f" else 0
            self._cuda.upload(buffer)
        for output in self._varying.values():
            output.forget()
        self._cuda.synchronize()

    def round_trip(self) -> None:
        for buffer in self._inputs.values():
            self._cuda.upload(buffer)
        self.enqueue()
        self._download()

    def marks(self, count: int) -> List[Any]:
        while len(self._events) < count:
            self._events.append(self._cuda.event())
        return self._events[:count]

    def record(self, mark: Any) -> None:
        self._cuda.record(mark)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        return self._cuda.elapsed_ms(start, end)

    def profiler(self) -> Profiler:
        """Returns a profiler, which uses a separate execution context where possible.

        Attaching a profiler to a context slows every later run on that context.
        """
        # TensorRT 8 gives an engine with varying sizes only one context.
        context, times = self._context if self._varying else self._new_context(), LayerTimes(self._calls.trt)
        self._profiled = times  # kept alive, because the context still calls its profiler
        context.profiler = times.profiler
        execute = partial(context.execute_v2, list(self._addresses.values()))

        def run() -> List[Tuple[str, float]]:
            with times.listening():
                has_run = self._execute() if self._varying else execute()
                self._cuda.synchronize()
            if not has_run:
                raise self._logger.failure("profile the engine")
            return times.take()

        return Profiler(run)

    def twin(self) -> Engine:
        if self._varying:
            raise Failure(
                'the size of "{}" depends on the data, so the engine runs on one stream. '
                "Leave --streams out, or stop the net before it with --output.".format(min(self._varying))
            )
        twin = TensorRTEngine(self._cuda.sibling(), self._calls, self._logger, self._engine, [], self.facts)
        twin.set_inputs({name: buffer.host for name, buffer in self._inputs.items()})
        return twin

    def close(self) -> None:
        self._cuda.synchronize()
        if self._graph is not None:
            self._cuda.discard(self._graph)
        del self._execute, self._context, self._engine
        for buffer in (*self._inputs.values(), *self._outputs.values()):
            self._cuda.release(buffer)
        for output in self._varying.values():
            output.release()

    def memory_bytes(self) -> int:
        """Returns the total size of the engine with its weights, its scratch memory and its I/O buffers."""
        has_newer = hasattr(self._engine, "device_memory_size_v2")
        scratch = self._engine.device_memory_size_v2 if has_newer else self._engine.device_memory_size
        buffers = (*self._inputs.values(), *self._outputs.values())
        return int(self.facts["bytes"] + scratch + sum(buffer.host.nbytes for buffer in buffers))

    def _new_context(self) -> Any:
        with self._logger.listening():
            context = self._engine.create_execution_context()
        if context is None:
            raise self._logger.failure("make an execution context")
        # Otherwise TensorRT would format the detailed layer information for NVTX at every launch.
        if hasattr(context, "nvtx_verbosity"):
            context.nvtx_verbosity = self._calls.trt.ProfilingVerbosity.NONE
        for name, output in self._varying.items():
            context.set_output_allocator(name, output.allocator)
        return context

    def _run_for_the_first_time(self) -> None:
        """Runs the engine once and then tries to capture a CUDA graph.

        The first run does set-up work that a CUDA graph cannot capture.
        """
        self._launch_kernels()
        self._cuda.synchronize()
        # A CUDA graph cannot capture work on the DLA, or the wait for a size that depends on the data.
        if not self.facts.get("dla_layers") and not self._varying:
            self._graph = self._cuda.capture(self._launch_kernels)
        self._has_run = True
        replays = self._graph is not None
        self.method = "cuda-events, graph replay" if replays else "cuda-events"
        if not self._varying:  # an output of varying size makes every launch wait for the GPU anyway
            self.launch_remedy = "Use a larger batch" if replays else "Use a larger batch, or cuda-bindings"

    def _launch_kernels(self) -> None:
        if not self._execute():
            raise self._logger.failure("run the engine")

    def _download(self) -> None:
        for buffer in self._outputs.values():
            self._cuda.download(buffer)
        for output in self._varying.values():
            output.download()
        self._cuda.synchronize()
