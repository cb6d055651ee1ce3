"""Renders results as one HTML file that needs nothing else."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from bench import __version__, figures
from bench.errors import BenchError
from bench.files import SHIPPED, StrPath, write_atomically
from bench.reporting.charts import device_charts, workload_charts
from bench.reporting.view import distinct_workloads, sections
from bench.results.schema import Result
from bench.results.store import DEFAULT_FOLDER, load_results


def report(
    results: StrPath | Iterable[StrPath | Result] = DEFAULT_FOLDER,
    output: StrPath = "report.html",
    *,
    on_skip: Callable[[str], None] = warnings.warn,
) -> Path:
    """Does what `bench report` does, from results or the files and folders that hold them."""
    target = Path(output)
    if target.suffix.lower() not in (".html", ".htm"):
        raise BenchError(f"{target}: a report is HTML. Give a name that ends in .html.")
    given = [results] if isinstance(results, str | os.PathLike) else list(results)
    paths = [item for item in given if not isinstance(item, Result)]
    found = [item for item in given if isinstance(item, Result)]
    found += load_results(paths, on_skip=on_skip) if paths else []
    if not found:
        raise BenchError(
            f"There are no results in {', '.join(map(str, paths)) or 'the list'}. Run `bench run` first."
        )
    write_atomically(target, [render(found).encode(errors="replace")])
    return target


def render(results: list[Result]) -> str:
    environment = Environment(
        loader=FileSystemLoader(SHIPPED / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        significant=figures.significant, scaled=figures.scaled, error=figures.error, percent=figures.percent
    )
    return environment.get_template("report.html.j2").render(
        results=results,
        sections=[(section, device_charts(section)) for section in sections(results)],
        workload_charts=workload_charts(distinct_workloads(results)),
        version=__version__,
    )
