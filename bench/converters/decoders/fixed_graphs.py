"""Exports a decoder for TensorRT: a graph each for the encoder, the prompt and the step, all of fixed sizes.

Such graphs need no profile and no arithmetic on shapes, so that every release from 8 on can build them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from bench.agent.backends.decoding import (
    CROSSED,
    ENCODER,
    ENCODER_INPUT,
    LOGITS,
    NEXT,
    PADDING,
    PAST,
    POSITION,
    PROMPT,
    TOKENS,
)
from bench.agent.wire import MAIN
from bench.converters.base import Converted, EngineSource, NotConvertible, Variant
from bench.converters.decoders.exporting import Port, exportable, kept_graph, onnx_graph, set_attention
from bench.converters.decoders.lookups import with_lookups
from bench.core.external import files_of
from bench.core.graph import Array, Graph, attributes_of, sha256_of
from bench.core.progress import Progress
from bench.frontends.onnx.counting import known_shapes
from bench.frontends.onnx.lowering import constants_of, nearest_to
from bench.frontends.torch.fixed_steps import OneToken, PaddedEncoder, WholePrompt
from bench.frontends.torch.linear_layers import linear_layers
from bench.frontends.torch.steps import cache_shapes
from bench.precision.targets import Target

_RULES = 2  # increase it when the same model would give other graphs
_TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_PORT_SETTINGS = ("input_type", "output_type", "input_layout", "output_layout")
Examples = Mapping[str, Tensor | list[Tensor]]


def convert(variant: Variant, target: Target, progress: Progress) -> Converted:
    for key in variant.options.chosen.keys() & _PORT_SETTINGS:
        raise NotConvertible(f"a decoder's tensors stay on the device, so {key} cannot apply. Leave it out")
    dtype = _TYPES[variant.precision]
    engines = {}
    for name, exported in graphs_of(variant, progress).items():
        graph = nearest_to(exported, target.lowers_to)
        misread = {node.op_type for node in graph.skeleton.graph.node} & set(target.misread_in_fp16)
        if misread and dtype == torch.float16:
            raise NotConvertible(
                f"this release misreads {min(misread)} in fp16. Use fp32, or TensorRT 8.5 or later"
            )
        files = files_of(graph)
        wide = () if dtype == torch.float32 else _computed_in_fp32(graph)
        engines[name] = EngineSource(
            files, sha256_of(files.model), fp32_tensors=wide, fields={"is_part": True}
        )
    return Converted(engines, step_bytes=variant.workload.generator.step_parameters * dtype.itemsize)


def graphs_of(variant: Variant, progress: Progress) -> dict[str, Graph]:
    """Returns the graph of each engine. They share their weights' memory."""
    dtype = _TYPES[variant.precision]
    model = exportable(variant.workload.generator, dtype)
    set_attention(model, "eager")
    exports, graphs = _exports(variant, model), dict[str, Graph]()
    sizes = [variant.sizes, [spec.shape for spec in variant.summary.inputs.values()]]
    for layer in linear_layers(model).values():  # or each graph would make a copy of its own, to be sent
        layer.matrix.data = layer.matrix.data.contiguous()
    for name, export in exports.items():
        progress(len(graphs), len(exports))
        graph = kept_graph(variant.workload, ["fixed", _RULES, name, str(dtype), sizes], model, export)
        graphs[name] = _plainer(with_lookups(graph, variant.sizes.capacity))
    graphs[MAIN] = _unfused(graphs[MAIN])
    return graphs


