"""Converts a Caffe network to ONNX nodes at one batch size, by applying each layer's rule in turn."""

import math
from collections import Counter
from collections.abc import Iterator

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Shape
from bench.core.net import Input, Tap
from bench.core.notices import Notice, Warn
from bench.frontends.base import size_problem
from bench.frontends.caffe.layer import Layer, blame, place
from bench.frontends.caffe.rules import RULES
from bench.frontends.caffe.rules.pooling import POOLING_TYPES, read_pooling
from bench.frontends.caffe.rules.recurrent import STATE_COUNTS
from bench.frontends.caffe.rules.shaping import shares_memory
from bench.frontends.caffe.scope import GraphBuilder, Scope, Tensor
from bench.frontends.caffe.select import SelectedNet
from bench.frontends.caffe.text import NetError

# These layers discard so much information that a wrong input can still give a plausible output.
_DECIDING_TYPES = ("Softmax", "Softmax5D", "ArgMax")
_KEEPS_POSITIONS = ("ReLU", "Dropout", "BatchNorm", "Scale", "Flatten", "Reshape", "Split")


class Conversion:
    def __init__(self, net: SelectedNet, batch: int | None, opset: int, has_open_sides: bool = False) -> None:
        shapes = _rebatched(net, batch)
        self.net = net
        first_shape = next(iter(shapes.values()))
        self.batch = first_shape[0] if first_shape else 1
        self.builder = GraphBuilder(opset, shapes, [top for layer in net.layers for top in layer.tops])
        self.builder.has_open_sides = has_open_sides
        self.blobs = {name: Tensor(name, shape) for name, shape in shapes.items()}  # the last value of each
        self.steps: list[Scope] = []
        self._same_memory = {name: [name] for name in shapes}
        self._names_seen: Counter[str] = Counter()
        for layer in net.layers:
            with blame(net.source, layer):
                self._add(layer)

        limits = self.builder.limits
        self.inputs = {name: Input(shape, whole_below=limits.get(name)) for name, shape in shapes.items()}
        # The blob behind each graph output, and the softmax or argmax step that reads each logits tensor.
        self.outputs = {self.builder.fresh(f"{b}_out") if b in shapes else b: b for b in net.outputs}
        self.logits = self._find_logits()

    def output_tensors(self, logits: bool) -> dict[str, Tensor]:
        tensors = {name: self.blobs[blob] for name, blob in self.outputs.items()}
        return tensors | {name: step.x for name, step in self.logits.items() if logits}

    def warnings(self) -> Iterator[Notice]:
        yield from self.net.warnings
        for step in self.steps:
            yield from (warning.at(place(self.net.source, step.layer)) for warning in step.warnings)

    def time_steps(self) -> list[int]:
        return [step.x.shape[0] for step in self.steps if step.layer.type in STATE_COUNTS]

    def taps(self) -> Iterator[tuple[Scope, Tap, Tensor]]:
        last_writers = {blob: step.label for step in self.steps for blob in step.layer.tops}
        for step in self.steps:
            for blob, tensor in zip(step.layer.tops, step.tops, strict=True):
                is_last = last_writers[blob] == step.label and blob not in self.inputs
                name = blob if is_last else f"{blob}@{step.label}"
                tap = Tap(step.layer.name, step.layer.type, blob, name, tensor.shape, tensor.holds_indices)
                yield step, tap, tensor

    def _add(self, layer: Layer) -> None:
        rule = RULES[layer.type]
        fewest, most = rule.bottoms
        if not fewest <= len(layer.bottoms) <= most:
            wanted = f"at least {fewest}" if len(layer.bottoms) < fewest else f"at most {most}"
            raise NetError(f"it has {len(layer.bottoms)} bottoms, but {layer.type} takes {wanted}.")
        self._names_seen[layer.name] += 1
        repeat = self._names_seen[layer.name]
        scope = Scope(
            layer,
            layer.settings.block(rule.section),
            [self.blobs[blob] for blob in layer.bottoms],
            self.builder,
            label=layer.name if repeat == 1 else f"{layer.name}#{repeat}",
        )
        emitted = rule.emit(scope)
        scope.tops = emitted if isinstance(emitted, list) else [emitted]
        if len(scope.tops) != len(layer.tops):
            raise NetError(f"it has {len(layer.tops)} tops, but {layer.type} gives {len(scope.tops)} here.")
        for index, blob in enumerate(layer.tops):
            self._store(scope, index, blob)
        self.steps.append(scope)

    def _store(self, scope: Scope, index: int, blob: str) -> None:
        layer, tensor = scope.layer, scope.tops[index]
        in_place = RULES[layer.type].in_place
        if not blob:
            raise NetError("one of its tops has an empty name. Give it one.")
        if blob not in self.blobs:
            self._same_memory[blob] = self._same_memory[layer.bottoms[0]] if shares_memory(scope) else []
            self._same_memory[blob].append(blob)
        elif layer.bottoms[index : index + 1] != (blob,):
            raise NetError(f'its top "{blob}" is already made by an earlier layer. Give it a new name.')
        elif not (in_place(scope) if callable(in_place) else in_place):
            raise NetError(
                f'Caffe cannot compute this {layer.type} in place: it would overwrite "{blob}" while still '
                "reading it. Give the top a new name."
            )
        else:
            for other in self._same_memory[blob]:
                if other != blob:
                    self.blobs[other] = scope.reshape(tensor, self.blobs[other].shape)
        self.blobs[blob] = tensor

    def _find_logits(self) -> dict[str, Scope]:
        """Finds the input of each softmax or argmax that reaches an output through no learned layer."""
        checked = {self.blobs[blob].name for blob in self.net.outputs}.union(self.inputs)
        near_output, logits = set(self.net.outputs), {}
        for step in reversed(self.steps):
            layer = step.layer
            if not near_output.intersection(layer.tops):
                continue
            near_output.difference_update(layer.tops)
            if layer.type in _DECIDING_TYPES and step.x.name not in checked:
                checked.add(step.x.name)
                blob = layer.bottoms[0]
                is_free = self.blobs[blob] == step.x and blob not in self.inputs
                logits[blob if is_free else self.builder.fresh(f"{blob}_logits")] = step
            if not step.parameters:
                near_output.update(layer.bottoms)
        return logits


