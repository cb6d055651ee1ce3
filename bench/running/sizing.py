"""Chooses the sizes at which an engine for a range is timed and checked, or refuses the range."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.calibration.scales import SUFFIX
from bench.check.allowances import selected_outputs
from bench.check.own_sizes import OwnSizes
from bench.converters.ranges import open_ranges, require_ranges
from bench.core.errors import BenchError, spell_shape
from bench.core.graph import Shape
from bench.core.net import Summary
from bench.core.sizes import BATCH, Range, spell_sizes
from bench.data.arrays import arrays_in
from bench.data.dataset import stack_in
from bench.data.sets import ItemSet
from bench.frontends.onnx.opening import marked
from bench.frontends.ranges import Axes, Ranges
from bench.inputs.generating import fitting_every_size
from bench.tasks.base import Task
from bench.tasks.table import plan_task
from bench.workloads.workload import Workload


@dataclass(frozen=True)
class Size:
    """A network at one size from each of its ranges."""

    workload: Workload
    batch: int
    summary: Summary


@dataclass(frozen=True)
class RangeSizes:
    axes: Axes
    timed: tuple[Size, ...]  # all the least sizes, all the best and all the most, without repeats
    between: Size | None  # it is checked, but not timed

    @property
    def shapes(self) -> dict[str, tuple[Shape, Shape]]:
        """The least and the most shape of each input."""
        least, most = self.timed[0].summary.inputs, self.timed[-1].summary.inputs
        return {name: (spec.shape, most[name].shape) for name, spec in least.items()}


def ranges_for(workload: Workload, batch_range: Range | None) -> dict[str, Range]:
    """Returns all the ranges of a workload's engine, if it is a workload that can have any."""
    ranges = ({BATCH: batch_range} if batch_range else {}) | dict(workload.ranges)
    if ranges and workload.engine:
        raise BenchError(
            f"{workload.engine.path}: it is already built, so {_flags(ranges)} cannot apply. Give one size, "
            "or give the net that it was built from."
        )
    if ranges and workload.generates:
        raise BenchError(
            f"{workload.name}: it generates, and a decoder is built for one size, so {_flags(ranges)} cannot "
            "apply. Give a list, as in --batch 1,8, or add --dim sequence to time one pass."
        )
    return ranges


def sizes_within(workload: Workload, batch: int, ranges: Mapping[str, Range]) -> RangeSizes:
    """`workload` and `batch` are at the best sizes."""
    axes, timed = _axes(workload, batch, ranges), list[Size]()
    # The most comes first, as that is the one that may be past a limit.
    for values in dict.fromkeys(list(zip(*ranges.values(), strict=True))[::-1]):
        sizes = dict(zip(ranges, values, strict=True))
        timed.insert(0, _size(workload, batch, sizes, ranges))
    found = RangeSizes(axes, tuple(timed), _between(workload, batch, ranges))
    _require_shapes_within(workload, found, ranges)
    return found


def task_within(workload: Workload, data: Path, name: str | None) -> tuple[Workload, Task]:
    """Plans the task on the workload at the sizes that hold its items, and returns the two.

    Those are the most of each range for items that have their own sizes, and otherwise the best.
    """
    if not (ranges := workload.ranges):
        return workload, plan_task(workload, data, name)
    batch = workload.default_batch()
    workload = resized(workload, _sizes_of_arrays(workload, _axes(workload, batch, ranges), data))
    task, most = plan_task(workload, data, name), {size_name: own.most for size_name, own in ranges.items()}
    if task.dataset.has_own_sizes and not most.items() <= workload.options.dims.items():
        workload = _size(workload, batch, most, ranges).workload
        task = plan_task(workload, data, name)
    return workload, task


def for_calibration(workload: Workload, for_data: Workload, path: Path | None) -> Workload:
    """Returns the workload at the sizes that --calibration has, which need not be those of --data."""
    if not (path and workload.ranges):
        return for_data
    if path.suffix.lower() == SUFFIX:
        return workload
    axes = _axes(workload, workload.default_batch(), workload.ranges)
    sizes = _sizes_of_arrays(workload, axes, path)
    return resized(workload, sizes) if sizes else for_data


