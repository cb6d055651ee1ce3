"""Finds every unsupported layer and field, so that a single error message can list them all."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from bench.core.errors import BenchError
from bench.frontends.caffe.definition import Definition
from bench.frontends.caffe.layer import Layer, blame
from bench.frontends.caffe.rules import RULES
from bench.frontends.caffe.text import Field


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These fields control training or choose a kernel or number type. None of them affects fp32 outputs.
_NET_HINTS = _names(
    "name state force_backward debug_info default_forward_type default_backward_type default_forward_math "
    "default_backward_math default_conv_algos_override default_cudnn_math_override global_grad_scale "
    "global_grad_scale_adaptive reduce_buckets"
)
_LAYER_HINTS = _names(
    "include exclude phase param blobs_lr weight_decay loss_weight propagate_down forward_type backward_type "
    "forward_math backward_math cudnn_math_override debug transform_param loss_param accuracy_param"
)
_OPTION_HINTS = _names(
    "engine filler weight_filler bias_filler scale_filler force_nd_im2col stable_prod_grad "
    "moving_average_fraction dropout_ratio random_seed filter_group cudnn_convolution_algo_seeker "
    "conv_algos_override cudnn_math_override"
)
# Caffe ignores an options block that belongs to a different layer type.
_SECTIONS = frozenset(rule.section for rule in RULES.values())
_LINES_SHOWN = 8


def refuse_unsupported(definition: Definition, layers: Sequence[Layer]) -> None:
    places: dict[str, list[str]] = defaultdict(list)
    for field in definition.settings.fields:
        if field.name not in _NET_HINTS:
            places[f"net field {field.name}"].append(f"line {field.line}")
    refused = []
    for layer in layers:
        with blame(definition.source, layer):
            found = list(_problems(layer))
        for problem, line in found:
            places[problem].append(f'line {line} ("{layer.name}")')
        if found:
            refused.append(layer)
    if not places:
        return

    lines = [f"{definition.source}: these are not supported, and leaving them out could change the result:"]
    for problem, spots in places.items():
        more = f" and {len(spots) - _LINES_SHOWN} more" if len(spots) > _LINES_SHOWN else ""
        lines.append(f"  {problem}: {', '.join(spots[:_LINES_SHOWN])}{more}")
    computed = (
        {top for layer in layers for top in layer.tops if layer.line < refused[0].line} if refused else ()
    )
    cut = " ".join(f"--output {blob}" for layer in refused[:1] for blob in layer.bottoms if blob in computed)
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
    for field in _unknown(options.fields, hints | rule.options):
        yield f"{layer.type} option {rule.section}.{field.name}", field.line
    for shape in (field for field in options.fields if field.name.endswith("shape")):
        for field in _unknown(getattr(shape.value, "fields", ()), frozenset({"dim"})):
            yield f"{layer.type} option {shape.name}.{field.name}", field.line


def _unknown(fields: Sequence[Field], known: frozenset[str]) -> list[Field]:
    """Returns the fields whose names are not in `known`, keeping only the first field with each name."""
    return list({field.name: field for field in reversed(fields) if field.name not in known}.values())[::-1]
