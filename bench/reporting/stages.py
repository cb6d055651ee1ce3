"""Lays out a pipeline's figures, and its stages as stacked bars. The report and `bench plot` share this."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, cycle

from bench.core import formats
from bench.reporting.charts import Bar, Chart, Part, label_of, to_scale
from bench.reporting.legends import condition_notes
from bench.results.cells import StoredCell, grouped
from bench.results.figures import PIPELINE
from bench.results.schema import PipelineFigures, PipelineStage

PIPELINE_HEADINGS = ("Median ms", "p99 ms", "Items/s in sequence", "Items/s overlapped", "Sets the pace")
# After Paul Tol's muted and light colours, with an indigo that shows on a dark page too.
_COLOURS = ("#88ccee", "#44aa99", "#ddcc77", "#cc6677", "#6655bb", "#999933", "#aa4499", "#117733", "#882255")
_MORE_COLOURS = ("#ee8866", "#77aadd", "#ffaabb", "#bbcc33", "#99ddff", "#eedd88", "#44bb99", "#dddddd")


def pipeline_row(found: PipelineFigures) -> list[str]:
    numbers = found.median_ms, found.p99_ms, found.items_per_second, found.overlapped_items_per_second
    return [*map(formats.significant, numbers), found.slowest_stage.name]


def stage_colours(cells: Sequence[StoredCell]) -> dict[str, str]:
    """Returns a colour for each stage's name, in the order in which the stages run."""
    names: list[str] = []
    for cell in cells:
        place = 0
        for stage in _stages(cell):
            if stage.name not in names:
                names.insert(place, stage.name)
            place = names.index(stage.name) + 1
    return dict(zip(names, cycle(_COLOURS + _MORE_COLOURS)))


def parts_of(cell: StoredCell, colours: Mapping[str, str]) -> list[Part]:
    stages = _stages(cell)
    starts = accumulate((stage.median_ms for stage in stages), initial=0.0)
    return [
        Part(stage.name, start, stage.median_ms, colours[stage.name])
        for stage, start in zip(stages, starts, strict=False)
    ]


def stage_charts(cells: Sequence[StoredCell]) -> Iterator[Chart]:
    """Yields a chart for each device and batch size, on its own scale. Users' own pipelines have others."""
    colours = stage_colours(cells)
    groups = grouped(cells, lambda cell: (cell.device, cell.result.batch, cell.result.is_application))
    for (device, batch, _), own in groups.items():
        bars = []
        for cell in own:
            parts, text = parts_of(cell, colours), PIPELINE.number(cell.result)
            bars.append(
                Bar(label_of(cell), sum(part.value for part in parts), text, result=cell.result, parts=parts)
            )
        shown = {part.name for bar in bars for part in bar.parts}
        keys = {name: colour for name, colour in colours.items() if name in shown}
        yield from to_scale(Chart(f"{device}, batch {batch}", bars, unlike=condition_notes(own), keys=keys))


def _stages(cell: StoredCell) -> list[PipelineStage]:
    return cell.result.pipeline.stages if cell.result.pipeline else []
