"""Lays out a figure that has a row for each thing, with its name on the left and its figures on the right."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.reporting.naming import short_names
from bench.reporting.plotting import sheet
from bench.reporting.plotting.subject import require_drawable
from bench.results.cells import Cell
from bench.results.tasks import commonest, tasks_of

T = TypeVar("T")
_NAME_WIDTH, _TEXT_WIDTH, _HEADING_WIDTH = 3.0, 1.7, 2.1
_GAP = 0.022
_AXIS_HEIGHT = 0.55


@dataclass(frozen=True)
class Row(Generic[T]):
    name: str
    text: str
    subject: T
    heading: str = ""  # of the group that the row is in


def row_sheet(
    title: str, notes: Iterable[str], rows: Sequence[Row[T]], keys: Sequence[Artist]
) -> tuple[Figure, Axes, list[tuple[float, T]]]:
    """Returns the figure, its axes, and the height of each row. Heights are in inches from the top."""
    gap = _GAP * (5 if len(rows) <= 20 else 1)
    places, names, texts, headings, depth = [], [], [], [], 0.0
    for index, row in enumerate(rows):
        if row.heading and (not index or rows[index - 1].heading != row.heading):
            heading = sheet.fitted(row.heading, _HEADING_WIDTH)
            height = sheet.height_of(heading, sheet.SMALL) + gap + 0.06
            headings.append((depth + height / 2 + 0.02, heading, depth))
            depth += height
        names.append(sheet.fitted(row.name, _NAME_WIDTH))
        texts.append(sheet.fitted(row.text, _TEXT_WIDTH))
        height = max(sheet.height_of(text, sheet.SMALL) for text in (names[-1], texts[-1], " ")) + gap
        places.append(depth + height / 2)
        depth += height
    figure = sheet.new_sheet(title, notes, depth + _AXIS_HEIGHT, keys)
    axes = figure.add_subplot()
    axes.set_ylim(depth, 0)
    axes.set_yticks([*places, *(place for place, _, _ in headings)], [*names, *(h for _, h, _ in headings)])
    for label in axes.get_yticklabels()[len(rows) :]:
        label.set_fontweight("bold")
    for _, _, start in headings[1:]:
        axes.axhline(start, color=sheet.FAINT, linewidth=0.4)
    right = axes.secondary_yaxis("right")
    right.set_yticks(places, texts)
    right.spines["right"].set_visible(False)
    for side in (axes, right):
        side.tick_params(axis="y", length=0)
    axes.grid(axis="x")
    return figure, axes, [(place, row.subject) for place, row in zip(places, rows, strict=True)]


def cell_rows(cells: list[Cell], text_of: Callable[[Cell], str]) -> tuple[list[Row[Cell]], str]:
    """Returns the cells' rows by task, batch size, network and device, and a phrase with what they share."""
    require_drawable(cells, "These results have no timing samples. Run `bench run` again.")
    task_of = tasks_of(cells)
    tasks = commonest(task_of.values())
    ordered = sorted(cells, key=lambda cell: (tasks.index(task_of[cell]), cell.result.batch, cell.net))
    names, shared = short_names(ordered, with_batch=False)
    is_one_batch = len({cell.result.batch for cell in cells}) == 1

    def heading(cell: Cell) -> str:
        parts = [task_of[cell]] * (len(tasks) > 1) + [f"batch {cell.result.batch}"] * (not is_one_batch)
        return ", ".join(parts).capitalize()

    rows = [Row(name, text_of(cell), cell, heading(cell)) for name, cell in zip(names, ordered, strict=True)]
    return rows, shared
