"""Selects the inputs, layers and outputs of a Caffe definition that are used for inference.

Every unsupported layer and field among them is listed in a single error.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.core.errors import BenchError, did_you_mean
from bench.core.graph import Shape
from bench.core.notices import Notice
from bench.frontends.base import ImportOptions, size_problem, words
from bench.frontends.caffe.definition import Definition
from bench.frontends.caffe.layer import Layer, blame, place
from bench.frontends.caffe.rules import RULES
from bench.frontends.caffe.sources import SOURCE_TYPES, Declared, declared
from bench.frontends.caffe.text import Block, Field, NetError

_NET_FIELDS = words("layer layers input input_dim input_shape")
# These fields control training or choose a kernel or number type. None of them affects fp32 outputs.
_NET_HINTS = words(
    "name state force_backward debug_info default_forward_type default_backward_type default_forward_math "
    "default_backward_math default_conv_algos_override default_cudnn_math_override global_grad_scale "
    "global_grad_scale_adaptive reduce_buckets"
)
_LAYER_HINTS = words(
    "include exclude phase param blobs_lr weight_decay loss_weight propagate_down forward_type backward_type "
    "forward_math backward_math cudnn_math_override debug transform_param loss_param accuracy_param"
)
_OPTION_HINTS = words(
    "engine filler weight_filler bias_filler scale_filler force_nd_im2col stable_prod_grad "
    "moving_average_fraction dropout_ratio random_seed filter_group cudnn_convolution_algo_seeker "
    "conv_algos_override cudnn_math_override"
)
# Caffe ignores an options block that belongs to a different layer type.
_SECTIONS = frozenset(rule.section for rule in RULES.values())
_LINES_SHOWN = 8


@dataclass(frozen=True)
class SelectedNet:
    source: Path
    inputs: dict[str, Shape]
    layers: list[Layer]
    outputs: list[str]
    warnings: list[Notice]


def select_net(definition: Definition, options: ImportOptions) -> SelectedNet:
    source = definition.source
    active = _active_layers(definition, options.stages)
    feeders = _feeders(source, active)
    feeding = {id(layer) for layer in feeders.values()}
    body, dropped = _split_off_training([layer for layer in active if id(layer) not in feeding])
    outputs = _chosen_outputs(source, options.outputs, body) or _loose_ends(feeders, body, dropped)
    if not outputs:
        raise BenchError(f"{source}: the TEST net has no output. Name one with --output BLOB.")

    trimmed = bool(options.outputs or dropped)
    body = _needed_for(outputs, body) if trimmed else [layer for layer in body if layer.type != "Silence"]
    _refuse_unsupported(definition, body)

    used = {blob for layer in body for blob in layer.bottoms}.union(outputs)
    if not trimmed:
        used.update(blob for blob, layer in feeders.items() if layer.type == "Input")
    kept = [blob for blob in feeders if blob in used]
    undeclared = _undeclared_inputs(definition, body, kept, options)
    given = options.shapes_for(kept + undeclared)
    inputs, warnings = {}, []
    for blob in kept + undeclared:
        feeder = feeders.get(blob)
        with blame(source, feeder):
            said = declared(feeder, blob) if feeder else Declared()
            inputs[blob] = _input_shape(blob, said, given.get(blob))
        if feeder and said.caveat and blob not in given:
            warnings.append(said.caveat.at(place(source, feeder)))
    if not inputs:
        raise BenchError(f"{source}: the outputs depend on no input. Add an Input layer, or change --output.")
    return SelectedNet(source, inputs, body, outputs, warnings)


def _active_layers(definition: Definition, stages: Sequence[str]) -> list[Layer]:
    with blame(definition.source):
        state = definition.tree.block("state")
        level, in_force = state.integer("level", 0), {*state.texts("stage"), *stages}
        for stage in stages:
            known = _stages_of(definition.layers, "include", "exclude")
            if stage not in known:
                listed = ", ".join(known) or "none"
                raise NetError(f'no layer names the stage "{stage}". The stages are: {listed}.')

    def met(rule: Block) -> bool:
        return (
            rule.choice("phase", ("TRAIN", "TEST"), "TEST") == "TEST"
            and rule.integer("min_level", level) <= level <= rule.integer("max_level", level)
            and in_force.issuperset(rule.texts("stage"))
            and in_force.isdisjoint(rule.texts("not_stage"))
        )

    def is_active(layer: Layer) -> bool:
        with blame(definition.source, layer):
            include, exclude = layer.settings.blocks("include"), layer.settings.blocks("exclude")
            if include and exclude:
                raise NetError("it has both include and exclude rules, which Caffe refuses. Keep one kind.")
            return any(map(met, include)) if include else not any(map(met, exclude))

    return [layer for layer in definition.layers if is_active(layer)]


def _stages_of(layers: Sequence[Layer], *kinds: str) -> list[str]:
    rules = [rule for layer in layers for kind in kinds for rule in layer.settings.blocks(kind)]
    return sorted({stage for rule in rules for stage in rule.texts("stage") + rule.texts("not_stage")})


def _feeders(source: Path, layers: Sequence[Layer]) -> dict[str, Layer]:
    """Maps each input blob to the input or data layer that supplies it."""
    sources = [layer for layer in layers if layer.type in SOURCE_TYPES]
    # Networks written for timing use DummyData as their input. Next to a real input, it is a constant.
    sources = [layer for layer in sources if layer.type != "DummyData"] or sources
    feeders: dict[str, Layer] = {}
    for layer in sources:
        for top in layer.tops:
            if top in feeders:
                raise BenchError(f'{place(source, layer)}: the input "{top}" is declared twice. Keep one.')
            feeders[top] = layer
    return feeders


def _split_off_training(layers: Sequence[Layer]) -> tuple[list[Layer], list[Layer]]:
    """Splits the layers into those kept for inference and those used only for training.

    The second list holds the loss, accuracy and HDF5 output layers, and any layers that read their outputs.
    """
    kept, dropped, scores = [], [], set[str]()
    for layer in layers:
        is_training = layer.plain_type.endswith("loss") or layer.plain_type in ("accuracy", "hdf5output")
        if is_training or (layer.type != "Silence" and scores.intersection(layer.bottoms)):
            dropped.append(layer)
            scores.update(layer.tops)
        else:
            kept.append(layer)
    return kept, dropped


def _chosen_outputs(source: Path, wanted: Sequence[str], body: Sequence[Layer]) -> list[str]:
    blobs = {top for layer in body for top in layer.tops}
    for blob in wanted:
        if blob not in blobs:
            raise BenchError(
                f'{source}: --output "{blob}" is not a blob that the TEST net computes.'
                f"{did_you_mean(blob, blobs)} Give the top of a layer."
            )
    return list(dict.fromkeys(wanted))


def _loose_ends(feeders: dict[str, Layer], body: Sequence[Layer], dropped: Sequence[Layer]) -> list[str]:
    """Returns the default outputs: as in Caffe, the blobs that no layer reads. Labels are left out."""
    unread = dict.fromkeys(blob for blob, layer in feeders.items() if layer.type == "Input")
    from_first_input = set(list(feeders)[:1])
    for layer in body:
        for bottom in layer.bottoms:
            unread.pop(bottom, None)
        unread.update(dict.fromkeys(layer.tops))
        if from_first_input.intersection(layer.bottoms):
            from_first_input.update(layer.tops)
    labels = {layer.bottoms[-1] for layer in dropped if len(layer.bottoms) > 1} - from_first_input
    return [blob for blob in unread if blob not in labels]


def _needed_for(outputs: Sequence[str], body: Sequence[Layer]) -> list[Layer]:
    needed, kept = set(outputs), []
    for layer in reversed(body):
        if needed.intersection(layer.tops):
            kept.append(layer)
            needed.update(layer.bottoms)
    return kept[::-1]


def _undeclared_inputs(
    definition: Definition, body: Sequence[Layer], inputs: Sequence[str], options: ImportOptions
) -> list[str]:
    """Returns the blobs that no layer produces but that --input-shape declares as inputs.

    Raises an error for any other blob that is read but never produced.
    """
    made, undeclared = set(inputs), []
    for layer in body:
        for blob in layer.bottoms:
            if blob in made:
                continue
            if not (blob in options.input_shapes or (options.input_shapes and not made)):
                raise BenchError(
                    f'{place(definition.source, layer)}: no layer before it makes its bottom "{blob}".'
                    + _dangling_remedy(definition, blob, made)
                )
            undeclared.append(blob)
            made.add(blob)
        made.update(layer.tops)
    return undeclared


def _dangling_remedy(definition: Definition, blob: str, made: set[str]) -> str:
    with blame(definition.source):
        stages = _stages_of([layer for layer in definition.layers if blob in layer.tops], "include")
    declare = f"declare it as an input with --input-shape {blob}=NxCxHxW."
    if stages:
        return f" It is made in the stages {', '.join(stages)}: choose one with --stage, or {declare}"
    return f"{did_you_mean(blob, made)} Correct the name, or {declare}"


def _input_shape(blob: str, said: Declared, given: Shape | None) -> Shape:
    shape = said.shape if given is None else given
    if shape is None:
        raise NetError(
            f'the size of "{blob}" is not in the definition. Give it with --input-shape {blob}=NxCxHxW.'
        )
    if said.axes == len(shape) + 1:
        shape = (1, *shape)
    if problem := size_problem(shape):
        raise NetError(f'the input "{blob}" {problem}. Correct it, or give --input-shape.')
    return shape


def _refuse_unsupported(definition: Definition, layers: Sequence[Layer]) -> None:
    places: dict[str, list[str]] = defaultdict(list)
    for field in definition.tree.without(*_NET_FIELDS, *_NET_HINTS).fields:
        places[f"net field {field.name}"].append(f"line {field.line}")
    refused = []
    for layer in layers:
        with blame(definition.source, layer):
            for problem, line in _problems(layer):
                places[problem].append(f'line {line} ("{layer.name}")')
                refused.append(layer)
    if not places:
        return

    lines = [f"{definition.source}: these are not supported, and leaving them out could change the result:"]
    for problem, spots in places.items():
        more = f" and {len(spots) - _LINES_SHOWN} more" if len(spots) > _LINES_SHOWN else ""
        lines.append(f"  {problem}: {', '.join(spots[:_LINES_SHOWN])}{more}")
    cut = ""
    if refused:
        computed = {top for layer in layers for top in layer.tops if layer.line < refused[0].line}
        cut = " ".join(f"--output {blob}" for blob in refused[0].bottoms if blob in computed)
    lines.append("Replace or remove them" + (f", or stop before the first with: {cut}" if cut else "."))
    raise BenchError("\n".join(lines))


def _problems(layer: Layer) -> Iterator[tuple[str, int]]:
    rule = RULES.get(layer.type)
    if rule is None:
        yield f'layer type "{layer.type}"' if layer.type else "a layer without a type", layer.line
        return
    for field in _unknown(layer.settings.fields, _LAYER_HINTS | _SECTIONS):
        yield f"{layer.type} field {field.name}", field.line
    options = layer.settings.block(rule.section)
    # In NVCaffe, a filler gives BatchNorm a scale and a shift of its own.
    hints = _OPTION_HINTS - {"scale_filler", "bias_filler"} if layer.type == "BatchNorm" else _OPTION_HINTS
    for field in _unknown(options.fields, hints | words(rule.options)):
        yield f"{layer.type} option {rule.section}.{field.name}", field.line
    for shape in (field for field in options.fields if field.name.endswith("shape")):
        for field in _unknown(getattr(shape.value, "fields", ()), frozenset({"dim"})):
            yield f"{layer.type} option {shape.name}.{field.name}", field.line


def _unknown(fields: Sequence[Field], known: frozenset[str]) -> list[Field]:
    """Returns the fields whose names are not in `known`, keeping only the first field with each name."""
    first: dict[str, Field] = {}
    for field in fields:
        first.setdefault(field.name, field)
    return [field for field in first.values() if field.name not in known]
