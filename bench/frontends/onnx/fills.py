"""Infers from the graph what each input is for (indices, a length, a mask) to choose valid values for it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from bench.core.graph import Array, Graph, Shape, all_nodes, attributes_of, downstream, node_name
from bench.core.net import Fill, Input, Mask, Needed, Span
from bench.frontends.base import words
from bench.frontends.onnx.inputs import RECURRENT

# Operators that pass on the values of their first input. `_MERGES` pass on the values of any input.
_HANDS_ON = words(
    "Identity Cast CastLike Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Pad Gather "
    "GatherElements GatherND Clip Abs Floor Round ReduceMax ReduceMin TopK"
)
_MERGES = ("Concat", "Min", "Max")
# For each lookup operator, maps the position of an indices input to the position of the table it indexes.
_LOOKUPS = {
    **{kind: {1: 0} for kind in ("Gather", "GatherElements", "GatherBlockQuantized")},
    **{kind: {1: 0} for kind in ("Scatter", "ScatterElements")},
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "RoiAlign": {2: 0},
    "RotaryEmbedding": {3: 1},
}
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_MASK_POSITIONS = {"Where": 0, "Not": 0, "Attention": 3, "EmbedLayerNormalization": 7}
# Inputs that are settings of an operator: they choose a size, an axis or a count.
_SETTINGS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Split", "Squeeze", "Unsqueeze", "CumSum"), (1,)),
    **dict.fromkeys(("Upsample", "Trilu", "CenterCropPad", "AffineGrid", "OneHot"), (1,)),
    **dict.fromkeys(("SplitToSequence", "CumProd"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "Loop", "HannWindow", "HammingWindow", "BlackmanWindow"), (0,)),
    **dict.fromkeys(("Col2Im", "DFT", "MaxUnpool"), (1, 2)),
    **dict.fromkeys(("Pad", "STFT"), (1, 3)),
    "Slice": (1, 2, 3, 4),
    "Resize": (1, 2, 3),
    "Range": (0, 1, 2),
    "NonMaxSuppression": (2, 3, 4),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
}
_MASK_NAME = re.compile("mask", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"length|(^|[^a-z])(seq)?lens?($|[^a-z])", re.IGNORECASE)
_FULL_LENGTH = "the full length"


@dataclass(frozen=True)
class Use:
    """Records that a node reads a graph input's values, with `offset` added, as its input `position`."""

    node: onnx.NodeProto
    position: int
    offset: int


def fills_of(graph: Graph, inputs: Mapping[str, Input], shapes: Mapping[str, Shape]) -> dict[str, Fill]:
    """Chooses a fill for each input that has none yet and for which random noise would be invalid."""
    chooser = _FillChooser(graph, inputs, shapes)
    found = {name: chooser.fill(name) for name, spec in inputs.items() if not spec.fill}
    return {name: fill for name, fill in found.items() if fill}


