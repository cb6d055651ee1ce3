"""Renders the shipped templates or a user's templates, and escapes users' text for the output format."""

import json
import re
import traceback
from collections.abc import Iterable, Sequence
from html import escape as escaped_text
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from bench.core import formats
from bench.core.errors import BenchError, counted
from bench.core.files import SHIPPED
from bench.core.formats import escaped
from bench.reporting.baselines import closeness_columns
from bench.reporting.details import details, value_of, why_unranked
from bench.reporting.tables import columns_of
from bench.results.figures import figures_in, spell_latency
from bench.results.objections import how_to_train
from bench.results.schema import Result

# What must be escaped in an attribute that is in single quotes.
_IN_QUOTES = str.maketrans({"&": "&amp;", "'": "&#39;", "<": "&lt;"})
_EXPONENT = re.compile(r"\d\.\de-\d+")  # a line could break at its hyphen
_NO_NUMBER = Markup('<td class="none">–</td>')
HTML, MARKDOWN = "report.html.j2", "report.md.j2"
_FOLDER = SHIPPED / "templates"


def fill(page: str, own: Path | None, results: Sequence[Result], **values: Any) -> str:
    """Renders the template called `page`.

    `own` is a user's template to use instead, or a folder whose files override shipped templates of the same
    name.
    """
    if own is None:
        return _environment(page, None, results).get_template(page).render(results=results, **values)
    if not own.exists():
        raise BenchError(f"{own}: no such template or folder. Check --template.")
    folder, name = (own, page) if own.is_dir() else (own.parent, own.name)
    shipped = sorted(file.name for file in _FOLDER.iterdir())
    if own.is_dir() and not any((own / file).is_file() for file in shipped):
        raise BenchError(
            f"{own}: nothing here overrides a template. Name a file one of {', '.join(shipped)}."
        )
    try:
        return _environment(page, folder, results).get_template(name).render(results=results, **values)
    except Exception as error:  # a template is a program, and may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{f.filename}:{f.lineno}" for f in frames if Path(f.filename).parent == folder]
        cause = f"there is no template {error.name}" if isinstance(error, jinja2.TemplateNotFound) else error
        raise BenchError(f"{places[-1] if places else own}: {cause}. Correct the template.") from None


def _environment(page: str, folder: Path | None, results: Sequence[Result]) -> jinja2.Environment:
    shipped = jinja2.FileSystemLoader(_FOLDER)
    own: list[jinja2.BaseLoader] = [jinja2.FileSystemLoader(folder, encoding="utf-8-sig")] if folder else []
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PrefixLoader({"bench": shipped}), *own, shipped]),
        autoescape=page == HTML,
        finalize=None if page == HTML else _as_markdown_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        optimized=False,  # folding constants takes longer than it saves in one rendering
    )
    anchors = {id(result): f"r{index}" for index, result in enumerate(results, 1)}
    environment.filters.update(
        significant=formats.significant,
        latency=spell_latency,
        scaled=formats.scaled,
        error=formats.error,
        percent=formats.percent,
        score=formats.score,
        heading=formats.metric_heading,
        value_of=value_of,
        span=formats.span,
        counted=counted,
        details=details,
        columns=columns_of,
        closeness=closeness_columns,
        how_to_train=how_to_train,
        why_unranked=why_unranked,
        as_json=_as_json,
        as_items=_as_items,
        anchor=lambda result: anchors.get(id(result), ""),
    )
    environment.globals.update(
        shown_figures=figures_in(results),
        number_cell=_number_cell,
        result_link=lambda result, text: _link(anchors.get(id(result), ""), text),
    )
    return environment


def _as_markdown_text(value: object) -> str:
    return str(value) if isinstance(value, Markup) else escaped(str(value))


# A page has thousands of these pieces, for which macros are too slow.
def _link(anchor: str, text: object) -> Markup:
    return Markup(f'<a href="#{anchor}">{escape(text)}</a>') if anchor else escape(text)


def _number_cell(title: str, value: float | None, text: object, tone: str = "") -> Markup:
    if value is None:
        return _NO_NUMBER
    style = f' class="{escaped_text(tone)}"' if tone else ""
    return Markup(f'<td data-h="{escaped_text(title)}" data-v="{value:.6g}"{style}>{escape(text)}</td>')


def _as_items(pairs: Iterable[tuple[str, str]]) -> Markup:
    items = "".join(f"<li><b>{escaped_text(name)}</b> {escaped_text(value)}" for name, value in pairs)
    return Markup(_EXPONENT.sub(r"<span>\g<0></span>", items))


def _as_json(value: object) -> Markup:
    """Returns JSON for an attribute that is in single quotes."""
    return Markup(json.dumps(value, separators=(",", ":"), ensure_ascii=False).translate(_IN_QUOTES))
