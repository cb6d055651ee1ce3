"""Works around what TensorRT 8 cannot do in a quantised graph."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from bench.core.graph import Array, Graph, Shape, attributes_of, node_name
from bench.core.sizes import BATCH
from bench.frontends.onnx.counting import known_shapes
from bench.frontends.onnx.opening import open_axes
from bench.precision.half import is_kept
from bench.precision.wiring import editable, set_attribute

PART = ":planar"  # separates the original node's name from the number of a replacement node
_Piece = list[int] | tuple[str, list[int]]  # of a shape: numbers, or a tensor and some of its axes


def with_kernel_shapes(graph: Graph) -> Graph:
    """ONNX lets a kernel's size be inferred from the weights, but TensorRT 8 cannot if they are quantised."""
    spelt, types = editable(graph), None
    for node in spelt.skeleton.graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and "kernel_shape" not in attributes_of(node):
            types = types or graph.inferred_types()
            dims = types[node.input[1]].shape.dim if node.input[1] in types else []
            sides = [dim.dim_value for dim in dims][2:]
            if sides and all(sides):
                set_attribute(node, "kernel_shape", sides)
    return spelt


def with_planar_pooling(graph: Graph) -> Graph:
    """Rewrites 3-D max pooling as two 2-D poolings, first over space and then over time.

    TensorRT 8 has no INT8 kernel for it, yet moves neighbouring Q/DQ nodes across it and then fails the
    build.
    """
    nodes = graph.skeleton.graph.node
    if not any(map(_is_volume_pooling, nodes)):
        return graph
    shapes, weights = known_shapes(graph), dict(graph.weights)
    open_names = {name for own in open_axes(graph).values() for name in own.values()}
    rewritten: list[onnx.NodeProto] = []
    for node in nodes:
        if not _is_volume_pooling(node) or not {node.input[0], node.output[0]} <= shapes.keys():
            rewritten.append(node)
            continue
        source, ceil_mode = node.input[0], attributes_of(node).get("ceil_mode", 0)
        steps = _steps(attributes_of(node), shapes[source], shapes[node.output[0]])
        pieces = _open_pieces(source, f"{node.output[0]}{PART}1", len(steps))
        for index, step in enumerate(steps):
            name = f"{node_name(node)}{PART}{index}"
            target = node.output[0] if index == len(steps) - 1 else f"{node.output[0]}{PART}{index}"
            if isinstance(step, dict):
                rewritten.append(
                    helper.make_node("MaxPool", [source], [target], name, ceil_mode=ceil_mode, **step)
                )
            else:
                if open_names - {BATCH}:
                    rewritten += _joined(f"{target}:shape", pieces[index], weights)
                else:
                    weights[f"{target}:shape"] = np.array((0, *step[1:]) if open_names else step, np.int64)
                rewritten.append(helper.make_node("Reshape", [source, f"{target}:shape"], [target], name))
            source = target
    return graph.rewritten(rewritten, weights)


def _open_pieces(clip: str, frames: str, steps: int) -> dict[int, list[_Piece]]:
    """Returns the shape of each Reshape among `_steps` for open sides. `frames` is pooled over space."""
    is_pooled_in_time = steps > 3
    return {
        0: [[0, -1], (clip, [3, 4])],
        2: [(clip, [0, 1, 2]), [-1] if is_pooled_in_time else (frames, [2, 3])],
        4: [[0, 0, 0], (frames, [2, 3])],
    }


def _joined(name: str, pieces: list[_Piece], weights: dict[str, Array]) -> list[onnx.NodeProto]:
    nodes, parts = [], [f"{name}{index}" for index in range(len(pieces))]
    for part, piece in zip(parts, pieces, strict=True):
        if isinstance(piece, list):
            weights[part] = np.array(piece, np.int64)
            continue
        weights[f"{part}:axes"] = np.array(piece[1], np.int64)
        nodes += [
            helper.make_node("Shape", [piece[0]], [f"{part}:all"], f"{part}:all"),
            helper.make_node("Gather", [f"{part}:all", f"{part}:axes"], [part], part),
        ]
    return [*nodes, helper.make_node("Concat", parts, [name], name, axis=0)]


def _is_volume_pooling(node: onnx.NodeProto) -> bool:
    if node.op_type != "MaxPool" or len(node.output) != 1 or is_kept(node):
        return False
    options = attributes_of(node)
    is_plain = options.get("auto_pad", b"NOTSET") == b"NOTSET" and set(options.get("dilations", ())) <= {1}
    return len(options["kernel_shape"]) == 3 and is_plain


def _steps(options: dict[str, Any], before: Shape, after: Shape) -> list[Shape | dict[str, Any]]:
    """Returns the replacement steps: a shape for each Reshape and a dict of attributes for each MaxPool."""
    kernel, strides = options["kernel_shape"], options.get("strides", [1] * 3)
    pads = options.get("pads", [0] * 6)
    rows, channels, depth, height, width = before
    frames = (rows, channels * depth, height, width)
    in_space = {"kernel_shape": kernel[1:], "strides": strides[1:], "pads": pads[1:3] + pads[4:]}
    if (kernel[0], strides[0]) == (1, 1):
        return [frames, in_space, after]
    in_time = {"kernel_shape": [kernel[0], 1], "strides": [strides[0], 1], "pads": [pads[0], 0, pads[3], 0]}
    return [frames, in_space, (rows, channels, depth, after[3] * after[4]), in_time, after]
