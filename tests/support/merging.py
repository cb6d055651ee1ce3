"""Many small nets as one graph, since each TensorRT build costs seconds."""

from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, compose, helper

import bench
from bench.core.graph import Graph
from tests.support import nets, onnx_nets
from tests.support.helpers import inputs_of, load, run_onnx


@dataclass
class Case:
    name: str
    model: ModelProto
    inputs: dict
    expected: dict


def shared_cases(shared):
    for folder in sorted((shared / "cases").iterdir()):
        model = bench.load_workload(folder / "deploy.prototxt", folder / "weights.caffemodel").to_onnx()
        yield Case(folder.name, model, *(dict(np.load(folder / f"{n}.npz")) for n in ("inputs", "expected")))


def own_cases():
    """ONNX Runtime gives their answers. Other tests hold it to Caffe's."""
    workloads = {name: load(text) for name, text in nets.ALL.items()}
    decoder = onnx_nets.save(onnx_nets.channels_last_decoder())
    workloads["onnx-decoder"] = bench.load_workload(decoder, input_shapes="2x5x6x3")
    for name, workload in workloads.items():
        model, inputs = workload.to_onnx(), inputs_of(workload)
        yield Case(name, model, inputs, run_onnx(model, inputs))


def merged(cases):
    """Each tensor's name starts with its case's, and a slash."""
    graphs = [compose.add_prefix_graph(case.model.graph, f"{case.name}/") for case in cases]
    nodes, inputs, outputs, constants = (
        [item for graph in graphs for item in getattr(graph, part)]
        for part in ("node", "input", "output", "initializer")
    )
    graph = helper.make_graph(nodes, "cases", inputs, outputs, constants)
    return Graph.from_model(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    )
