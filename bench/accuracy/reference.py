"""Finds the right answers: recorded from Caffe, else from live Caffe, else from ONNX Runtime."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from bench.accuracy.recorded import recorded_outputs
from bench.devices.config import Device, find_device
from bench.devices.connection import Connection
from bench.devices.link import AgentError
from bench.errors import BenchError
from bench.frontends.base import NotInCaffe
from bench.graph import Array
from bench.workloads.workload import Workload

Source = Literal["caffe", "caffe-recorded", "onnxruntime"]


@dataclass(frozen=True)
class Reference:
    source: Source | None  # None where nothing could run the net
    outputs: dict[str, Array]
    warning: str | None = None
    ignores_input: bool = False


class References:
    """Starts Caffe only when it is needed, and remembers the last workload's answers."""

    def __init__(self) -> None:
        self._workload: Workload | None = None
        self._by_batch: dict[int, Reference] = {}

    def get(self, workload: Workload, batch: int) -> Reference:
        if workload is not self._workload:
            self._workload, self._by_batch = workload, {}
        if batch not in self._by_batch:
            self._by_batch[batch] = self._find(workload, batch)
        return self._by_batch[batch]

    def close(self) -> None:
        if isinstance(caffe := vars(self).get("_caffe"), Connection):
            caffe.close()

    @cached_property
    def _caffe(self) -> Connection | str:
        """Or why there is none."""
        try:
            return open_caffe()
        except BenchError as error:
            return str(error)

    def _find(self, workload: Workload, batch: int) -> Reference:
        if outputs := recorded_outputs(workload, batch):
            return Reference("caffe-recorded", outputs)
        if workload.frontend.format != "caffe":
            return _from_onnxruntime(workload, batch, None)
        if isinstance(self._caffe, str):
            why = self._caffe
        else:
            try:
                self._caffe.build_caffe(workload.frontend.caffe_program(batch))
                return _ask(self._caffe, "caffe", workload, batch)
            except NotInCaffe as error:
                why = f"Stock Caffe cannot judge it: {error}. Stop before that layer with --output."
            except AgentError as error:
                why = f"Caffe could not run it: {error}"
        warning = f"Checked against ONNX Runtime, which tests the engine but not the import. {why}"
        return _from_onnxruntime(workload, batch, warning)


def open_caffe() -> Connection:
    device = find_device("caffe")
    if device.backend != "caffe":
        raise BenchError(
            'The device "caffe" has another backend. Set backend = "caffe" for it in devices.toml.'
        )
    return Connection(device)


def _ask(connection: Connection, source: Source, workload: Workload, batch: int) -> Reference:
    """Asks twice, since a dead net with biases gives a varied answer that is the same for any input."""
    outputs, others = (connection.infer(workload.inputs(batch, seed)) for seed in ("", "/other"))
    connection.release()
    is_deaf = all(np.array_equal(values, others[name]) for name, values in outputs.items())
    return Reference(source, outputs, ignores_input=is_deaf)


def _from_onnxruntime(workload: Workload, batch: int, warning: str | None) -> Reference:
    try:
        with Connection(Device("reference", backend="onnxruntime")) as cpu:
            # With no fusion, ours or its own, so that it judges an ONNX Runtime cell too.
            cpu.build(workload.frontend.graph(batch, logits=True), as_written=True)
            return replace(_ask(cpu, "onnxruntime", workload, batch), warning=warning)
    except AgentError as error:
        return Reference(None, {}, f"Nothing checks this figure, as ONNX Runtime cannot run the net: {error}")
