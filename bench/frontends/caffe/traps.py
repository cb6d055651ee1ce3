"""Warns about definitions that run but probably do not compute what their author intended."""

import math
from collections.abc import Iterator

from bench.core.errors import spell_shape
from bench.frontends.caffe.convert import Conversion
from bench.frontends.caffe.layer import place
from bench.frontends.caffe.rules.pooling import POOLING_TYPES, read_pooling
from bench.frontends.caffe.scope import Scope

_KEEPS_POSITIONS = ("ReLU", "Dropout", "BatchNorm", "Scale", "Flatten", "Reshape", "Split")


def find_traps(conversion: Conversion) -> Iterator[str]:
    yield from conversion.net.warnings
    for step in conversion.steps:
        yield from (f"{place(conversion.net.source, step.layer)}: {warning}" for warning in step.warnings)
    yield from unpooled_classifiers(conversion)


def unpooled_classifiers(conversion: Conversion) -> Iterator[str]:
    """Yields a warning for each final pooling layer that leaves a classifier several scores per class."""
    source = conversion.net.source
    last_pooling: dict[str, Scope] = {}  # the pooling layer behind each blob, if only passed along since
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
        for top in layer.tops:
            last_pooling.pop(top, None)
            if pooling:
                last_pooling[top] = pooling

    # Without a softmax, treat the network as a classifier only if it has learned layers and ends by averaging
    # over most of the feature map.
    has_weights = any(step.parameters for step in conversion.steps)
    for blob in conversion.net.outputs if has_weights else ():
        if (pooling := last_pooling.get(blob)) and _is_nearly_global(pooling):
            suspects[pooling.label] = pooling
    for step in suspects.values():
        if math.prod(step.tops[0].shape[2:]) > 1:
            sizes = step.x.shape[2:]
            remedy = f"kernel_size: {sizes[0]} or " if len(set(sizes)) == 1 else ""
            yield (
                f"{place(source, step.layer)}: its {spell_shape(read_pooling(step).kernel)} window leaves "
                f"{spell_shape(step.tops[0].shape[2:])} of the {spell_shape(sizes)} map, where a classifier "
                f"needs 1×1: each class gets several scores. Use {remedy}global_pooling: true."
            )


def _passes_along(step: Scope, pooling: Scope) -> bool:
    if step.layer.type != "Convolution":
        return step.layer.type in _KEEPS_POSITIONS
    # As in MobileNet, whose classifier is a 1×1 convolution after the pooling.
    return math.prod(step.parameters[0].shape[2:]) == 1 and read_pooling(pooling).method == "AVE"


def _is_nearly_global(step: Scope) -> bool:
    pooling = read_pooling(step)
    return pooling.method == "AVE" and all(2 * axis.kernel > axis.size for axis in pooling.axes)
