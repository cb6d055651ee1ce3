"""Draws a figure of stored results, and saves it in the format given by the output file's extension."""

import warnings
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from bench.analysis.measures import find_measure
from bench.core.errors import BenchError
from bench.core.files import StrPath
from bench.core.ownership import remember, require_no_input
from bench.reporting.plotting.subject import Subject
from bench.results.cells import cells_of
from bench.results.selection import select
from bench.results.sharing import shareable
from bench.results.store import DEFAULT_FOLDER, Sources, as_list, paths_in, results_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each kind is a module with a function `draw`, and takes these options.
KINDS = {
    "latency": (),
    "tradeoff": ("against", "task", "data"),
    "scaling": ("against", "on"),
    "layers": (),
    "distribution": (),
    "history": ("on",),
}
_SUFFIXES = (".svg", ".png", ".pdf")
_Names = str | Iterable[str] | None


def plot(
    results: Sources = DEFAULT_FOLDER,
    kind: str = "latency",
    output: StrPath | None = None,
    *,
    against: str | None = None,
    on: str | None = None,
    workload: _Names = None,
    device: _Names = None,
    precision: _Names = None,
    batch: int | Iterable[int] | None = None,
    task: str | None = None,
    data: str | None = None,
    on_skip: Callable[[str], None] = warnings.warn,
) -> "Figure":
    """Returns the matplotlib figure that `bench plot` draws, and saves it if `output` is given."""
    kind, target = kind.lower(), None if output is None else Path(output)
    _check(kind, target, against=against, on=on, task=task, data=data)
    measure = find_measure(on) if on else None
    results = as_list(results)
    if target:
        require_no_input(target, paths_in(results))
    found = list(map(shareable, results_in(results, on_skip)))
    cells = cells_of(select(found, workload=workload, device=device, precision=precision, batch=batch), found)
    from bench.reporting.plotting import sheet

    with sheet.house_style(on_skip):
        figure: Figure = import_module(f"{__package__}.{kind}").draw(
            Subject(cells, against, measure, task, data)
        )
        if target:
            sheet.save(figure, target)
            remember(target)
    return figure


def _check(kind: str, target: Path | None, **options: str | None) -> None:
    if kind not in KINDS:
        raise BenchError(f'--kind is "{kind}". Choose from {", ".join(KINDS)}.')
    if target and target.suffix.lower() not in _SUFFIXES:
        raise BenchError(f"{target}: not a figure's name. Give one that ends in .svg, .png or .pdf.")
    for name, value in options.items():
        if value and name not in KINDS[kind]:
            takers = " or ".join(other for other, own in KINDS.items() if name in own)
            raise BenchError(f"--{name} does not apply to --kind {kind}. Leave it out, or draw {takers}.")
