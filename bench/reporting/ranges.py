"""Works out what a range of sizes costs, against an engine that was built for one of those sizes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from bench.analysis.picking.candidates import can_be_told_apart, estimates_of
from bench.core import formats
from bench.results.cells import StoredCell, use_of
from bench.results.figures import LATENCY, SWITCH


@dataclass(frozen=True)
class RangeCost:
    cell: StoredCell  # one size of an engine that has ranges
    fixed: StoredCell | None

    @property
    def cost(self) -> float | None:
        """How much longer an inference takes than on the fixed engine, in percent."""
        return 100 * (self.cell.latency / self.fixed.latency - 1) if self.fixed else None

    @property
    def columns(self) -> dict[str, str]:
        cost = formats.MISSING
        if self.fixed:
            ours, theirs = (estimates_of(cell)[LATENCY.name] for cell in (self.cell, self.fixed))
            doubt = "" if can_be_told_apart(ours, theirs, LATENCY.name) else ", within chance"
            cost = f"{self.cost:+z.1f}%{doubt}"
        return {
            LATENCY.heading: LATENCY.number(self.cell.result),
            SWITCH.heading: SWITCH.number(self.cell.result),
            "Fixed engine ms": LATENCY.number(self.fixed.result) if self.fixed else formats.MISSING,
            "The range costs": cost,
        }


def range_costs(cells: Sequence[StoredCell]) -> list[RangeCost]:
    """Returns each timed size of each range, with the newest sound fixed engine that did the same work."""
    timed = [cell for cell in cells if cell.latency and not cell.result.is_application]
    sound = (cell for cell in timed if cell.is_sound and not (cell.result.engine.ranges or cell.is_replaced))
    fixed = {_work(cell): cell for cell in sorted(sound, key=lambda cell: cell.result.created)}
    return [
        RangeCost(cell, None if cell.is_replaced else fixed.get(_work(cell)))
        for cell in timed
        if cell.result.engine.ranges
    ]


def _work(cell: StoredCell) -> Hashable:
    """Goes by the inputs' shapes, since a fixed engine may have its size with no --dim."""
    net, result = cell.net, cell.result
    build = tuple(word for word in cell.variant if word not in use_of(result))
    return (
        cell.setup,
        net.name,
        net.weights,
        net.item,
        net.outputs,
        net.values,
        result.batch,
        result.precision,
        build,
    )
