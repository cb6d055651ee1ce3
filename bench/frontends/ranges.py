"""Describes the sizes that a network leaves open, and chooses the sizes at which to try it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.core.errors import BenchError
from bench.core.graph import Graph, Shape
from bench.core.sizes import BATCH, Range, spell_sizes

Ranges = Mapping[str, Range]
Sizes = dict[str, int]  # a size for each name among the ranges
Axes = dict[str, dict[int, str]]  # for each input, the name of the range that sets each of its open axes
_TRIED_BATCH = 3


@dataclass(frozen=True)
class OpenGraph:
    """A graph whose nodes are right at every size of some ranges. Its inputs still declare the best sizes.

    A tensor that the fixed graph also has bears the same name, so that the same scales fit both.
    """

    graph: Graph
    nodes_by_layer: Mapping[str, Sequence[str]]


class FixedSize(BenchError):
    """Something in the source ties it to one size, or to fewer sizes than a range has."""

    def __init__(self, place: Path | str, ranges: Ranges, cause: str, other_remedy: str = "") -> None:
        asked = " ".join(_flag(name, str(own)) for name, own in ranges.items())
        fixed = " ".join(_flag(name, ",".join(map(str, dict.fromkeys(own)))) for name, own in ranges.items())
        remedy = other_remedy or f"Sizes with commas, as in {fixed}, give a fixed engine for each"
        super().__init__(f"{place}: one engine cannot take {asked}, as {cause}. {remedy}.")


def cannot_run(place: Path | str, ranges: Ranges, sizes: Sizes, layer: str, error: str) -> FixedSize:
    """Returns the error for a network that fails at some sizes, where a fixed engine would fail too."""
    remedy = "Narrow the range, or give the sizes that it takes with commas, for a fixed engine at each"
    return FixedSize(place, ranges, f"{layer} fails at {spelt(sizes)} ({error})", remedy)


def spelt(sizes: Sizes) -> str:
    return " and ".join(spell_sizes(sizes))


def _flag(name: str, sizes: str) -> str:
    return f"--batch {sizes}" if name == BATCH else f"--dim {name}={sizes}"


def shapes_at(shapes: Mapping[str, Shape], axes: Axes, sizes: Mapping[str, int]) -> dict[str, Shape]:
    """Returns the inputs' shapes with their open axes at these sizes."""
    return {
        name: tuple(sizes.get(axes.get(name, {}).get(axis, ""), size) for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def axes_between(before: Mapping[str, Shape], changed: Mapping[str, Mapping[str, Shape]]) -> Axes:
    """Finds the open axes. `changed` has the inputs' shapes after a change of each named size alone."""
    axes: Axes = {name: {} for name in before}
    for size_name, after in changed.items():
        for name, shape in before.items():
            axes[name] |= {axis: size_name for axis, size in enumerate(shape) if size != after[name][axis]}
    return axes


def trial_sizes(ranges: Ranges) -> list[Sizes]:
    """Returns the least sizes, and then each size changed alone, which keeps every trial cheap.

    A size is tried at its most, where a table may run out. A batch needs only to be more than one.
    """
    least = {name: own.least for name, own in ranges.items()}
    trials = [least]
    for name, own in ranges.items():
        most = min(own.most, max(_TRIED_BATCH, own.least + 1)) if name == BATCH else own.most
        trials.append(least | {name: most})
    return trials
