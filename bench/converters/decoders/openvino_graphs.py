"""Converts a model that generates into graphs for OpenVINO. The host needs no OpenVINO for it.

They are plain ONNX in which each attention is one node. The agent then makes the cache a state.
"""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from bench.agent.backends.decoding import ENCODER
from bench.agent.wire import MAIN
from bench.converters.base import Converted, EngineSource, Variant
from bench.converters.decoders.exporting import (
    encoder_graph,
    exportable,
    kept_graph,
    set_attention,
    step_graph,
)
from bench.converters.decoders.openvino_weights import files_for_openvino
from bench.converters.decoders.quantizing import as_converted, quantized_weights, with_common_rows
from bench.core.graph import Graph, sha256_of
from bench.core.options import WEIGHT_ONLY
from bench.core.progress import Progress
from bench.precision.targets import Target
from bench.workloads.workload import Workload

_RULES = 1  # increase it when the same model would give other graphs
# The first opset with Attention. Exporting straight to it would also write RotaryEmbedding, which OpenVINO
# computes wrongly once it has saved and loaded the engine.
_OPSET = 23
_DOMAIN = "bench"  # holds Attention until the graph has that opset
_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


def convert(variant: Variant, target: Target, progress: Progress) -> Converted:
    generator, graphs, engines = variant.workload.generator, _graphs(variant.workload), {}
    weights = None
    if variant.precision in WEIGHT_ONLY:
        weights = with_common_rows(quantized_weights(variant, progress), generator)
    for name, graph in graphs.items():
        files = files_for_openvino(graph, weights, generator.vocabulary)
        engines[name] = EngineSource(files, sha256_of(files.model), fields={"generates": True})
    if weights:
        return as_converted(engines, weights, generator)
    return Converted(engines, step_bytes=_BYTES[variant.precision] * generator.step_parameters)


def _graphs(workload: Workload) -> dict[str, Graph]:
    generator = workload.generator
    model = exportable(generator)
    if model._can_set_attn_implementation():
        set_attention(model, model.get_correct_attn_implementation(None))  # "sdpa", if the model allows it
    forward = model.forward

    @wraps(forward)
    def with_whole_attention(*arguments: Any, **named: Any) -> Any:
        with _WholeAttention():
            return forward(*arguments, **named)

    model.forward = with_whole_attention
    exports = {ENCODER: encoder_graph, MAIN: step_graph} if generator.has_encoder else {MAIN: step_graph}
    return {
        name: _standard(
            kept_graph(workload, [name, "openvino", _RULES], model, partial(export, generator, model))
        )
        for name, export in exports.items()
    }


class _WholeAttention(torch.overrides.TorchFunctionMode):
    """Keeps the exporter from splitting PyTorch's attention into steps, which OpenVINO would not join."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: tuple[Any, ...] = (),
        named: Mapping[str, Any] | None = None,
    ) -> Any:
        if function is nn.functional.scaled_dot_product_attention:
            function = _attention
        return function(*arguments, **named or {})


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes the arguments of PyTorch's `scaled_dot_product_attention`."""
    if enable_gqa:
        key, value = (own.repeat_interleave(query.shape[1] // own.shape[1], 1) for own in (key, value))
    if is_causal:
        attn_mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, torch.finfo(query.dtype).min)
    return torch.onnx.ops.symbolic(
        f"{_DOMAIN}::Attention",
        [query, key, value] if attn_mask is None else [query, key, value, attn_mask],
        {"scale": float(query.shape[3] ** -0.5 if scale is None else scale)},
        dtype=query.dtype,
        shape=(*query.shape[:3], value.shape[3]),
        version=1,
    )


def _standard(graph: Graph) -> Graph:
    graph = graph.at_opset(_OPSET)
    for node in graph.skeleton.graph.node:
        if node.domain == _DOMAIN:
            node.domain = ""
    del graph.skeleton.opset_import[:]
    graph.skeleton.opset_import.add(domain="", version=_OPSET)
    return graph
