"""Converts a Caffe network to ONNX nodes at one batch size, by applying each layer's rule in turn."""

from collections import Counter
from dataclasses import dataclass

from bench.core.errors import BenchError
from bench.core.graph import Shape
from bench.core.net import Input, Tap
from bench.frontends.base import size_problem
from bench.frontends.caffe.builder import GraphBuilder, Parameter, Tensor
from bench.frontends.caffe.layer import Layer, blame
from bench.frontends.caffe.rules import RULES
from bench.frontends.caffe.rules.recurrent import STATE_COUNTS
from bench.frontends.caffe.rules.shaping import shares_memory
from bench.frontends.caffe.scope import Scope
from bench.frontends.caffe.select import Net
from bench.frontends.caffe.text import Fault

# These layers discard so much information that a wrong input can still give a plausible output.
_DECIDING_TYPES = ("Softmax", "Softmax5D", "ArgMax")


@dataclass(frozen=True)
class Conversion:
    net: Net
    inputs: dict[str, Input]
    steps: list[Scope]
    builder: GraphBuilder
    blobs: dict[str, Tensor]  # the final value of each blob
    outputs: dict[str, str]  # maps each graph output to its blob
    logits: dict[str, Scope]  # maps each logits tensor to the softmax or argmax step that reads it

    @property
    def batch(self) -> int:
        return (*next(iter(self.inputs.values())).shape, 1)[0]

    def output_tensors(self, logits: bool) -> dict[str, Tensor]:
        tensors = {name: self.blobs[blob] for name, blob in self.outputs.items()}
        return tensors | {name: step.x for name, step in self.logits.items() if logits}

    def time_steps(self) -> list[int]:
        return [step.x.shape[0] for step in self.steps if step.layer.type in STATE_COUNTS]

    def index_outputs(self) -> list[str]:
        positions = self._positions()
        return [name for name, tensor in self.output_tensors(False).items() if tensor.name in positions]

    def taps(self) -> list[tuple[Scope, Tap, Tensor]]:
        last_writers = {blob: step.label for step in self.steps for blob in step.layer.tops}
        positions, found = self._positions(), []
        for step in self.steps:
            for blob, tensor in zip(step.layer.tops, step.tops, strict=True):
                is_last = last_writers[blob] == step.label and blob not in self.inputs
                name = blob if is_last else f"{blob}@{step.label}"
                tap = Tap(
                    step.layer.name, step.layer.type, blob, name, tensor.shape, tensor.name in positions
                )
                found.append((step, tap, tensor))
        return found

    def _positions(self) -> set[str]:
        return {
            step.tops[-1].name
            for step in self.steps
            if (step.layer.type == "ArgMax" and not step.options.flag("out_max_val", False))
            or (step.layer.type == "Pooling" and len(step.tops) == 2)
        }


def convert(net: Net, batch: int | None, opset: int) -> Conversion:
    shapes = _rebatched(net, batch)
    walk = _Walk(net, shapes, opset)
    for layer in net.layers:
        with blame(net.source, layer):
            walk.add(layer)

    limits = {
        source: limit
        for step in walk.steps
        for tensor, limit in step.indices
        for source in walk.builder.sources_of(tensor)
    }
    inputs = {name: Input(shape, whole_below=limits.get(name)) for name, shape in shapes.items()}
    outputs = {walk.builder.fresh(f"{blob}_out") if blob in inputs else blob: blob for blob in net.outputs}
    return Conversion(net, inputs, walk.steps, walk.builder, walk.blobs, outputs, _logits(walk, net))


def _rebatched(net: Net, batch: int | None) -> dict[str, Shape]:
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


class _Walk:
    def __init__(self, net: Net, inputs: dict[str, Shape], opset: int) -> None:
        self.builder = GraphBuilder(opset, [*inputs, *(top for layer in net.layers for top in layer.tops)])
        self.blobs = {name: Tensor(name, shape) for name, shape in inputs.items()}
        self.steps: list[Scope] = []
        self._same_memory = {name: [name] for name in inputs}
        self._shared: dict[str, Parameter] = {}
        self._names_seen: Counter[str] = Counter()

    def add(self, layer: Layer) -> None:
        rule = RULES[layer.type]
        fewest, most = rule.bottoms
        if not fewest <= len(layer.bottoms) <= most:
            wanted = f"at least {fewest}" if len(layer.bottoms) < fewest else f"at most {most}"
            raise Fault(f"it has {len(layer.bottoms)} bottoms, but {layer.type} takes {wanted}.")
        self._names_seen[layer.name] += 1
        repeat = self._names_seen[layer.name]
        scope = Scope(
            layer,
            layer.settings.block(rule.section),
            [self.blobs[blob] for blob in layer.bottoms],
            self.builder,
            label=layer.name if repeat == 1 else f"{layer.name}#{repeat}",
            shared=self._shared,
        )
        emitted = rule.emit(scope)
        scope.tops = emitted if isinstance(emitted, list) else [emitted]
        if len(scope.tops) != len(layer.tops):
            raise Fault(f"it has {len(layer.tops)} tops, but {layer.type} gives {len(scope.tops)} here.")
        for index, blob in enumerate(layer.tops):
            self._store(scope, index, blob)
        self.steps.append(scope)

    def _store(self, scope: Scope, index: int, blob: str) -> None:
        layer, tensor = scope.layer, scope.tops[index]
        if not blob:
            raise Fault("one of its tops has an empty name. Give it one.")
        if blob not in self.blobs:
            self._same_memory[blob] = self._same_memory[layer.bottoms[0]] if shares_memory(scope) else []
            self._same_memory[blob].append(blob)
        elif layer.bottoms[index : index + 1] != (blob,):
            raise Fault(f'its top "{blob}" is already made by an earlier layer. Give it a new name.')
        elif not RULES[layer.type].in_place(scope):
            raise Fault(
                f'Caffe cannot compute this {layer.type} in place: it would overwrite "{blob}" while still '
                "reading it. Give the top a new name."
            )
        else:
            for other in self._same_memory[blob]:
                if other != blob:
                    self.blobs[other] = scope.reshape(tensor, self.blobs[other].shape)
        self.blobs[blob] = tensor


def _logits(walk: _Walk, net: Net) -> dict[str, Scope]:
    """Finds the input of each softmax or argmax that reaches an output with no learned layer in between."""
    checked = {walk.blobs[blob].name for blob in net.outputs}
    near_output, logits = set(net.outputs), {}
    for step in reversed(walk.steps):
        layer = step.layer
        if not near_output.intersection(layer.tops):
            continue
        near_output.difference_update(layer.tops)
        if layer.type in _DECIDING_TYPES and step.x.name not in checked and step.x.name not in net.inputs:
            checked.add(step.x.name)
            blob = layer.bottoms[0]
            is_free = walk.blobs[blob] == step.x and blob not in net.inputs
            logits[blob if is_free else walk.builder.fresh(f"{blob}_logits")] = step
        if not step.parameters:
            near_output.update(layer.bottoms)
    return logits
