"""Keeps users' text from being read as Markdown."""

import re


def escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.splitlines()))
