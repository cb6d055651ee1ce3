"""The ONNX graph that passes between stages, with its weights stored separately as NumPy arrays.

Protobuf copies a tensor each time it is set, read or serialised. Keeping the weights out of protobuf lets
VGG-16 be rewritten, hashed, saved and sent without a second copy of its 553 MB.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, version_converter

from bench.core.errors import BenchError

Array = NDArray[Any]
Shape = tuple[int, ...]
MAX_PROTOBUF_BYTES = 2**31 - 1

_MODEL_GRAPH, _GRAPH_INITIALIZER, _TENSOR_RAW_DATA = 7, 5, 9


@dataclass(frozen=True)
class Graph:
    skeleton: onnx.ModelProto  # the model without the initializers that are held in `weights`
    weights: Mapping[str, Array]

    @classmethod
    def from_model(cls, model: onnx.ModelProto) -> "Graph":
        floats = [tensor for tensor in model.graph.initializer if tensor.data_type == tensor.FLOAT]
        others = [tensor for tensor in model.graph.initializer if tensor.data_type != tensor.FLOAT]
        graph = helper.make_graph(
            model.graph.node, model.graph.name or "net", model.graph.input, model.graph.output, others
        )
        graph.sparse_initializer.extend(model.graph.sparse_initializer)
        skeleton = helper.make_model(
            graph, opset_imports=model.opset_import, ir_version=model.ir_version, functions=model.functions
        )
        return cls(skeleton, {tensor.name: numpy_helper.to_array(tensor) for tensor in floats})

    def rewritten(self, nodes: Iterable[onnx.NodeProto], weights: Mapping[str, Array]) -> "Graph":
        """Returns a copy with new nodes and weights, dropping any that no output depends on."""
        skeleton = onnx.ModelProto()
        skeleton.CopyFrom(self.skeleton)
        kept, needed = live_nodes(list(nodes), [output.name for output in skeleton.graph.output])
        constants = [tensor for tensor in self.skeleton.graph.initializer if tensor.name in needed]
        del skeleton.graph.node[:], skeleton.graph.initializer[:]
        skeleton.graph.node.extend(kept)
        skeleton.graph.initializer.extend(constants)
        return Graph(skeleton, {name: array for name, array in weights.items() if name in needed})

    def with_ports(
        self, inputs: Iterable[onnx.ValueInfoProto], outputs: Iterable[onnx.ValueInfoProto]
    ) -> "Graph":
        """Returns a copy with new inputs and outputs. Unused nodes remain until `rewritten` is called."""
        skeleton = onnx.ModelProto()
        skeleton.CopyFrom(self.skeleton)
        del skeleton.graph.input[:], skeleton.graph.output[:]
        skeleton.graph.input.extend(inputs)
        skeleton.graph.output.extend(outputs)
        return Graph(skeleton, self.weights)

    def inferred_types(self) -> dict[str, onnx.TypeProto.Tensor]:
        """Returns the element type and shape of each tensor for which ONNX can infer them."""
        graph = onnx.shape_inference.infer_shapes(self._outline(), data_prop=True).graph
        constants = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer]
        values = (*constants, *graph.input, *graph.value_info, *graph.output)
        return {value.name: value.type.tensor_type for value in values}

    def at_opset(self, lowest: int) -> "Graph":
        """Returns the graph converted to opset `lowest`, or unchanged if its opset is at least that."""
        if max(o.version for o in self.skeleton.opset_import if o.domain in ("", "ai.onnx")) >= lowest:
            return self
        model = version_converter.convert_version(self._outline(), lowest)
        model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import, True))
        others = [tensor for tensor in model.graph.initializer if tensor.name not in self.weights]
        del model.graph.value_info[:], model.graph.initializer[:]
        model.graph.initializer.extend(others)
        converted, ports = Graph.from_model(model), self.skeleton.graph
        return Graph(converted.skeleton, {**converted.weights, **self.weights}).with_ports(
            ports.input, ports.output
        )

    def _outline(self) -> onnx.ModelProto:
        """Returns a lightweight model in which the large weights are replaced by graph inputs."""
        model = onnx.ModelProto()
        model.CopyFrom(self.skeleton)
        for name, array in self.weights.items():
            # Keep small constants, because shape inference needs the values of Resize's scales.
            if array.size <= 8:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
            else:
                model.graph.input.append(helper.make_tensor_value_info(name, _type_of(array), array.shape))
        return model

    def chunks(self) -> list[bytes | memoryview]:
        """Serialises the graph as an ONNX file, in chunks that share memory with the weight arrays."""
        body: list[bytes | memoryview] = [self.skeleton.graph.SerializeToString()]
        for name, array in self.weights.items():
            head = onnx.TensorProto(
                name=name, data_type=_type_of(array), dims=array.shape
            ).SerializeToString()
            head += _field_prefix(_TENSOR_RAW_DATA, array.nbytes)
            body.append(_field_prefix(_GRAPH_INITIALIZER, len(head) + array.nbytes) + head)
            body.append(bytes_of(array))
        shell = onnx.ModelProto()
        shell.CopyFrom(self.skeleton)
        shell.ClearField("graph")
        return [shell.SerializeToString() + _field_prefix(_MODEL_GRAPH, sum(map(len, body))), *body]

    def sha256(self) -> str:
        return sha256_of(self.chunks())

    def to_model(self) -> onnx.ModelProto:
        if sum(map(len, chunks := self.chunks())) > MAX_PROTOBUF_BYTES:
            raise BenchError("One ONNX model cannot hold over 2 GiB. `export` saves it with external data.")
        return onnx.ModelProto.FromString(b"".join(chunks))


def bytes_of(array: Array) -> memoryview:
    """Returns an array's bytes in C order, with no copy if it is contiguous."""
    return array.ravel().view(np.uint8).data


def sha256_of(chunks: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def node_name(node: onnx.NodeProto) -> str:
    return node.name or "".join(node.output[:1])


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the tensors that a node uses, including tensors used inside its If or Loop bodies."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        if attribute.type == attribute.GRAPH:
            yield from (output.name for output in attribute.g.output)
            for inner in attribute.g.node:
                yield from reads(inner)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields the nodes, including the nodes nested in the bodies of If, Loop and Scan."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def downstream(nodes: Iterable[onnx.NodeProto], sources: Iterable[str]) -> set[str]:
    """Returns the source tensors and every tensor whose values depend on the sources' values."""
    reached = set(sources)
    for node in nodes:
        if node.op_type not in ("Shape", "Size") and reached.intersection(reads(node)):
            reached.update(node.output)
    return reached


def live_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Returns the nodes that the outputs depend on, in order, and the names of the tensors needed."""
    needed = set(outputs)
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(reads(node))
    return kept[::-1], needed


def _type_of(array: Array) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _field_prefix(number: int, length: int) -> bytes:
    """Encodes the protobuf tag and length that precede a length-delimited field."""
    prefix = bytearray([number << 3 | 2])
    while length >= 0x80:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes(prefix) + bytes([length])
