"""Names the cells of one chart by what tells them apart."""

from collections.abc import Sequence
from itertools import compress

from bench.results.cells import Cell


def short_names(cells: Sequence[Cell], with_batch: bool = True) -> tuple[list[str], str]:
    """Returns a name for each cell, and a phrase with the precision, batch size and device that all share."""
    parts = [(cell.precision, f"batch {cell.result.batch}", cell.device) for cell in cells]
    varies = [len(set(column)) > 1 for column in zip(*parts, strict=True)]
    named = [varies[0], varies[1] and with_batch, varies[2]]
    names = [
        " · ".join([cell.workload, *compress(own, named)]) for cell, own in zip(cells, parts, strict=True)
    ]
    return names, " · ".join(compress(parts[0], (not is_own for is_own in varies)))
