"""Exports a module with PyTorch's exporter, at fixed sizes, and keeps the export for later runs."""

import hashlib
import io
import json
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stderr, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from onnxscript import ir
from platformdirs import user_cache_path

from bench.core.errors import BenchError, spell_shape
from bench.core.external import MIN_EXTERNAL_BYTES, SUFFIX, apart
from bench.core.graph import Graph, Shape
from bench.frontends.onnx.lowering import nearest_to
from bench.frontends.onnx.reading import graph_of, read_graph
from bench.frontends.torch.labelling import labelled
from bench.frontends.torch.naming import SEEDED
from bench.frontends.torch.network import BATCH, Network, evaluating, explained
from bench.frontends.torch.tapping import Tapped
from bench.frontends.torch.tidying import tidied

OPSET = 17  # the newest that TensorRT 8.6 reads
MAX_CACHE_BYTES = 8 * 10**9
_EXPORTER_OPSETS = (18, 20)  # the oldest that it writes, and the one that a few operators need
_RULES = 2  # part of the cache key; increase it when the same module would give a different graph
_LIBRARIES = ("torch", "onnxscript", "timm", "torchvision", "transformers", "sentence_transformers")


def exported(network: Network, shapes: Mapping[str, Shape], identity: str, place: str) -> Graph:
    """Returns the network's graph with its taps. `identity` must change with the module's weights."""
    examples = tuple(network.examples(shapes).values())
    sizes = ", ".join(f"{name} {spell_shape(shape)}" for name, shape in shapes.items())
    remedy = "Check --batch, --dim and --input-shape."
    with explained(f"{place}: PyTorch cannot run it on {sizes}", remedy), evaluating(network.module):
        outputs = Tapped(network)(*(tensor.clone() for tensor in examples))
    if not outputs:
        raise BenchError(
            f"{place}: it returns no tensor. Return a tensor, or a tuple, dict or dataclass of them."
        )
    if network.code is None:
        return _export(network, examples, place)
    path = _place_for([identity, network.code, shapes], outputs)
    with suppress(BenchError, OSError):  # a missing or damaged export is made again
        return _read(path)
    graph = _export(network, examples, place)
    with suppress(BenchError, OSError):  # a failed write only costs a later run some time
        apart(graph).save(path)
        _prune(path.parent)
        return _read(path)
    return graph


def _export(network: Network, examples: tuple[torch.Tensor, ...], place: str) -> Graph:
    remedy = "Make `torch.export.export` accept the module, or give an ONNX file of it with --reference."
    # The exporter prints whole graphs when it fails. Other threads may have something to show, though.
    is_alone = threading.current_thread() is threading.main_thread()
    with (
        explained(f"{place}: PyTorch cannot export it", remedy),
        evaluating(network.module),
        redirect_stderr(io.StringIO()) if is_alone else nullcontext(),
    ):
        (eager := Tapped(network, earlier={}))(*(tensor.clone() for tensor in examples))
        attempts = [(Tapped(network, earlier=eager.origins()), opset) for opset in _EXPORTER_OPSETS]
        # A tensor inside torch.cond cannot be tapped. The whole network is then one layer.
        for attempt in (*attempts, last := (Tapped(network), _EXPORTER_OPSETS[0])):
            tapped, opset = attempt
            with nullcontext() if attempt is last else suppress(torch.onnx.OnnxExporterError):
                program = torch.onnx.export(
                    tapped,
                    examples,
                    input_names=list(network.ports),
                    opset_version=opset,
                    dynamo=True,
                    verbose=False,
                )
                break
    assert program
    graph = tidied(_as_graph(program.model, place))
    graph = labelled(
        graph, tapped.layers(), tapped.distinct(), type(network.module).__name__.partition("(")[0]
    )
    graph.skeleton.graph.name = SEEDED if network.is_seeded else "net"
    graph = nearest_to(graph, OPSET)
    for value in graph.skeleton.graph.input:
        if BATCH in (shape := network.ports[value.name].shape) and not network.has_fixed_batch:
            value.type.tensor_type.shape.dim[shape.index(BATCH)].dim_param = BATCH
    return graph


def _as_graph(model: ir.Model, place: str) -> Graph:
    """Converts the exporter's model without passing its weights through protobuf."""
    weights = {}
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        is_float = tensor is not None and tensor.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        if tensor is not None and is_float and tensor.nbytes >= MIN_EXTERNAL_BYTES:
            weights[name] = np.array(tensor.numpy(), order="C")
            del model.graph.initializers[name]
    proto = ir.to_proto(model)
    for port in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        port.ClearField("metadata_props")
    graph = graph_of(proto, Path(place))
    return Graph(graph.skeleton, {**graph.weights, **weights})


def _place_for(facts: list[object], outputs: Mapping[str, torch.Tensor]) -> Path:
    """The key has the module's own outputs, so that it changes with any setting that changes them."""
    versions = [version(name) for name in _LIBRARIES if name in sys.modules]
    digest = hashlib.sha256(json.dumps([_RULES, versions, *facts, list(outputs)]).encode())
    for tensor in outputs.values():
        digest.update(bytes_of(tensor))
    return user_cache_path("bench") / "exports" / f"{digest.hexdigest()[:32]}.onnx"


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _read(path: Path) -> Graph:
    graph = read_graph(path)
    if (files := apart(graph)).weights:
        os.utime(path.with_name(files.weights_name))  # damaged weights have another hash, so this fails
    os.utime(path)
    return graph


def _prune(folder: Path) -> None:
    """Deletes the least recently used files past the limit, but never the newest export."""
    files = sorted([*folder.glob("*.onnx"), *folder.glob(f"*{SUFFIX}")], key=os.path.getmtime, reverse=True)
    total = 0
    for index, file in enumerate(files):
        total += file.stat().st_size
        if total > MAX_CACHE_BYTES and index > 1:
            file.unlink()