def own_sizes_of(dataset: ItemSet, for_data: Workload, best: Size, ranges: Ranges, axes: Axes) -> OwnSizes:
    """Says how to run the items, which the set pads to the sizes of `for_data`, at their own sizes."""
    own = {name: sizes for name, sizes in ranges.items() if name == BATCH or dataset.has_own_sizes}
    batch, frontend = best.batch, best.workload.frontend
    if BATCH in own and len(own) > 1 and dataset.minds_padding:
        batch = own[BATCH].least  # the fewer its neighbours, the less an item is padded
    return OwnSizes(
        axes=axes,
        ranges=own,
        padded=for_data.summary(batch),
        selected=frozenset(selected_outputs(for_data.frontend.graph(batch)) if for_data.has_graph else ()),
        pads_on_the_left=dataset.pads_on_the_left,
        marked_graph=lambda: marked(frontend.open_graph(open_ranges(ranges), best.batch).graph, axes),
    )


def _axes(workload: Workload, batch: int, ranges: Mapping[str, Range]) -> Axes:
    with fitting_every_size(workload.ranges):
        return require_ranges(workload, batch, ranges)


def _sizes_of_arrays(workload: Workload, axes: Axes, data: Path) -> dict[str, int]:
    """Returns the named sizes of items that come in one array, and so cannot be cut to fit."""
    found, specs = {}, workload.summary().inputs
    stacks = {name.lower(): stack for name, stack in arrays_in(data).items()}
    for name, spec in specs.items():
        # The array for a lone input may have any name.
        if not (stack := stacks.get(name.lower()) or (stack_in(data) if len(specs) == 1 else None)):
            continue
        shape, dtype = stack.shape_and_type()
        are_pictures = dtype == "uint8" != spec.dtype and len(spec.shape) == 4  # which are resized
        if are_pictures or len(shape) != len(spec.shape):
            continue
        whole = np.insert(shape[1:], spec.batch_axis, 0).tolist() if spec.batch_axis else shape
        for axis, size_name in axes.get(name, {}).items():
            own, found[size_name] = workload.ranges[size_name], whole[axis]
            if not own.least <= whole[axis] <= own.most:
                raise BenchError(
                    f'{data}: each item of "{name}" is {spell_shape(shape[1:])}, so its {size_name} is '
                    f"{whole[axis]}, outside --dim {size_name}={own}. Widen the range, or give other data."
                )
    return found


def resized(workload: Workload, sizes: Mapping[str, int]) -> Workload:
    """Returns a workload at other sizes, with the values that planning chose for its inputs."""
    return replace(workload.with_dims(sizes), chosen=workload.chosen, manifest=workload.manifest)


def _size(workload: Workload, batch: int, sizes: Mapping[str, int], ranges: Mapping[str, Range]) -> Size:
    batch = sizes.get(BATCH, batch)
    try:
        with fitting_every_size(workload.ranges):
            sized = resized(workload, {name: size for name, size in sizes.items() if name != BATCH})
            return Size(sized, batch, sized.summary(batch))
    except BenchError as error:
        raise BenchError(f"{_flags(ranges)} includes {', '.join(spell_sizes(sizes))}. {error}") from None


def _between(workload: Workload, batch: int, ranges: Mapping[str, Range]) -> Size | None:
    """Prefers odd sizes. A net with strides may work only at multiples of some step, as its range is."""
    for has_steps in (False, True):
        choice: dict[str, int | None] = {}
        for name, own in ranges.items():
            choice[name] = own.between(math.gcd(*own) if has_steps and name != BATCH else 1, choice.values())
        if any(choice.values()):
            sizes = {name: size or ranges[name].best for name, size in choice.items()}
            with suppress(BenchError):
                return _size(workload, batch, sizes, ranges)
    return None


def _require_shapes_within(workload: Workload, sizes: RangeSizes, ranges: Mapping[str, Range]) -> None:
    """A range overrides --input-shape, as any --dim or --batch does, but it must not contradict it."""
    specs = sizes.timed[0].summary.inputs
    for name, shape in workload.options.input_shapes.items():
        name = name or next(iter(specs))
        if name not in specs:  # --output has cut it off
            continue
        least, most = sizes.shapes[name]
        for axis in range(len(least)):
            given = shape[axis - len(least)] if len(least) - axis <= len(shape) else least[axis]
            is_a_placeholder = given == 1 and axis == specs[name].batch_axis
            if least[axis] < most[axis] and not (is_a_placeholder or least[axis] <= given <= most[axis]):
                raise BenchError(
                    f'--input-shape makes "{name}" {spell_shape(shape)}, but with {_flags(ranges)} it is '
                    f"from {spell_shape(least)} to {spell_shape(most)}. Change one of them."
                )


def _flags(ranges: Mapping[str, Range]) -> str:
    return " ".join(
        f"--batch {own}" if name == BATCH else f"--dim {name}={own}" for name, own in ranges.items()
    )