class _FillChooser:
    def __init__(self, graph: Graph, inputs: Mapping[str, Input], shapes: Mapping[str, Shape]) -> None:
        self._inputs, self._shapes, self._weights = inputs, shapes, graph.weights
        self._constants = {tensor.name: tensor for tensor in graph.skeleton.graph.initializer}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        self._nodes = list(all_nodes(graph.skeleton.graph.node))
        for node in self._nodes:
            for position, name in enumerate(node.input):
                self._readers[name].append((node, position))

    def fill(self, name: str) -> Fill | None:
        spec, uses = self._inputs[name], list(self._uses(name))
        is_float = np.dtype(spec.dtype).kind == "f"
        is_a_count = math.prod(spec.shape[1:]) == 1
        tables, lengths = [], []
        for use in uses:
            if size := self._table_size(use):
                tables.append((size, use))
            length = self._length(use, is_float) if is_a_count else None
            if length:
                lengths.append(length - use.offset)
        if lengths:
            return Span(min(lengths), min(lengths), _FULL_LENGTH)
        if not is_float and is_a_count and _LENGTH_NAME.search(name):
            return self._length_by_name(name)
        if tables and not _MASK_NAME.search(name):
            low = max(0, *(-use.offset for _, use in tables))
            high, node = min((size - 1 - use.offset, node_name(use.node)) for size, use in tables)
            high = min(high, np.iinfo(spec.dtype).max) if np.dtype(spec.dtype).kind in "iu" else high
            return Span(low, max(low, high), f'as indices for "{node}"', is_whole=True)
        if not is_a_count and self._is_mask(name, uses, is_float):
            return Mask()
        return self._setting(name, uses, is_float, is_a_count)

    def _setting(self, name: str, uses: list[Use], is_float: bool, is_a_count: bool) -> Fill | None:
        for use in uses:
            node, kind = node_name(use.node), use.node.op_type
            if (kind, use.position) in (("Dropout", 2), ("If", 0)):
                return Span(0, 0, f'which is false for "{node}"')
            if (kind, use.position) in (("Loop", 1), ("Dropout", 1)):
                value = int(kind == "Loop")
                return Span(value, value, f'so that "{node}" leaves nothing out')
        readers = [(use.node, use.position) for use in uses]
        if is_a_count and not is_float:  # the graph may compute a size from this input
            for tensor in sorted(downstream(self._nodes, [name])):
                readers += self._readers[tensor]
        for reader, position in readers:
            is_reduced_axis = reader.op_type.startswith("Reduce") and position == 1
            if is_reduced_axis or position in _SETTINGS.get(reader.op_type, ()):
                return Needed(f'it decides a size, axis or limit of "{node_name(reader)}" ({reader.op_type})')
        for use in uses:
            if not is_float and use.position == 1 and use.node.op_type in ("Div", "Mod"):
                return Span(1, 9, f'as "{node_name(use.node)}" divides by it')
        return None

    def _uses(self, name: str) -> Iterator[Use]:
        pending, seen = [(name, 0)], {name}
        while pending:
            tensor, offset = pending.pop()
            for node, position in self._readers[tensor]:
                yield Use(node, position, offset)
                step = self._step(node, position)
                if step is not None:
                    outputs = node.output if node.op_type == "Split" else node.output[:1]
                    pending += [(output, offset + step) for output in outputs if output not in seen]
                    seen.update(outputs)

    def _step(self, node: onnx.NodeProto, position: int) -> int | None:
        """Returns the constant that the node adds to the values it passes on (0 if it adds nothing).

        Returns None if the node does not pass the values on.
        """
        kind = node.op_type
        if kind in _MERGES or (kind in _HANDS_ON and position == 0) or (kind == "Where" and position):
            return 0
        if kind == "Add" or (kind == "Sub" and position == 0):
            other = self._constant(node.input[1 - position])
            if other is not None and other.dtype.kind == "i" and other.size:
                return int(other.max()) if kind == "Add" else -int(other.min())
        return None

    def _constant(self, name: str) -> Array | None:
        if name in self._constants:
            return numpy_helper.to_array(self._constants[name])
        return self._weights.get(name)

    def _table_size(self, use: Use) -> int | None:
        node, kind = use.node, use.node.op_type
        if (kind, use.position) == ("OneHot", 0):
            depth = self._constant(node.input[1])
            return None if depth is None else int(depth.max())
        table = _LOOKUPS.get(kind, {}).get(use.position, 0)
        shape = self._shapes.get(node.input[table])
        if not shape:
            return None
        if use.position in _LOOKUPS.get(kind, ()):
            return shape[int(attributes_of(node).get("axis", 0)) % len(shape)]
        if use.position != 1:
            return None
        indices = self._shapes.get(node.input[1])
        if kind in ("GatherND", "ScatterND") and indices:
            first = attributes_of(node).get("batch_dims", 0)
            return min(shape[first : first + indices[-1]], default=None)
        if kind in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
            return shape[1] if len(shape) > 1 else None
        return shape[-1] if kind == "ArrayFeatureExtractor" else None

    def _length(self, use: Use, is_float: bool) -> int | None:
        node, kind = use.node, use.node.op_type
        shape = self._shapes.get(node.input[0], ())
        if kind in RECURRENT and use.position == 4 and len(shape) == 3:
            return shape[int(attributes_of(node).get("layout", 0))]
        if (kind, use.position) == ("ReverseSequence", 1) and len(shape) > 1:
            return shape[int(attributes_of(node).get("time_axis", 0))]
        if (kind, use.position) == ("Attention", 6):
            keys = self._shapes.get(node.input[1], ())
            return keys[-2] if len(keys) > 2 else None
        if kind in _COMPARISONS and not is_float:  # a length compared with positions to make a mask
            size = max(self._shapes.get(node.input[1 - use.position]) or [1])
            return size if size > 1 else None
        if (kind, use.position) == ("Slice", 2) and shape and self._shapes.get(node.input[2]) == (1,):
            axes = self._constant(node.input[3]) if any(node.input[3:4]) else np.zeros(1, int)
            return None if axes is None else shape[int(axes.max()) % len(shape)]
        return None

    def _length_by_name(self, name: str) -> Fill:
        """Chooses a value for an input that only its name identifies as a length.

        If the other inputs have exactly one size above 1, not counting the batch, that is the length.
        Otherwise the user must give it.
        """
        items = (spec.batch_first().shape[1:] for other, spec in self._inputs.items() if other != name)
        sizes = {size for item in items for size in item if size > 1}
        if len(sizes) == 1:
            return Span(min(sizes), min(sizes), _FULL_LENGTH)
        return Needed("it is a length, and the graph does not show of which axis")

    def _is_mask(self, name: str, uses: list[Use], is_float: bool) -> bool:
        is_named = bool(_MASK_NAME.search(name))
        if is_float or self._inputs[name].dtype == "uint8":  # float and uint8 inputs are usually images
            return any(self._makes_a_bias(use) or (is_named and self._switches(use)) for use in uses)
        return is_named or any(self._switches(use) for use in uses)

    def _switches(self, use: Use) -> bool:
        node, kind = use.node, use.node.op_type
        if kind == "Mul":
            return self._constant(node.input[1 - use.position]) is None
        if kind == "Cast":
            return bool(attributes_of(node)["to"] == onnx.TensorProto.BOOL)
        return kind in ("And", "Equal") or _MASK_POSITIONS.get(kind) == use.position or self._inverts(use)

    def _inverts(self, use: Use) -> bool:
        if (use.node.op_type, use.position) != ("Sub", 1):
            return False
        first = self._constant(use.node.input[0])
        return first is not None and bool((first == 1).all())

    def _makes_a_bias(self, use: Use) -> bool:
        """Returns whether this use turns a mask into an attention bias, as in (1 - mask) * -10000."""
        readers = self._readers[use.node.output[0]] if self._inverts(use) else []
        factors = (self._constant(node.input[1 - place]) for node, place in readers if node.op_type == "Mul")
        return any(factor is not None and factor.max(initial=-math.inf) <= -1000 for factor in factors)
