"""Finds the right answers: recorded from Caffe, else from live Caffe, else from ONNX Runtime."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from bench.accuracy.recorded import recorded_outputs
from bench.devices.config import Device, find_device
from bench.devices.connection import Connection
from bench.devices.link import AgentError
from bench.errors import BenchError
from bench.frontends.base import CaffeProgram, Frontend, NotInCaffe
from bench.graph import Array, Graph
from bench.workloads.workload import Workload

T = TypeVar("T")
Source = Literal["caffe", "caffe-recorded", "onnxruntime"]


@dataclass(frozen=True)
class Reference:
    source: Source | None  # None where nothing could run the net
    outputs: dict[str, Array]
    warning: str | None = None
    ignores_input: bool = False


class References:
    """Starts Caffe only when it is needed, and remembers a workload's answers while the workload lives."""

    def __init__(self, cancel: threading.Event | None = None) -> None:
        self._cancel = cancel
        self._known: WeakKeyDictionary[Frontend, dict[tuple[object, ...], Reference]] = WeakKeyDictionary()

    def get(self, workload: Workload, batch: int) -> Reference:
        known, key = (
            self._known.setdefault(workload.frontend, {}),
            (batch, workload.loudness, *workload.chosen.items()),
        )
        if key not in known:
            known[key] = self._find(workload, batch)
        return known[key]

    def consult(
        self,
        workload: Workload,
        program: Callable[[], CaffeProgram],
        graph: Callable[[], Graph],
        ask: Callable[[Connection, Source], T],
    ) -> tuple[Source | None, T | None, str | None]:
        """Puts `ask` to the best judge that can run the net. Gives who it was, the answer and a warning."""
        warning = None
        if node := workload.summary().random_node:
            return (
                None,
                None,
                (
                    f"Nothing checks this figure, as the node {node} draws random numbers. "
                    "To check the rest, stop before that node with --output."
                ),
            )
        if workload.frontend.format == "caffe":
            if isinstance(caffe := self._caffe, str):
                why = caffe
            else:
                try:
                    caffe.build_caffe(program())
                    answer = ask(caffe, "caffe")
                    caffe.release()
                    return "caffe", answer, None
                except NotInCaffe as error:
                    why = f"Stock Caffe cannot judge it: {error}. Stop before that layer with --output."
                except AgentError as error:
                    why = f"Caffe could not run it: {error}"
            warning = f"Checked against ONNX Runtime, which tests the engine but not the import. {why}"
        try:
            cpu = Connection(Device("reference", backend="onnxruntime"), self._cancel)
        except BenchError as error:  # its advice is about devices.toml, which has no such device
            cause = str(error).partition(": ")[2].partition("\n")[0]
            return (
                None,
                None,
                f"Nothing checks this figure, as ONNX Runtime did not start on the host: {cause}",
            )
        try:
            with cpu:
                # With no fusion, ours or its own, so that it judges an ONNX Runtime cell too.
                cpu.build(graph(), as_written=True)
                return "onnxruntime", ask(cpu, "onnxruntime"), warning
        except AgentError as error:
            return None, None, f"Nothing checks this figure, as ONNX Runtime cannot run the net: {error}"

    def consult_on_outputs(
        self, workload: Workload, batch: int, ask: Callable[[Connection, Source], T]
    ) -> tuple[Source | None, T | None, str | None]:
        """On the net as a cell builds it."""
        frontend = workload.frontend
        return self.consult(
            workload, lambda: frontend.caffe_program(batch), lambda: frontend.graph(batch, logits=True), ask
        )

    def close(self) -> None:
        if isinstance(caffe := vars(self).get("_caffe"), Connection):
            caffe.close()

    @cached_property
    def _caffe(self) -> Connection | str:
        """Or why there is none."""
        try:
            return open_caffe(self._cancel)
        except BenchError as error:
            return str(error)

    def _find(self, workload: Workload, batch: int) -> Reference:
        if outputs := recorded_outputs(workload, batch):
            return Reference("caffe-recorded", outputs)
        _, reference, warning = self.consult_on_outputs(
            workload, batch, lambda connection, source: _ask(connection, source, workload, batch)
        )
        reference = reference or Reference(None, {})
        return replace(reference, warning=reference.warning or warning)


def open_caffe(cancel: threading.Event | None = None) -> Connection:
    device = find_device("caffe")
    if device.backend != "caffe":
        raise BenchError(
            'The device "caffe" has another backend. Set backend = "caffe" for it in devices.toml.'
        )
    return Connection(device, cancel)


def _ask(connection: Connection, source: Source, workload: Workload, batch: int) -> Reference:
    """Asks twice, since a dead net with biases gives a varied answer that is the same for any input."""
    feeds = [workload.inputs(batch, seed) for seed in ("", "/other")]
    outputs = connection.infer(feeds[0])
    with_nan = [name for name, values in outputs.items() if np.isnan(values).any()]
    if with_nan and workload.summary(batch).has_windows_past_the_edge:
        # Caffe's average of a window past the edge is 0/0. The check leaves those places out.
        with_nan = [name for name in with_nan if np.isnan(outputs[name]).all()]
    if with_nan:
        warning = f'Nothing checks this figure, as {source} itself gives NaN in "{with_nan[0]}".'
        return Reference(None, {}, f"{warning} Check the weights and --input.")
    is_deaf = not _are_equal(*feeds) and _are_equal(outputs, connection.infer(feeds[1]))
    return Reference(source, outputs, ignores_input=is_deaf)


def _are_equal(first: dict[str, Array], second: dict[str, Array]) -> bool:
    return all(np.array_equal(values, second[name]) for name, values in first.items())
