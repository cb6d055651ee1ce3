"""Rules for layers that rearrange values without changing them, and layers that only hold constants."""

import itertools
import math

from bench.core.errors import spell_shape
from bench.frontends.caffe.scope import MANY, Role, Rule, Scope, Tensor, resized
from bench.frontends.caffe.sources import declared
from bench.frontends.caffe.text import NetError


def shares_memory(scope: Scope) -> bool:
    """Returns whether Caffe makes the tops share the bottom's memory.

    If so, an in-place write to any of these blobs changes all of them.
    """
    kind = scope.layer.type
    is_idle = kind in ("Concat", "Slice") and len(scope.bottoms) == len(scope.tops) == 1
    return is_idle or kind in ("Split", "Flatten", "Reshape")


def _axis_or_old_name(scope: Scope, old_name: str) -> int:
    if scope.options.has("axis") and scope.options.has(old_name):
        raise scope.options.error(f"it has both axis and {old_name}. Keep one.")
    return scope.axis(1, old_name if scope.options.has(old_name) else "axis")


@Rule("Split")
def split(scope: Scope) -> list[Tensor]:
    return [scope.x] * len(scope.layer.tops)


@Rule("Silence", bottoms=(1, MANY))
def silence(scope: Scope) -> list[Tensor]:
    return []


@Rule("Concat", "concat_param", "axis concat_dim", bottoms=(1, MANY))
def concat(scope: Scope) -> Tensor:
    axis = _axis_or_old_name(scope, "concat_dim")
    for index, part in enumerate(scope.bottoms):
        has_same_rank = len(part.shape) == len(scope.x.shape)
        if not has_same_rank or resized(part.shape, axis, 1) != resized(scope.x.shape, axis, 1):
            raise NetError(
                f"{scope.describe()} and {scope.describe(index)}, but they may differ on axis {axis} only. "
                "Check the input size and the layers before it."
            )
    return scope.concat(scope.bottoms, axis)


