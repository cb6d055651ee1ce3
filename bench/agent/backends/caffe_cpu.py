"""The backend for BVLC Caffe on the CPU, which serves as the reference and as a baseline."""

import ctypes
import os
import tempfile
import time
from typing import Any, Dict

from ..wire import Arrays, Fields, Message, receive
from .base import Abilities, Backend, CpuEngine, Engine, LayerTimes, Profiler, import_runtime


class CaffeEngine(CpuEngine):
    def __init__(self, net: Any, blobs: Dict[str, str], facts: Fields, after: Dict[str, str]) -> None:
        self._net = net
        names = list(net._layer_names)
        places = {name: index for index, name in enumerate(names)}
        # A blob is copied out before a later layer can write over it.
        self._stops: Dict[int, Dict[str, str]] = {}
        for name, blob in blobs.items():
            self._stops.setdefault(places[after.get(name, names[-1])], {})[name] = blob
        self.facts = facts

    def run(self, inputs: Arrays) -> Arrays:
        # Set the inputs on every run, because an in-place layer may overwrite them.
        for name, values in inputs.items():
            self._net.blobs[name].data[...] = values
        outputs, start = {}, 0
        for stop, blobs in sorted(self._stops.items()):
            self._net._forward(start, stop)
            outputs.update({name: self._net.blobs[blob].data.copy() for name, blob in blobs.items()})
            start = stop + 1
        return outputs

    def profiler(self) -> Profiler:
        return Profiler(self._layer_times)

    def _layer_times(self) -> LayerTimes:
        times = []
        for index, name in enumerate(self._net._layer_names):
            start = time.perf_counter()
            self._net._forward(index, index)
            times.append((name, (time.perf_counter() - start) * 1000))
        return times


class CaffeBackend(Backend):
    setup_advice = (
        "Without Caffe, your own nets are checked against ONNX Runtime; the built-in ones include Caffe's "
        "outputs.",
        "`bench install-caffe` needs micromamba, x86-64 Linux and 2 GB.",
        "To use a pycaffe that you have: bench devices add caffe --python PATH",
    )

    def __init__(self, options: Fields) -> None:
        os.environ.setdefault("GLOG_minloglevel", "2")
        self._caffe = import_runtime("caffe", "Caffe", "`bench install-caffe` sets it up.")
        self._caffe.set_mode_cpu()
        # Caffe's only threads are those of its BLAS library.
        self._blas = ctypes.CDLL(self._caffe._caffe.__file__)
        self._threads = getattr(self._blas, "openblas_get_num_threads", lambda: None)()

    def abilities(self) -> Abilities:
        return Abilities(
            "caffe",
            self._caffe.__version__,
            refusals={} if self._threads else {"threads": "this Caffe was not built with OpenBLAS"},
            graph="caffe",
            opset=None,
            options=("threads",) if self._threads else (),
            has_profiler=True,
            details={"threads": self._threads} if self._threads else {},
        )

    def build(self, request: Message) -> Engine:
        start = time.perf_counter()
        if self._threads:
            self._blas.openblas_set_num_threads(request.fields.get("threads") or self._threads)
        if request.fields.get("path"):
            with open(request.fields["path"], "rb") as file:
                request = receive(file)
        with tempfile.NamedTemporaryFile(suffix=".prototxt") as definition:
            definition.write(request.payload)
            definition.flush()
            net = self._caffe.Net(definition.name, self._caffe.TEST)
        parameters = net.params
        for key, values in request.arrays.items():
            layer, index = key.rsplit("/", 1)
            blob = parameters[layer][int(index)].data
            if blob.shape != values.shape:
                raise ValueError(f"Caffe wants {blob.shape} for {key}, not {values.shape}")
            blob[...] = values
        size = sum(values.nbytes for values in request.arrays.values())
        seconds = time.perf_counter() - start
        facts = {"bytes": size, "build_seconds": seconds, "load_seconds": seconds}
        return CaffeEngine(net, request.fields["blobs"], facts, request.fields.get("after") or {})
