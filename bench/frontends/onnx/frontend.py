"""An ONNX file, with every size fixed."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from bench.errors import BenchError, did_you_mean
from bench.frontends.base import (
    DEFAULT_OPSET,
    CaffeProgram,
    ImportOptions,
    Input,
    NotInCaffe,
    Summary,
    Tap,
    Trace,
    size_problem,
)
from bench.frontends.onnx.counting import known_shapes, needed_shapes, summarize_nodes
from bench.frontends.onnx.inputs import fixed_batch, resolve_inputs
from bench.frontends.onnx.probe import ProbeError, evaluate
from bench.frontends.onnx.reading import read_graph
from bench.frontends.onnx.rebatch import batch_fault, with_batch
from bench.graph import Graph, Shape, live_nodes, node_name, reads
from bench.seeding import seeded_inputs

_SOFTMAXES = ("Softmax", "LogSoftmax", "ArgMax")
_PASSES_ALONG = ("Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Cast")
_REDUCED_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


class OnnxFrontend:
    format = "onnx"

    def __init__(self, path: Path, options: ImportOptions) -> None:
        if options.stages:
            raise BenchError(f"{path}: --stage is for Caffe definitions. Leave it out.")
        self._path, self._options = path, options
        self._file = self._cut(read_graph(path))
        self._sized: dict[int | None, tuple[Graph, dict[str, Input], dict[str, Shape]]] = {}
        self._at(None)

    def summary(self, batch: int | None) -> Summary:
        graph, inputs, shapes = self._at(batch)
        size = (*next(iter(inputs.values())).shape, 1)[0]
        layers = summarize_nodes(graph, shapes, size)
        outputs = {output.name: shapes[output.name] for output in graph.skeleton.graph.output}
        return Summary(
            size, inputs, outputs, layers, sum(layer.parameters for layer in layers), self._warnings()
        )

    def graph(self, batch: int | None, opset: int = DEFAULT_OPSET, logits: bool = False) -> Graph:
        """The file keeps its own opset."""
        graph, inputs, shapes = self._at(batch)
        outputs = [output.name for output in graph.skeleton.graph.output]
        extra = [name for name in _logits(graph) if logits and name in shapes and name not in inputs]
        return _with_outputs(graph, dict.fromkeys(outputs + extra), shapes)

    def caffe_program(self, batch: int | None) -> CaffeProgram:
        raise NotInCaffe("Caffe does not run ONNX files")

    def trace(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Trace:
        """Leaves out constants, sizes, and tensors whose shapes depend on the data."""
        graph, inputs, shapes = self._at(batch)
        types, varying = graph.inferred_types(), set(inputs)
        outputs = {output.name for output in graph.skeleton.graph.output}
        taps = []
        for node in graph.skeleton.graph.node:
            if node.op_type != "Shape" and varying.intersection(reads(node)):
                varying.update(node.output)
            for name in node.output:
                is_float = name in types and types[name].elem_type == onnx.TensorProto.FLOAT
                if name in outputs or (name in varying and name in shapes and is_float):
                    taps.append(Tap(node_name(node), node.op_type, name, name, shapes[name]))
        return Trace(_with_outputs(graph, [tap.tensor for tap in taps], shapes), taps)

    def traced_caffe_program(self, batch: int | None) -> CaffeProgram:
        return self.caffe_program(batch)

    def nodes_by_layer(self, batch: int | None, opset: int = DEFAULT_OPSET) -> dict[str, list[str]]:
        return {name: [name] for name in map(node_name, self._at(batch)[0].skeleton.graph.node)}

    def fingerprint(self) -> str:
        return self._file.sha256()

    def _cut(self, graph: Graph) -> Graph:
        wanted = self._options.outputs
        if not wanted:
            return graph
        tensors = {name for node in graph.skeleton.graph.node for name in node.output}
        for name in wanted:
            if name not in tensors:
                raise BenchError(
                    f'{self._path}: --output "{name}" is not a tensor that the graph computes.'
                    f"{did_you_mean(name, tensors)} `bench show` lists them."
                )
        cut = _with_outputs(graph, dict.fromkeys(wanted), {})
        needed = live_nodes(cut.skeleton.graph.node, wanted)[1]
        inputs = [value for value in graph.skeleton.graph.input if value.name in needed]
        if not inputs:
            raise BenchError(f"{self._path}: that --output depends on no input. Choose another.")
        del cut.skeleton.graph.input[:]
        cut.skeleton.graph.input.extend(inputs)
        return cut

    def _at(self, batch: int | None) -> tuple[Graph, dict[str, Input], dict[str, Shape]]:
        if batch not in self._sized:
            inputs = resolve_inputs(self._path, self._file, self._options, batch)
            try:
                graph = self._rebatched(inputs)
                self._sized[batch] = graph, inputs, self._shapes(graph, inputs)
            except (ProbeError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                raise BenchError(
                    f"{self._path}: it does not run: {error}. Check --input-shape, or export it again."
                ) from None
        return self._sized[batch]

    def _rebatched(self, inputs: dict[str, Input]) -> Graph:
        old, new = fixed_batch(self._file), next(iter(inputs.values())).shape[:1]
        if old is None or (old,) == new:
            return _with_inputs(self._file, inputs)
        graph = _with_inputs(with_batch(self._file, old, new[0]), inputs)
        self._inferred_shapes(graph)
        before = resolve_inputs(self._path, self._file, self._options, old)
        if fault := batch_fault(_with_inputs(self._file, before), before, graph, inputs):
            raise BenchError(
                f"{self._path}: the file is fixed at batch {old} and cannot be given batch {new[0]}: "
                f"{fault}. Use --batch {old}, or export it with a dynamic batch."
            )
        return graph

    def _inferred_shapes(self, graph: Graph) -> dict[str, Shape]:
        shapes = known_shapes(graph)
        for name, shape in shapes.items():
            if 0 not in shape and (problem := size_problem(shape)):
                raise BenchError(
                    f'{self._path}: the tensor "{name}" {problem}. Check the batch and --input-shape.'
                )
        return shapes

    def _shapes(self, graph: Graph, inputs: dict[str, Input]) -> dict[str, Shape]:
        shapes = self._inferred_shapes(graph)
        wanted = (
            [output.name for output in graph.skeleton.graph.output] + _logits(graph) + needed_shapes(graph)
        )
        if unknown := dict.fromkeys(name for name in wanted if name not in shapes):
            (values,) = evaluate(_with_outputs(graph, unknown, {}), seeded_inputs(inputs))
            shapes |= {name: array.shape for name, array in values.items()}
        return shapes

    def _warnings(self) -> list[str]:
        graph = self._file.skeleton.graph
        if any(t.data_type in _REDUCED_TYPES for t in graph.initializer) or any(
            "Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in graph.node
        ):
            return [
                f"{self._path}: it has fp16 or quantised layers, which run as written whatever the cell's "
                "precision. To compare precisions, export it in fp32."
            ]
        return []


def _with_inputs(graph: Graph, inputs: Mapping[str, Input]) -> Graph:
    """The outputs lose their declared shapes, which may hold the old sizes."""
    sized = graph.rewritten(graph.skeleton.graph.node, graph.weights)
    del sized.skeleton.graph.input[:]
    sized.skeleton.graph.input.extend(
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), spec.shape)
        for name, spec in inputs.items()
    )
    for output in sized.skeleton.graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return sized


def _with_outputs(graph: Graph, names: Iterable[str], shapes: Mapping[str, Shape]) -> Graph:
    types = graph.inferred_types()
    outputs = (
        helper.make_tensor_value_info(name, types[name].elem_type, shapes.get(name))
        if name in types and types[name].elem_type
        else helper.make_empty_tensor_value_info(name)
        for name in names
    )
    source = graph.skeleton.graph
    return graph.with_ports(source.input, outputs).rewritten(source.node, graph.weights)


def _logits(graph: Graph) -> list[str]:
    near_output = {output.name for output in graph.skeleton.graph.output}
    logits = []
    for node in reversed(graph.skeleton.graph.node):
        if near_output.intersection(node.output) and node.op_type in _SOFTMAXES + _PASSES_ALONG:
            near_output.update(node.input[:1])
            logits += node.input[:1] if node.op_type in _SOFTMAXES else []
    return logits
