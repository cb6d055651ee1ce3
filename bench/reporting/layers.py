"""Charts of each layer's time, from `--profile`, and of its error, from `bench diagnose`."""

import math
import re
from collections.abc import Sequence

from bench.core.errors import counted
from bench.reporting.charts import Bar, Chart, to_scale
from bench.reporting.colours import WRONG, colour_of
from bench.results import figures
from bench.results.cells import Cell
from bench.results.diagnosis import Blob, Diagnosis
from bench.results.schema import EngineLayer, Result

# This limit is shared among all the charts, which keeps a report of a thousand profiles small.
_MOST_BARS = 3000
_FEWEST_BARS = 3
_DECADES = 8
_REFORMAT = re.compile(r"Reformatting CopyNode for (Input|Output) Tensor \d+ to (.+?)(?: \+ |$)")


def layer_times(cells: Sequence[Cell]) -> list[Chart]:
    profiles = profiles_of(cells)
    limit = max(_FEWEST_BARS, _MOST_BARS // (len(profiles) or 1))
    return [
        to_scale(
            Chart(
                f"{cell.marked_title} on {cell.device}",
                time_bars(result, limit),
                "This profile is from an older run." * (result is not cell.result),
            )
        )[0]
        for cell, result in profiles
    ]


def profiles_of(cells: Sequence[Cell]) -> list[tuple[Cell, Result]]:
    return [(cell, result) for cell in cells if cell.latency and (result := cell.newest(_total_ms))]


def _total_ms(result: Result) -> float:
    return sum(layer.ms or 0 for layer in result.layers or ())


def time_bars(result: Result, limit: int) -> list[Bar]:
    """Returns a bar for each of the slowest layers, and one for all the rest."""
    total = _total_ms(result)

    def bar(names: list[str], ms: float, precision: str | None) -> Bar:
        first, *fused = names
        label = first + f" + {len(fused)}" * bool(fused) + f" · {precision}" * bool(precision)
        text, full = f"{figures.significant(ms)} ({ms / total:.1%})", " + ".join(names) * bool(fused)
        return Bar(label, ms, text, colour_of(precision), result, full_label=full)

    layers = sorted(result.layers or (), key=lambda layer: layer.ms or 0, reverse=True)
    bars = [bar(x.computes or [_added(x)], x.ms or 0, x.precision) for x in layers[:limit]]
    if rest := layers[limit:]:
        bars.append(bar([counted(len(rest), "other layer")], sum(x.ms or 0 for x in rest), None))
    return bars


def _added(layer: EngineLayer) -> str:
    """Names a layer that the runtime added, such as a conversion."""
    if found := _REFORMAT.match(layer.name):
        return f"(reformat {'before' if found[1] == 'Input' else 'after'} {found[2]})"
    return f"({layer.name})"


def layer_errors(diagnoses: Sequence[Diagnosis]) -> list[Chart]:
    newest = {(d.workload, d.against, d.device, d.hardware, d.backend, d.precision): d for d in diagnoses}
    return [
        Chart(
            f"{found.against or found.workload} · {found.precision} on {found.device}: {found.verdict}",
            [_error_bar(blob, found.precision) for blob in found.blobs],
            " ".join(
                [
                    found.conclusion,
                    *found.warnings,
                    f"On {found.hardware}, {found.backend}, against {found.reference}: {found.command}",
                ]
            ),
            full_scale=_DECADES,
            ticks=("1e-8", "1e-4", "1"),
        )
        for found in newest.values()
    ]


def _error_bar(blob: Blob, precision: str) -> Bar:
    decades = math.log10(min(max(blob.error or 0, 10**-_DECADES), 1)) + _DECADES
    is_sound = blob.state in ("ok", "unmatched")
    text = figures.error(blob.error) + ("" if blob.state == "ok" else f" {blob.state}")
    return Bar(blob.layer, decades, text, colour_of(precision) if is_sound else WRONG)
