"""Represents a Caffe layer in the current (V2) format, whichever format its file used."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.core.errors import BenchError
from bench.frontends.caffe.text import Block, Fault


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    settings: Block  # every other field
    line: int

    @classmethod
    def from_block(cls, block: Block, kind: str) -> "Layer":
        return cls(
            name=block.text("name"),
            type=kind,
            bottoms=tuple(block.texts("bottom")),
            tops=tuple(block.texts("top")),
            settings=block.without("name", "type", "bottom", "top"),
            line=block.line or 1,
        )


def place(source: Path, layer: Layer, line: int | None = None) -> str:
    return f'{source}:{line or layer.line}: layer "{layer.name}"'


@contextmanager
def blame(source: Path, layer: Layer | None = None) -> Iterator[None]:
    """Converts a `Fault` into a `BenchError` that names the file, line and layer."""
    try:
        yield
    except Fault as fault:
        where = place(source, layer, fault.line) if layer else f"{source}:{fault.line or 1}"
        raise BenchError(f"{where}: {fault}") from None