def _rebatched(net: SelectedNet, batch: int | None) -> dict[str, Shape]:
    """Returns the input shapes at a new batch size.

    Only inputs whose first size equals the first input's batch size are changed. The others are assumed to
    have no batch axis.
    """
    declared = next(iter(net.inputs.values()))[:1]
    shapes = {
        name: (batch, *shape[1:]) if batch and shape and shape[:1] == declared else shape
        for name, shape in net.inputs.items()
    }
    for name, shape in shapes.items():
        if problem := size_problem(shape):
            raise BenchError(f'{net.source}: the input "{name}" {problem}. Use a smaller batch.')
    return shapes


def unpooled_classifiers(conversion: Conversion) -> Iterator[Notice]:
    """Yields a warning for each final pooling layer that leaves a classifier several scores per class."""
    last_pooling: dict[str, Scope | None] = {}  # the pooling behind each blob, if only passed along since
    suspects: dict[str, Scope] = {}
    for step in conversion.steps:
        layer = step.layer
        pooling = last_pooling.get(layer.bottoms[0]) if layer.bottoms else None
        if pooling and layer.type in ("Softmax", "Softmax5D"):
            suspects[pooling.label] = pooling
        if layer.type in POOLING_TYPES:
            pooling = step
        elif pooling and not _passes_along(step, pooling):
            pooling = None
        last_pooling.update(dict.fromkeys(layer.tops, pooling))

    # Without a softmax, treat the network as a classifier only if it has learned layers and ends by averaging
    # over most of the feature map.
    has_weights = any(step.parameters for step in conversion.steps)
    for blob in conversion.net.outputs if has_weights else ():
        pooling = last_pooling.get(blob)
        if pooling and _is_nearly_global(pooling):
            suspects[pooling.label] = pooling
    for step in suspects.values():
        if math.prod(step.tops[0].shape[2:]) > 1:
            sizes = step.x.shape[2:]
            remedy = f"kernel_size: {sizes[0]} or " if len(set(sizes)) == 1 else ""
            yield Warn.UNPOOLED_CLASSIFIER(
                place=place(conversion.net.source, step.layer),
                window=spell_shape(read_pooling(step).kernel),
                left=spell_shape(step.tops[0].shape[2:]),
                shape=spell_shape(sizes),
                remedy=remedy,
            )


def _passes_along(step: Scope, pooling: Scope) -> bool:
    if step.layer.type != "Convolution":
        return step.layer.type in _KEEPS_POSITIONS
    # As in MobileNet, whose classifier is a 1×1 convolution after the pooling.
    return math.prod(step.parameters[0].shape[2:]) == 1 and read_pooling(pooling).method == "AVE"


def _is_nearly_global(step: Scope) -> bool:
    pooling = read_pooling(step)
    return pooling.method == "AVE" and all(2 * axis.kernel > axis.size for axis in pooling.axes)
