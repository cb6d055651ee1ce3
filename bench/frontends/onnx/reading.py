"""Reads an .onnx file, with its external data."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from bench.core.errors import BenchError
from bench.core.files import require_file
from bench.core.graph import MAX_PROTOBUF_BYTES, Graph
from bench.frontends.impostors import refuse_impostor

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4


def read_graph(path: Path) -> Graph:
    return graph_of(read_model(path), path)


def read_model(path: Path) -> onnx.ModelProto:
    refuse_impostor(path, "model")
    require_file(path, "ONNX file", MAX_PROTOBUF_BYTES)
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise BenchError(f"{path}: this file is truncated, corrupt or not ONNX. Export or download it again.")
    _load_external_data(model, path)
    return model


def graph_of(model: onnx.ModelProto, path: Path) -> Graph:
    """Converts a model to a `Graph`, modifying the model in place. `path` is used only in messages."""
    _lift_constants(model.graph)

    # Old exporters list the weights among the inputs.
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in constants]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    if not inputs:
        raise BenchError(f"{path}: the graph has no input. Export it with one.")
    # Lower the IR version: exporters write the newest that they know, which older runtimes reject.
    opsets = [opset for opset in model.opset_import if opset.domain in ("", "ai.onnx")]
    try:
        needed = 8 if model.functions else helper.find_min_ir_version_for(opsets)
        model.ir_version = max(_FIRST_IR_WITH_PLAIN_INITIALIZERS, needed)
        return Graph.from_model(model)
    except ValueError as error:
        newest, found = onnx.defs.onnx_opset_version(), max((opset.version for opset in opsets), default=0)
        cause = f"it is of opset {found}, and this onnx reads up to {newest}" if found > newest else error
        raise BenchError(f"{path}: {cause}. Export it again, at opset 17 or near it.") from None


def external_files(path: Path) -> list[str]:
    """Returns the names of a model's external data files. The model must be one that `read_graph` accepts."""
    return _external_names(onnx.load_model(path, format="protobuf", load_external_data=False))


def _external_names(model: onnx.ModelProto) -> list[str]:
    outside = filter(external_data_helper.uses_external_data, model.graph.initializer)
    return sorted({external_data_helper.ExternalDataInfo(tensor).location for tensor in outside})


def _load_external_data(model: onnx.ModelProto, path: Path) -> None:
    try:
        if sum((path.parent / name).stat().st_size for name in _external_names(model)) > MAX_PROTOBUF_BYTES:
            raise BenchError(
                f"{path}: its weights pass the limit of 2 GiB for one graph. Export a smaller net."
            )
        outside = list(filter(external_data_helper.uses_external_data, model.graph.initializer))
        onnx.load_external_data_for_model(model, str(path.parent))
        for tensor in outside:  # some versions of onnx do not detect a truncated data file
            numpy_helper.to_array(tensor)
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise BenchError(
            f"{path}: its external data cannot be read ({error}). Keep the whole data file beside it."
        ) from None


def _lift_constants(graph: onnx.GraphProto) -> None:
    """Turns Constant nodes into initializers, so that later passes handle only one form of constant."""
    kept = []
    for node in graph.node:
        if node.op_type == "Constant" and [attribute.name for attribute in node.attribute] == ["value"]:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
        else:
            kept.append(node)
    del graph.node[:]
    graph.node.extend(kept)