def _exports(variant: Variant, model: Any) -> dict[str, Callable[[], Graph]]:
    generator, sizes = variant.workload.generator, variant.sizes
    export = partial(_exported, generator.place)

    def tokens(count: int) -> Tensor:
        return torch.ones(sizes.batch, count, dtype=torch.int32)

    def cache(heads: int, length: int, width: int) -> Tensor:
        return torch.empty(sizes.batch, heads, length, width, dtype=model.dtype)

    past = [cache(heads, sizes.capacity, width) for heads, width in cache_shapes(generator)]
    state = [NEXT + TOKENS, *(f"{NEXT}{PAST}{index}" for index in range(len(past)))]
    exports: dict[str, Callable[[], Graph]] = {}
    crossed: list[Tensor] = []
    padding: dict[str, Tensor] = {}
    if generator.has_encoder:
        shape = variant.summary.inputs[ENCODER_INPUT].shape
        rows = torch.empty(shape) if generator.encoder_input else tokens(shape[1])
        padding = {} if generator.encoder_input else {PADDING: torch.zeros(shape[1])}
        for layer in generator.cache.cross_attention_cache.layers:
            for _, heads, length, width in (layer.keys.shape, layer.values.shape):
                crossed.append(cache(heads, length if generator.encoder_input else shape[1], width))
        outputs = [f"{CROSSED}{index}" for index in range(len(crossed))]
        exports[ENCODER] = partial(export, PaddedEncoder(model), {ENCODER_INPUT: rows, **padding}, outputs)
    shared = {CROSSED: crossed, **padding}
    if sizes.prompt_tokens > 1:
        module, examples = (
            WholePrompt(generator, model, sizes.capacity),
            {PROMPT: tokens(sizes.prompt_tokens)},
        )
        exports[PROMPT] = partial(export, module, examples | shared, [LOGITS, *state])
    inputs = {TOKENS: tokens(1), POSITION: torch.ones(1, dtype=torch.int32), PAST: past, **shared}
    exports[MAIN] = partial(export, OneToken(generator, model), inputs, [LOGITS, *state, NEXT + POSITION])
    return exports


def _exported(place: str, module: nn.Module, examples: Examples, outputs: Sequence[str]) -> Graph:
    ports: dict[str, Port | list[Port]] = {
        name: Port(own, {}) if isinstance(own, Tensor) else [Port(one, {}) for one in own]
        for name, own in examples.items()
    }
    return onnx_graph(module, ports, outputs, place)


def _plainer(graph: Graph) -> Graph:
    """Replaces the constants that TensorRT 8 does not take: whole exponents, and indices from the end."""
    result = graph.rewritten(graph.skeleton.graph.node, graph.weights)
    value, shapes, types = constants_of(graph), known_shapes(graph), graph.inferred_types()
    for node in result.skeleton.graph.node:
        old = value(node.input[1]) if node.op_type in ("Pow", "Gather") else None
        if old is None:
            continue
        if node.op_type == "Pow":
            new = old.astype(helper.tensor_dtype_to_np_dtype(types[node.input[0]].elem_type))
        else:
            new = old % shapes[node.input[0]][attributes_of(node).get("axis", 0)]
        node.input[1] = f"{node.output[0]}:constant"
        result.skeleton.graph.initializer.append(numpy_helper.from_array(np.asarray(new), node.input[1]))
    return result.rewritten(result.skeleton.graph.node, result.weights)


def _unfused(step: Graph) -> Graph:
    """Writes attention's weighted sum as a product and a sum, if its heads or rows have masks of their own.

    TensorRT 8.6 would fuse that attention of one token into a kernel that misreads the masks.
    """
    shapes, constants, nodes = known_shapes(step), dict[str, Array](), []
    masked, attending = set[str](), set[str]()  # such scores, and the weights that a softmax makes of them
    for node in step.skeleton.graph.node:
        first, name = next(iter(node.input), ""), node.output[0]
        kind, has_many_rows = node.op_type, [math.prod(shapes.get(one, ())[:-1]) > 1 for one in node.input]
        if (kind == "Add" and all(has_many_rows)) or (kind in ("Add", "Cast") and first in masked):
            masked.add(name)
        if (kind == "Softmax" and first in masked) or (kind == "Cast" and first in attending):
            attending.add(name)
        if kind != "MatMul" or first not in attending:
            nodes.append(node)
            continue
        shape, axis, column, terms = (f"{name}:{part}" for part in ("shape", "axis", "column", "terms"))
        constants |= {shape: np.array([*shapes[first][:-2], -1, 1]), axis: np.array([len(shapes[first]) - 2])}
        nodes += [
            helper.make_node("Reshape", [first, shape], [column], column),
            helper.make_node("Mul", [column, node.input[1]], [terms], terms),
            helper.make_node("ReduceSum", [terms, axis], [name], node.name),
        ]
    result = step.rewritten(nodes, step.weights)
    result.skeleton.graph.initializer.extend(map(numpy_helper.from_array, constants.values(), constants))
    return result


def _computed_in_fp32(graph: Graph) -> list[str]:
    """Returns what the model's own code computes in fp32, such as the squares in a norm.

    A release that is not strongly typed must be told not to round those. A softmax cannot overflow, and is
    left free to be fused.
    """
    types = graph.inferred_types()
    return [
        name
        for node in graph.skeleton.graph.node
        if node.op_type not in ("Cast", "Softmax")
        for name in node.output
        if name in types and types[name].elem_type == TensorProto.FLOAT
    ]
