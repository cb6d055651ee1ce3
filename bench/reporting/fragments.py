"""Writes the pieces of HTML that a page has thousands of, for which macros are too slow."""

import json
import re
from collections.abc import Iterable
from html import escape as escaped_text

from markupsafe import Markup, escape

# What must be escaped in an attribute that is in single quotes.
_IN_QUOTES = (("&", "&amp;"), ("'", "&#39;"), ("<", "&lt;"))
_EXPONENT = re.compile(r"\d\.\de-\d+")  # a line could break at its hyphen
_NO_NUMBER = Markup('<td class="none">–</td>')


def link(anchor: str, text: object) -> Markup:
    return Markup(f'<a href="#{anchor}">{escape(text)}</a>') if anchor else escape(text)


def number_cell(title: str, value: float | None, text: object, tone: str = "") -> Markup:
    if value is None:
        return _NO_NUMBER
    style = f' class="{escaped_text(tone)}"' if tone else ""
    return Markup(f'<td data-h="{escaped_text(title)}" data-v="{value:.6g}"{style}>{escape(text)}</td>')


def as_items(pairs: Iterable[tuple[str, str]]) -> Markup:
    items = "".join(f"<li><b>{escaped_text(name)}</b> {escaped_text(value)}" for name, value in pairs)
    return Markup(_EXPONENT.sub(r"<span>\g<0></span>", items))


def as_json(value: object) -> Markup:
    """Returns JSON for an attribute that is in single quotes."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    for character, entity in _IN_QUOTES:
        text = text.replace(character, entity)
    return Markup(text)
