"""Runs a graph on the host with ONNX Runtime, to find values and shapes that cannot be inferred."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np

from bench.agent.backends.onnxruntime_limits import limit_behind
from bench.agent.hardware import saturates_8_bit_sums, usable_cores
from bench.core.external import MIN_EXTERNAL_BYTES, Chunks, apart, is_large, release_mapped
from bench.core.graph import Array, Graph
from bench.core.net import Input, Needed
from bench.frontends.onnx.lowering import constants_of
from bench.frontends.onnx.traits import plugin_problem
from bench.inputs.generating import described

# Where each 8-bit product takes its weights, their zero point, and the zero point of its other input.
_INTEGER_PRODUCTS = {
    "MatMulInteger": (1, 3, 2),
    "ConvInteger": (1, 3, 2),
    "MatMulIntegerToFloat": (1, 5, 4),
    "DynamicQuantizeMatMul": (1, 3, None),
    "QAttention": (1, 7, 6),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (3, 5, 2)),
}


class ProbeError(Exception):
    """ONNX Runtime could not run the graph."""


class CannotLoad(ProbeError):
    """ONNX Runtime rejected the graph while loading it, before it was given any input."""


class Probe:
    """Runs a graph on the host's CPU.

    Q/DQ nodes are computed in floating point, as ONNX defines them, and are never fused into integer kernels.
    """

    def __init__(self, graph: Graph, is_optimized: bool = True) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if not is_optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.intra_op_num_threads = usable_cores()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        # Threads that spin between runs would take CPU time from data decoding and disturb a device's timing.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._names = [output.name for output in graph.skeleton.graph.output]
        with _explained(CannotLoad):
            model = b"".join(self._chunks(without_saturation(graph), options))
            # ReluQuantRewrite wrongly drops a ReLU before an fp8 QuantizeLinear, as if fp8 were unsigned.
            self._session = onnxruntime.InferenceSession(
                model, options, ["CPUExecutionProvider"], disabled_optimizers=["ReluQuantRewrite"]
            )
        release_mapped()

    def _chunks(self, graph: Graph, options: Any) -> Chunks:
        """Returns the model. The weights of a large one are handed over as arrays."""
        import onnxruntime

        if not is_large(graph):
            return graph.chunks()
        arrays = {name: array for name, array in graph.weights.items() if array.nbytes >= MIN_EXTERNAL_BYTES}
        self._values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in arrays.values()]
        options.add_external_initializers(list(arrays), self._values)
        # Folding constants would make another copy of the weights.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        # Otherwise every layer's weights are dequantised before the first layer runs.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        return apart(graph, "weights").model

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        with _explained():
            values = self._session.run(self._names, dict(feed))
            return dict(zip(self._names, map(np.asarray, values), strict=True))


def without_saturation(graph: Graph) -> Graph:
    """Returns a graph that computes the same, and whose 8-bit products are exact on this CPU.

    Without VNNI, x86 saturates sums of unsigned values times signed weights. So those weights become
    unsigned.
    """
    if not (
        saturates_8_bit_sums() and any(n.op_type in _INTEGER_PRODUCTS for n in graph.skeleton.graph.node)
    ):
        return graph
    value, weights, nodes = (
        constants_of(graph),
        dict(graph.weights),
        deepcopy(list(graph.skeleton.graph.node)),
    )
    for node in (node for node in nodes if node.op_type in _INTEGER_PRODUCTS):
        kernel, zero, other = _INTEGER_PRODUCTS[node.op_type]
        names = [*node.input, *[""] * (zero + 1 - len(node.input))]
        signed = [value(names[kernel]), value(names[zero]) if names[zero] else np.zeros((), np.int8)]
        is_signed = [own is not None and own.dtype == np.int8 for own in (*signed, value(names[other or 0]))]
        if is_signed == [True, True, False] and (other is None or names[other]):
            for index, own in zip((kernel, zero), signed, strict=True):
                names[index] = f"{names[index]}:unsigned"
                weights[names[index]] = np.asarray(np.asarray(own).view(np.uint8) ^ np.uint8(128))
            node.input[:] = names
    return graph.rewritten(nodes, weights)


def evaluate(graph: Graph, *feeds: Mapping[str, Array]) -> list[dict[str, Array]]:
    return list(map(Probe(graph, is_optimized=False).run, feeds))


@contextmanager
def _explained(kind: type[ProbeError] = ProbeError) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base class
        # Remove the error code and the C++ file and signature.
        message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+:\d+ .*? was false\.", "", str(error))
        raise kind(" ".join(message.split())[:800].rstrip(".")) from None


def failing_node(error: Exception) -> tuple[str, str]:
    """Returns the node that ONNX Runtime's error names, if any, and the cause without the C++ signature."""
    name, _, cause = str(error).partition("Name:'")[2].partition("' Status Message: ")
    return name, re.sub(r"^/\S+:\d+ .*\) (const )?", "", cause or str(error))[:300]


def needed_inputs(inputs: Mapping[str, Input]) -> str | None:
    needed = {name: spec.fill.why for name, spec in inputs.items() if isinstance(spec.fill, Needed)}
    if not needed:
        return None
    name, why = next(iter(needed.items()))
    flags = " ".join(f"--input {name}=VALUE" for name in needed)
    return f'no value can be guessed for the input "{name}", as {why}. Give {flags}, or --inputs FILE.npz.'


def why_it_fails(graph: Graph, inputs: Mapping[str, Input], error: Exception) -> str:
    if problem := plugin_problem(graph):
        return f"{problem}."
    if limit := limit_behind(str(error)):
        return limit
    if isinstance(error, CannotLoad):
        if "not supported" in str(error):
            return f"ONNX Runtime does not support this net: {error}. Export it without that feature."
    elif problem := needed_inputs(inputs):
        return problem
    elif values := described(inputs):
        tried = "; ".join(f'"{name}" {words}' for name, words in values.items())
        return f"it does not run: {error}. Its inputs were {tried}. Check --input and --input-shape."
    return f"it does not run: {error}. Check --input-shape, or export it again."
