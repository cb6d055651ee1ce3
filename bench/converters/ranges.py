"""What the converters need for an engine that takes ranges of sizes."""

from bench.agent.wire import Fields
from bench.converters.base import Variant
from bench.core.sizes import BATCH, Range
from bench.frontends.ranges import Axes, FixedSize, Ranges, shapes_at
from bench.workloads.workload import Workload


def open_ranges(ranges: Ranges) -> dict[str, Range]:
    """Returns the ranges that hold more than one size, in an order that does not depend on the user's."""
    return {name: own for name, own in sorted(ranges.items()) if own.least < own.most}


def require_ranges(workload: Workload, batch: int, ranges: Ranges) -> Axes:
    """Refuses a source that plainly cannot take the ranges, and returns the axes that they open.

    The workload and `batch` are at the best sizes. This exports nothing, so `convert` may find more.
    """
    if not (ranges := open_ranges(ranges)):
        return {}
    frontend = workload.frontend
    if workload.engine:
        raise FixedSize(workload.engine.path, ranges, "it is already built")
    if workload.generates:
        raise FixedSize(workload.name, ranges, "a model that generates is built for one batch and prompt")
    for name in ranges.keys() - {BATCH, *frontend.size_names}:
        cause = f'its inputs have no open size named "{name}"'
        raise FixedSize(workload.name, {name: ranges[name]}, cause, "`bench show` gives their shapes")
    return frontend.open_axes(ranges, batch)


def fields_of(variant: Variant, axes: Axes) -> Fields:
    """Returns each input's least, best and most shapes for the backend, or nothing for a fixed engine."""
    if not axes:
        return {}
    best = {name: spec.shape for name, spec in variant.summary.inputs.items()}
    least = shapes_at(best, axes, {name: own.least for name, own in variant.ranges.items()})
    most = shapes_at(best, axes, {name: own.most for name, own in variant.ranges.items()})
    fed = variant.in_engine.input_shape
    return {"ranges": {name: [list(fed(name, own[name])) for own in (least, best, most)] for name in best}}
