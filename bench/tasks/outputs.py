"""Finds the outputs that a task reads, and what their values mean. No other file of tasks uses the graph."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import dropwhile

import numpy as np
from onnx import TensorProto

from bench.agent.steps.classes import top_classes
from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array
from bench.data.sets import ItemSet, WorkloadLike
from bench.data.steps import StepPlan, for_each_answer
from bench.frontends.base import NoProgram
from bench.frontends.onnx.outputs import selection_of
from bench.frontends.onnx.probe import Probe, ProbeError
from bench.workloads.workload import Workload

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_KEEPING_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# The types of layers in ONNX, Caffe and PyTorch that may follow a classifier's last learned one, and those.
_AFTER_THE_HEAD = (*_KEEPING_VALUES, "Add", "GlobalAveragePool", "ReduceMean", "Pooling", "AdaptiveAvgPool2d")
_HEADS = ("Gemm", "MatMul", "Conv", "InnerProduct", "Convolution", "Linear", "Conv2d")


def wrong_outputs(workload: Workload, ending: str) -> BenchError:
    found = ", ".join(f"{name} {spell_shape(shape)}" for name, shape in workload.summary().outputs.items())
    return BenchError(f"{workload.name}: it gives {found}, {ending}")


def class_output(workload: Workload) -> tuple[str, int]:
    """Returns the name of the output that has one score for each class, and the number of classes."""
    name, summary = workload.name, workload.summary()
    if summary.why_not_a_classifier:
        raise BenchError(f"{summary.why_not_a_classifier} Until then, --data cannot score it.")
    found = {
        output: math.prod(shape[1:])
        for output, shape in summary.outputs.items()
        if shape[:1] == (summary.batch,)
        and sum(size > 1 for size in shape[1:]) == 1
        and output not in summary.index_outputs
    }
    if len(found) > 1:
        raise BenchError(f"{name}: {', '.join(found)} could each be the class scores. Choose with --output.")
    if found:
        return next(iter(found.items()))
    output, shape = list(summary.outputs.items())[-1]
    layer = next((layer.name for layer in reversed(summary.layers) if output in layer.outputs), output)
    raise BenchError(
        f'{name}: layer "{layer}" gives "{output}" as {spell_shape(shape)}'
        f"{' of indices' if output in summary.index_outputs else ''}, but --data needs one score for each "
        "class. Name the blob that has them with --output, or check the pooling before it."
    )


def scores_output(workload: Workload, axes: int, wanted: str) -> str:
    """Returns the output with this many axes that holds the scores. `wanted` describes them."""
    shapes = workload.summary().outputs
    fitting = [name for name, shape in shapes.items() if len(shape) == axes or (axes, len(shape)) == (2, 1)]
    if len(fitting) != 1 and "logits" not in fitting:
        remedy = "Choose the scores with --output, or give another --task."
        raise wrong_outputs(workload, f"and not {wanted}. {remedy}")
    return "logits" if "logits" in fitting else fitting[0]


def comparable_outputs(workload: Workload) -> list[str]:
    """Rounding may change what a step such as NMS selects, so the tensors before it replace its outputs."""
    names, frontend = list(workload.summary().outputs), workload.frontend
    selection = selection_of(frontend.graph(None)) if workload.has_graph and frontend.may_select else None
    return (
        [name for name in names if name not in selection.outputs] + selection.before if selection else names
    )


def holds_indices(workload: Workload, output: str) -> bool:
    values = workload.frontend.graph(None).skeleton.graph.output if workload.has_graph else ()
    is_whole = any(v.name == output and v.type.tensor_type.elem_type not in _FLOATS for v in values)
    return is_whole or output in workload.summary().index_outputs


def threshold_of(workload: Workload, output: str, is_a_map: bool = False) -> float:
    """Returns the score that means an even chance: 0 for a logit, and a half after a sigmoid."""
    if not workload.has_graph:
        if "logit" in output.lower():
            return 0.0
        raise BenchError(
            f'{workload.name}: only an ONNX graph shows whether "{output}" holds logits or probabilities, '
            'and this source has none. Export it with an output called "logits", or give --task agreement.'
        )
    nodes = workload.frontend.graph(None).skeleton.graph.node
    if is_a_map:  # it may be resized after its sigmoid
        return 0.5 if any(node.op_type == "Sigmoid" for node in nodes[-2:]) else 0.0
    makers = {name: node for node in nodes for name in node.output}
    node = makers.get(output)
    while node and node.op_type in _KEEPING_VALUES:
        node = makers.get(node.input[0])
    return 0.5 if node and node.op_type == "Sigmoid" else 0.0


def holds_logits(workload: WorkloadLike, output: str) -> bool:
    """Whether these class scores are surely logits. Their values cannot tell, if all lie between 0 and 1."""
    layers = dropwhile(lambda layer: output not in layer.outputs, reversed(workload.summary().layers))
    last = next((layer.type for layer in layers if layer.type not in _AFTER_THE_HEAD), None)
    return last in _HEADS or ("logit" in output.lower() and last not in ("Softmax", "Sigmoid"))


def top_class_steps(workload: WorkloadLike, output: str, count: int) -> StepPlan:
    are_logits = holds_logits(workload, output)
    return for_each_answer([output], top_classes, output=output, count=count, are_logits=are_logits)


def first_tables(workload: Workload, dataset: ItemSet) -> Mapping[str, Array]:
    """Returns the first item's outputs of two axes, or nothing if they cannot be had or tell anything.

    The check's seeded inputs stand in if there are no items.
    """
    if not workload.is_seeded:
        with suppress(ProbeError, NoProgram):
            frontend = workload.frontend
            infer = Probe(frontend.graph(None)).run if workload.has_graph else frontend.reference(None)
            if callable(infer):
                batch = workload.summary().batch
                first = next(dataset.batches(batch, {}), None)
                outputs = infer(dataset.feed(first) if first else workload.inputs(batch))
                return {name: v[0] for name, v in outputs.items() if v.ndim == 3 and np.isfinite(v).all()}
    return {}
