"""Finds the quantised engines that are slower than the floating-point engines which they would replace."""

from collections.abc import Iterator, Sequence

from bench.results import figures
from bench.results.cells import Cell, grouped

_RIVALS = ("fp16", "bf16", "fp32")  # the first of these that was run
_LEAST_LOSS = 1.02


def without_gain(cells: Sequence[Cell]) -> Iterator[str]:
    """Yields a sentence for each net, batch size and device where even the best 8-bit engine loses."""
    ranked = (cell for cell in cells if cell.is_sound)
    for group in grouped(ranked, lambda c: (c.setup, c.net, c.result.batch, c.result.thread_count)).values():
        by_precision = grouped(sorted(group, key=lambda cell: cell.latency), lambda c: c.result.precision)
        rival = next((by_precision[name][0] for name in _RIVALS if name in by_precision), None)
        for own, *_ in by_precision.values():
            if rival and own.result.is_quantized and _is_surely_slower(own, rival):
                yield (
                    f"{own.workload} at batch {own.result.batch} on {own.device}: {own.result.precision} is "
                    f"slower than {rival.result.precision} ({figures.significant(own.latency)} against "
                    f"{figures.significant(rival.latency)} ms)."
                )


def _is_surely_slower(cell: Cell, rival: Cell) -> bool:
    lowest, highest = (one.result.timing.interval_ms or [one.latency] for one in (cell, rival))
    return cell.latency > _LEAST_LOSS * rival.latency and min(lowest) > max(highest)