@Rule("Slice", "slice_param", "axis slice_dim slice_point")
def slice_(scope: Scope) -> list[Tensor]:
    axis, count = _axis_or_old_name(scope, "slice_dim"), len(scope.layer.tops)
    shape, points = scope.x.shape, scope.options.integers("slice_point")
    if not points and (not count or shape[axis] % count):
        raise NetError(
            f"{scope.describe()}, and {count} tops do not divide axis {axis}. Give each slice_point."
        )
    edges = [0, *points, shape[axis]] if points else list(range(0, shape[axis] + 1, shape[axis] // count))
    if len(edges) != count + 1 or edges != sorted(set(edges)):
        raise NetError(f"its {count} tops need {count - 1} rising slice_point between 0 and {shape[axis]}.")
    return [
        scope.window(scope.x, resized((0,) * len(shape), axis, start), resized(shape, axis, end - start))
        for start, end in itertools.pairwise(edges)
    ]


@Rule("Crop", "crop_param", "axis offset", bottoms=(2, 2))
def crop(scope: Scope) -> Tensor:
    axis, (x, like) = scope.axis(2), scope.bottoms
    cropped, offsets = len(x.shape) - axis, scope.options.integers("offset", minimum=0) or [0]
    if len(offsets) not in (1, cropped):
        raise scope.options.error(f"it has {len(offsets)} offset for {cropped} axes. Give one, or one each.")
    starts = [0] * axis + (offsets * cropped if len(offsets) == 1 else offsets)
    shape = x.shape[:axis] + like.shape[axis : len(x.shape)]
    if len(shape) < len(x.shape) or any(a + b > c for a, b, c in zip(starts, shape, x.shape, strict=True)):
        raise NetError(
            f"{scope.describe()}, which does not hold {spell_shape(like.shape[axis:])} at offset "
            f"{', '.join(map(str, offsets))}. Check offset and the input size."
        )
    return scope.window(x, starts, shape)


@Rule("Flatten", "flatten_param", "axis end_axis")
def flatten(scope: Scope) -> Tensor:
    start, end, shape = scope.axis(1), scope.axis(-1, "end_axis") + 1, scope.x.shape
    if end < start:
        raise scope.options.error("end_axis comes before axis. Swap them.")
    return scope.reshape(scope.x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


@Rule("Flatten5D")
def flatten_to_five_axes(scope: Scope) -> Tensor:
    return scope.reshape(scope.x, (scope.x.shape[0], math.prod(scope.x.shape[1:]), 1, 1, 1))


@Rule("Reshape", "reshape_param", "shape axis num_axes")
def reshape(scope: Scope) -> Tensor:
    old, dims = scope.x.shape, scope.options.block("shape").integers("dim", minimum=-1)
    start, axes = scope.options.integer("axis", 0), scope.options.integer("num_axes", -1, minimum=-1)
    if start < 0:
        start += len(old) + 1
    end = len(old) if axes == -1 else start + axes
    misfit = NetError(
        f"{scope.describe()}, which does not fit the shape [{', '.join(map(str, dims))}] at axis {start}. "
        "Use 0 to keep a size such as the batch, and one -1 to infer another."
    )
    if not 0 <= start <= end <= len(old) or dims.count(-1) > 1 or 0 in dims[len(old) - start :]:
        raise misfit
    new = [*old[:start], *(dim or old[start + index] for index, dim in enumerate(dims)), *old[end:]]
    if -1 in new:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    if math.prod(new) != math.prod(old):
        raise misfit
    return scope.reshape(scope.x, tuple(new))


@Rule("Tile", "tile_param", "axis tiles")
def tile(scope: Scope) -> Tensor:
    axis, tiles, shape = scope.axis(1), scope.options.integer("tiles", minimum=1), scope.x.shape
    repeats = scope.integers(resized((1,) * len(shape), axis, tiles))
    return scope.op("Tile", scope.x, repeats, shape=resized(shape, axis, shape[axis] * tiles))


@Rule("BatchReindex", bottoms=(2, 2))
def batch_reindex(scope: Scope) -> Tensor:
    x, rows = scope.bottoms
    if len(rows.shape) != 1 or not x.shape:
        raise NetError(f"{scope.describe(1)}, but must be a list of rows of the first bottom.")
    return scope.lookup(x, rows)


def permute_order(scope: Scope) -> list[int]:
    named, axes = scope.options.integers("order", minimum=0), range(len(scope.x.shape))
    order = named + [axis for axis in axes if axis not in named]
    if sorted(order) != list(axes):
        raise scope.options.error(f"order must name different axes, and {scope.describe()}.")
    return order


@Rule("Permute", "permute_param", "order")
def permute(scope: Scope) -> Tensor:
    return scope.transpose(scope.x, permute_order(scope))


@Rule("ShuffleChannel", "shuffle_channel_param", "group")
def shuffle_channel(scope: Scope) -> Tensor:
    shape, group = scope.x.shape, scope.options.integer("group", 1, minimum=1)
    if shape[scope.axis(1)] % group:
        raise scope.options.error(
            f"group is {group}, which must divide the channels, but {scope.describe()}."
        )
    grouped = scope.reshape(scope.x, (shape[0], group, shape[1] // group, math.prod(shape[2:])))
    return scope.reshape(scope.transpose(grouped, (0, 2, 1, 3)), shape)


@Rule("Parameter", "parameter_param", "shape", bottoms=(0, 0))
def parameter(scope: Scope) -> Tensor:
    return scope.learned(tuple(scope.options.block("shape").integers("dim")), Role.TABLE)


@Rule("DummyData", "dummy_data_param", "shape num channels height width data_filler", bottoms=(0, 0))
def dummy_data(scope: Scope) -> list[Tensor]:
    fillers = scope.options.blocks("data_filler")
    if any(filler.text("type", "constant") != "constant" for filler in fillers):
        raise NetError("its values are random, so nothing can be checked. Make it an Input layer.")
    values = itertools.cycle([filler.number("value", 0) for filler in fillers] or [0])
    return [scope.filled(declared(scope.layer, top).shape or (), next(values)) for top in scope.layer.tops]
