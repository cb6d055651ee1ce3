"""Prints what `bench run` found of a pipeline's stages, and of an engine that takes a range of sizes."""

from collections.abc import Sequence

from bench.cli.terminal import print_records, say
from bench.core import formats
from bench.core.errors import counted
from bench.reporting.ranges import range_costs
from bench.results.cells import cells_of, grouped, use_of
from bench.results.pipelines import pace_of
from bench.results.schema import PipelineStage, Result


def print_pipeline(result: Result, title: str) -> None:
    if not (found := result.pipeline) or result.status != "ok":
        return
    whole = PipelineStage("the whole job", found.median_ms, found.p99_ms)
    records = [
        {
            "Stage": stage.name,
            ">Median ms": formats.significant(stage.median_ms),
            ">p99 ms": formats.significant(stage.p99_ms),
            ">Share %": "" if stage is whole else formats.percent(100 * stage.median_ms / found.median_ms),
            "Library": stage.library or "",
        }
        for stage in (*found.stages, whole)
    ]
    print_records(records, f"\n{title}, on {counted(found.items, 'item')}:")
    rates = f"{formats.significant(found.items_per_second)} items/s in sequence"
    if found.overlapped_items_per_second:
        rates += f", and {formats.significant(found.overlapped_items_per_second)} with the stages overlapped"
    say(f"{rates}. {pace_of(found)}")


def print_ranges(results: Sequence[Result], stored: Sequence[Result]) -> None:
    """Prints the ranges that these results bear on. Either side may be from an earlier run, in `stored`."""
    if not any(result.engine.ranges for result in (*results, *stored)):
        return
    ours = set(map(id, results))
    costs = [
        found
        for found in range_costs(cells_of([*stored, *results]))
        if any(cell and id(cell.result) in ours for cell in (found.cell, found.fixed))
    ]
    for title, own in grouped(costs, lambda found: _engine_title(found.cell.result)).items():
        records = [
            {
                "Workload": found.cell.result.workload.title,
                ">Batch": str(found.cell.result.batch),
                **{f">{heading}": text for heading, text in found.columns.items()},
            }
            for found in own
        ]
        print_records(records, f"\n{title}:")
    if costs and not any(found.fixed for found in costs):
        say("To see what a range costs, run it again with plain sizes in place of the range.")


def _engine_title(result: Result) -> str:
    return f"{result.workload.name} {result.precision} on {result.device.name}, {', '.join(use_of(result))}"
