"""Reduces every output to plain tensors, and finds the tensors to check when an output cannot be compared."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from bench.core.errors import BenchError
from bench.core.graph import Graph, downstream, node_name, reads
from bench.core.notices import Notice, Warn

_SOFTMAXES = ("Softmax", "LogSoftmax", "ArgMax")
_PASSES_ALONG = ("Identity", "Reshape", "Flatten", "Transpose", "Squeeze", "Cast")
_WRAPPERS = ("ZipMap", "SequenceConstruct", "SequenceInsert", "SequenceEmpty", "Optional")
_OTHER_CONTAINERS = ("SplitToSequence", "SequenceErase", "SequenceMap")
_SELECTORS = ("NonMaxSuppression", "TopK", "NonZero", "Unique", "Compress")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UNDEFINED)


def output_names(graph: Graph) -> list[str]:
    return [output.name for output in graph.skeleton.graph.output]


def plain_outputs(path: Path, graph: Graph) -> tuple[list[str], list[Notice]]:
    """Returns the output tensors, with sequences and maps unwrapped, and warnings about any changes."""
    source, types = graph.skeleton.graph, graph.inferred_types()
    makers = {name: node for node in source.node for name in node.output}
    containers = {v.name for v in source.output if v.type.WhichOneof("value") not in (None, "tensor_type")}

    def behind(name: str, output: str) -> Iterator[str]:
        node = makers.get(name)
        kind = node.op_type if node else ""
        is_wrapped = kind in _WRAPPERS or (kind == "Identity" and name in containers)
        if node and is_wrapped:
            if kind in ("Identity", "SequenceInsert"):
                containers.add(node.input[0])
            for part in node.input[: 2 if kind == "SequenceInsert" else None]:
                yield from behind(part, output)
        elif name in containers or kind in _OTHER_CONTAINERS:
            raise BenchError(
                f'{path}: the output "{output}" is a sequence, map or optional, and only tensors can be '
                "checked. Name the tensors before it with --output, or export it with tensor outputs."
            )
        else:
            yield name

    tensors, warnings = [], []
    for output in source.output:
        parts = list(behind(output.name, output.name))
        usable = [name for name in parts if name not in types or is_plain(types[name].elem_type)]
        if len(usable) < len(parts) or not parts:
            warnings.append(Warn.OUTPUT_LEFT_OUT(path=path, output=output.name))
        elif parts != [output.name]:
            warnings.append(Warn.OUTPUT_UNWRAPPED(path=path, output=output.name, tensors=", ".join(parts)))
        tensors += usable
    if not tensors:
        name = source.output[0].name
        kind = TensorProto.DataType.Name(types[name].elem_type).lower() if types[name].elem_type else "empty"
        raise BenchError(
            f'{path}: the output "{name}" is {kind}, and only plain numbers can be checked. '
            "Cast it to float in the export, or name a tensor before it with --output."
        )
    return list(dict.fromkeys(tensors)), warnings


def is_plain(element: int) -> bool:
    dtype = helper.tensor_dtype_to_np_dtype(element or TensorProto.FLOAT)
    return dtype.kind in "fiub" and dtype.isbuiltin == 1


def tensors_to_check(graph: Graph) -> list[str]:
    """Returns the inputs of a selection step such as NMS, and of any softmax or argmax near the end."""
    selection = selection_of(graph)
    before = selection.before if selection else []
    near_the_end, logits = {*output_names(graph), *before}, list[str]()
    for node in reversed(graph.skeleton.graph.node):
        if near_the_end.intersection(node.output) and node.op_type in _SOFTMAXES + _PASSES_ALONG:
            near_the_end.update(node.input[:1])
            if node.op_type in _SOFTMAXES:
                logits += node.input[:1]
    return before + logits


@dataclass(frozen=True)
class Selection:
    """A step such as NMS, in which tiny rounding errors change which values are output and their order."""

    node: str
    nodes: list[onnx.NodeProto]  # all the nodes between `before` and `outputs`
    before: list[str]  # the computed float tensors that `nodes` read
    outputs: list[str]

    @property
    def tensors(self) -> set[str]:
        return {name for node in self.nodes for name in node.output}


def selection_of(graph: Graph) -> Selection | None:
    """Returns the graph's selection step, or None if it has none.

    It also returns None if the step reads only graph inputs, since the engine and the reference then select
    from identical values.
    """
    source = graph.skeleton.graph
    if not any(node.op_type in _SELECTORS for node in source.node):
        return None
    inputs, types = {value.name for value in source.input}, graph.inferred_types()
    varying = downstream(source.node, inputs)
    floats = {name for name in varying - inputs if name not in types or types[name].elem_type in _FLOATS}
    rounded = downstream(source.node, floats)
    steps = [node for node in source.node if node.op_type in _SELECTORS and rounded.intersection(node.input)]
    selected = {name for node in steps for name in node.output}
    for node in source.node:  # unlike `downstream`, this also follows Shape and Size
        if selected.intersection(reads(node)):
            selected.update(node.output)
    outputs = [value.name for value in source.output if value.name in selected]
    stops, needed, nodes = floats - selected, set(outputs), []
    for node in reversed(source.node):
        if needed.intersection(node.output) - stops:
            nodes.append(node)
            needed.update(reads(node))
    made = {name for node in nodes for name in node.output}
    needed -= made
    before = [name for node in source.node for name in node.output if name in needed]
    if not outputs or not before:
        return None
    return Selection(f'"{node_name(steps[0])}" ({steps[0].op_type})', nodes[::-1], before, outputs)
