"""Plans the steps for items of any length, which may take several rows and so several passes of an engine."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bench.agent.steps import passes
from bench.data.sets import WorkloadLike
from bench.data.steps import POSTPROCESS, Step, StepPlan, on_batch, on_each, with_other_inputs

_FOR_PASSES: dict[str, Callable[..., Any]] = {
    "items.move_batch_axes": passes.move_axes_of_passes,
    "items.add_constants": passes.add_constants_to_passes,
}


def lengths_of(workload: WorkloadLike, length: int) -> tuple[int, int]:
    """Returns the least and the most that the engine takes of a size which is now `length`."""
    for name, sizes in workload.ranges.items():
        if workload.options.dims.get(name) == length:
            return sizes.least, sizes.most
    return length, length


def in_passes(plan: StepPlan, pad: Step, workload: WorkloadLike, fed: Sequence[str]) -> StepPlan:
    """Completes steps that give each item's rows. `pad` turns the rows of each pass into the inputs `fed`."""
    summary = workload.summary()
    plan |= StepPlan(before=[on_batch(pad.stage, passes.into_passes), pad], has_passes=True)
    whole = with_other_inputs(plan, summary.inputs, fed, partial(workload.inputs, summary.batch))
    more = [
        on_batch(pad.stage, _FOR_PASSES[step.function], **step.settings, **step.setup)
        for step in whole.before[len(plan.before) :]
    ]
    return replace(whole, before=[*plan.before, *more])


def for_each_item(names: Sequence[str], function: Callable[..., Any], /, **arguments: Any) -> StepPlan:
    """Returns the steps that give `function` all of an item's rows of these outputs."""
    join = on_batch(POSTPROCESS, passes.join_passes, names=list(names))
    return StepPlan(after=[join, on_each(POSTPROCESS, function, **arguments)])
