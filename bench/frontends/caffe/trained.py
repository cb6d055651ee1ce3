"""Matches a weights file's blobs to a net's layers, by layer name as Caffe does."""

import math
from collections.abc import Mapping, Sequence
from itertools import dropwhile
from pathlib import Path

from bench.core.errors import BenchError, did_you_mean, spell_shape
from bench.core.graph import Array, Shape
from bench.frontends.caffe.builder import Values
from bench.frontends.caffe.convert import Conversion
from bench.frontends.caffe.layer import place
from bench.frontends.caffe.scope import Scope

_PROBLEMS_SHOWN = 5


def match_weights(conversion: Conversion, stored: Mapping[str, Sequence[Array]], path: Path) -> Values:
    learners = [step for step in conversion.steps if step.parameters]
    by_name = {step.layer.name: step for step in reversed(learners)}
    values: dict[str, Array] = {}
    problems: list[tuple[Scope, str]] = []
    # Follow the file's order, because Caffe keeps the last copy of a shared blob that it loads.
    for name, blobs in stored.items():
        if step := by_name.get(name):
            if problem := _misfit(step, blobs, path):
                problems.append((step, problem))
            values.update(zip((parameter.key for parameter in step.parameters), blobs, strict=False))

    misfits = {step.label for step, _ in problems}
    for step in learners:
        if step.label not in misfits and any(parameter.key not in values for parameter in step.parameters):
            # Spelling hints are slow, so only the problems that will be shown get one.
            spare = stored.keys() - by_name.keys() if len(problems) < _PROBLEMS_SHOWN else set()
            problems.append((step, _absence(step, step.layer.name in stored, spare, path)))
    if problems:
        lines = [
            f"{place(conversion.net.source, step.layer)} {text}" for step, text in problems[:_PROBLEMS_SHOWN]
        ]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(
                f"{len(problems) - _PROBLEMS_SHOWN} more layers do not fit. Are these another net's weights?"
            )
        raise BenchError("\n".join(lines))
    return values


def _significant(shape: Shape) -> Shape:
    """Strips the leading sizes of 1, which old files add to pad a shape to four or five axes."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def _needs(step: Scope) -> str:
    return " and ".join(spell_shape(parameter.shape) for parameter in step.parameters)


def _misfit(step: Scope, blobs: Sequence[Array], path: Path) -> str | None:
    if len(blobs) != len(step.parameters):
        held = " and ".join(spell_shape(blob.shape) for blob in blobs)
        return f"has {held} in {path.name}, but needs {_needs(step)}. Check bias_term and the layer's type."
    for blob, parameter in zip(blobs, step.parameters, strict=True):
        if _significant(blob.shape) != _significant(parameter.shape):
            cause = f"{step.describe()}, which needs" if step.bottoms else "it needs"
            return (
                f"has {blob.size:,} weights ({spell_shape(blob.shape)}) in {path.name}, but {cause} "
                f"{math.prod(parameter.shape):,} ({spell_shape(parameter.shape)}). "
                "Check the input size, the layer's options and the pooling layers before it."
            )
    return None


def _absence(step: Scope, name_is_taken: bool, spare: set[str], path: Path) -> str:
    if name_is_taken:
        return f"has the name of an earlier layer, so {path.name} cannot fill it. Rename one of them."
    return (
        f"needs weights of {_needs(step)}, but {path.name} has none under that name."
        f"{did_you_mean(step.layer.name, spare)} Check the layer's name and the file."
    )
