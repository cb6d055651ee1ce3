"""Generates the array for each network input from its fill, the description of its values."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Array, Shape
from bench.core.net import Fill, Input, Mask, Needed, Span, Values
from bench.core.sizes import Range, spell_sizes
from bench.inputs.seeding import SAMPLE_COUNT, sample_order, seeded_input, uniform


class _OtherShape(BenchError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}. Reshape them, or change --input-shape.")
        self.problem = problem


@contextmanager
def fitting_every_size(ranges: Mapping[str, Range]) -> Iterator[None]:
    """Names the ranges if the user's values do not fit, since no reshaping would then help."""
    try:
        yield
    except _OtherShape as error:
        if not ranges:
            raise
        raise BenchError(
            f"{error.problem} at one of the sizes of --dim {' and '.join(spell_sizes(ranges))}. An array has "
            "only one size, so give --input a number or LOW..HIGH, or give the arrays to --data."
        ) from None


def input_values(inputs: Mapping[str, Input], amplitude: float = 1.0, seed: str = "") -> dict[str, Array]:
    """Generates an array for each input. A different `seed` gives different values of the same kind."""
    values = {}
    for name, spec in inputs.items():
        drawn = _drawn(name, spec.batch_first(), amplitude, seed)
        placed = np.moveaxis(drawn, 0, spec.batch_axis) if spec.batch_axis else drawn
        values[name] = np.asarray(placed, order="C")
    return values


def with_fills(inputs: Mapping[str, Input], fills: Mapping[str, Fill]) -> dict[str, Input]:
    """Returns the inputs with these fills, rejecting values that do not fit an input's type or shape."""
    filled = dict(inputs)
    for name, fill in fills.items():
        spec = filled[name] = replace(inputs[name], fill=fill)
        if isinstance(fill, Values):
            _require_type(name, spec, fill.array)
            rows_of(name, spec, fill)
        elif isinstance(fill, Span):
            _require_type(name, spec, np.array([fill.low, fill.high]))
    return filled


def rows_of(name: str, spec: Input, values: Values) -> Array:
    """Returns the user's array with the batch axis first.

    The array may hold any number of items, or a single item without a batch axis.
    """
    array, axis = values.array, spec.batch_axis
    if not array.ndim or (array.size == 1 == math.prod(spec.shape)):
        return np.broadcast_to(array.ravel()[0], spec.batch_first().shape)
    if axis is not None and array.ndim == len(spec.shape) - 1:
        array = np.expand_dims(array, axis)
    others = [place for place in range(len(spec.shape)) if place != axis]
    if array.ndim != len(spec.shape) or any(array.shape[place] != spec.shape[place] for place in others):
        raise _OtherShape(
            f'{values.file or "--input"}: the values for "{name}" are {spell_shape(values.array.shape)}, '
            f"but the input is {spell_shape(spec.shape)}"
        )
    return np.moveaxis(array, axis, 0) if axis else array


def described(inputs: Mapping[str, Input]) -> dict[str, str]:
    """Describes in words the values of each input that is not filled with plain noise."""
    words = {}
    for name, spec in inputs.items():
        if spec.fill:
            words[name] = str(spec.fill)
        elif spec.whole_below:
            words[name] = f"0 to {spec.whole_below - 1}"
        if isinstance(spec.fill, Values) and spec.shape:
            has, needs = len(rows_of(name, spec, spec.fill)), spec.batch_first().shape[0]
            if has > needs:
                words[name] += f", the first {needs} of its {has} items"
            elif has < needs:
                words[name] += ", repeated"
    return words


def _require_type(name: str, spec: Input, numbers: Array) -> None:
    dtype = np.dtype(spec.dtype)
    if dtype.kind == "f":
        high = float(np.finfo(dtype).max)
        low, numbers = -high, numbers[np.isfinite(numbers)]
    else:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    is_whole = dtype.kind == "f" or numbers.dtype.kind != "f" or np.array_equal(numbers, np.floor(numbers))
    if not is_whole or (numbers.size and not low <= numbers.min().item() <= numbers.max().item() <= high):
        kind = "numbers" if dtype.kind == "f" else "whole numbers"
        raise BenchError(f'--input: "{name}" is {dtype}. Give {kind} from {low:g} to {high:g}.')


def _drawn(name: str, spec: Input, amplitude: float, seed: str) -> Array:
    match spec.fill:
        case Span() as span:
            return _within(span, f"input/{name}{seed}", spec, is_other=bool(seed))
        case Mask():
            return _padded(spec.shape).astype(spec.dtype)
        case Values() as values:
            rows = rows_of(name, spec, values)
            rows = rows[np.arange(spec.shape[0]) % len(rows)] if spec.shape else rows
            # With another seed, rotate the values by one place, which changes them but keeps them valid.
            return np.asarray(np.roll(rows, 1) if seed and rows.ndim > 1 else rows, spec.dtype)
        case Needed():  # placeholder values, used only to work out shapes
            return np.ones(spec.shape, spec.dtype)
    return seeded_input(name + seed, spec, amplitude)


def _within(span: Span, label: str, spec: Input, is_other: bool) -> Array:
    """Draws seeded values within the span. As with noise, a large batch repeats its first few rows."""
    if span.low == span.high:
        return np.full(spec.shape, span.low, spec.dtype)
    has_rows = len(spec.shape) > 1 and spec.batch_axis is not None
    shape = (min(SAMPLE_COUNT, spec.shape[0]), *spec.shape[1:]) if has_rows else spec.shape
    # Combine two draws, because each has only 16 bits and a lookup table may have over 2**16 rows.
    coarse, fine = (
        uniform(f"{label}/{part}", shape, 0.5).astype(np.float64) + 0.5 for part in ("coarse", "fine")
    )
    shares = np.asarray(coarse + fine / 2**16)
    if span.is_whole or np.dtype(spec.dtype).kind != "f":
        values = np.asarray(np.minimum(np.floor(span.low + shares * (span.high - span.low + 1)), span.high))
        # Include both ends of the range, since indexing bugs are most likely to show there.
        first_row = values[0] if has_rows else values
        if first_row.size > 2:
            # They change places in another draw, for a net that reads only its first token.
            first_row.flat[:2] = (span.low, span.high) if is_other else (span.high, span.low)
    else:
        values = span.low * (1 - shares) + span.high * shares
    return np.asarray(values[sample_order(spec.shape[0])] if has_rows else values, spec.dtype)


def _padded(shape: Shape) -> Array:
    """Returns a padding mask: each row is ones followed by zeros, which take an eighth to a half of it."""
    if len(shape) < 2:
        return _padded((1, *shape))[0] if shape else np.ones(())
    length = shape[-1]
    kept = np.array(
        [max(1, length - max(1, length * (sample + 1) // 8)) for sample in sample_order(shape[0])]
    )
    return np.broadcast_to(np.arange(length) < kept.reshape(-1, *[1] * (len(shape) - 1)), shape)
