"""Writes the report, in the format given by the output file's extension."""

import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.files import StrPath, remember, require_no_input, require_ours, write_atomically
from bench.core.homes import without_homes
from bench.reporting import exports, templating
from bench.reporting.content import Report
from bench.results.sharing import all_shareable
from bench.results.store import DEFAULT_FOLDER, Sources, as_list, gather, nothing_in, paths_in

DEFAULT_NAME = "report.html"
_TEMPLATES = {".html": templating.HTML, ".htm": templating.HTML, ".md": templating.MARKDOWN}
_EXPORTS = {".csv": exports.as_csv, ".json": exports.as_json}


def report(
    results: Sources = DEFAULT_FOLDER,
    output: StrPath | None = None,
    *,
    on_skip: Callable[[str], None] = warnings.warn,
    baseline: str | Iterable[str] = (),
    template: StrPath | None = None,
) -> Path:
    """Writes a report from results, or from the files and folders that hold them, as `bench report` does."""
    results = as_list(results)
    target, own = Path(output or DEFAULT_NAME), None if template is None else Path(template)
    suffix = target.suffix.lower()
    _check_target(target, suffix, own)
    require_no_input(target, paths_in(results))
    if output is None:
        require_ours(target)
    skipped: list[str] = []

    def skip(message: str) -> None:
        skipped.append(without_homes(message))
        on_skip(message)

    stored = all_shareable(gather(results, skip))
    if not (stored.results or stored.sweeps or stored.diagnoses):
        raise nothing_in(results)
    content = Report(stored, [baseline] if isinstance(baseline, str) else baseline, skipped)
    if suffix in _EXPORTS:
        text = _EXPORTS[suffix](content)
    else:
        text = templating.fill(_TEMPLATES[suffix], own, content.results, report=content)
    write_atomically(target, [text.encode(errors="replace")])
    remember(target)
    return target


def _check_target(target: Path, suffix: str, template: Path | None) -> None:
    if suffix not in _TEMPLATES | _EXPORTS:
        raise BenchError(f"{target}: not a report's name. Give one that ends in .html, .md, .csv or .json.")
    if template and suffix in _EXPORTS:
        raise BenchError(f"{target}: only HTML and Markdown have templates. Leave out --template.")
    if template and template.resolve() == target.resolve():
        raise BenchError(f"{target}: this is the template, which would be lost. Give -o another name.")
    if suffix == ".json" and target.is_file():
        with target.open("rb") as file:
            start = file.read(10)
        if start not in (b"", b'{"report":'):
            raise BenchError(f"{target}: this is not a report, and would be lost. Give -o another name.")
