"""Bar charts as inline SVG."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from bench import figures
from bench.reporting.view import Section
from bench.results.schema import Result, WorkloadFacts

_COLOURS = {"fp32": "#4c78a8", "fp16": "#e8862d"}
_OTHER_COLOUR = "#7f8c99"
_LONGEST_NAME = 24
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "bench", "text.parse_math": False, "font.size": 9}


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    colour: str = _OTHER_COLOUR


def device_charts(section: Section) -> dict[str, Markup]:
    rows = section.charted
    if not rows:
        return {}
    has_batches = any(row.batch != 1 for row in rows)

    def bars(figure_of: Callable[[Result], float | None]) -> list[Bar]:
        return [
            Bar(
                _label(row, has_batches),
                value,
                figures.significant(value),
                _COLOURS.get(row.precision, _OTHER_COLOUR),
            )
            for row in rows
            if (value := figure_of(row))
        ]

    return {
        "Latency in ms (lower is better)": _draw(bars(lambda row: row.timing.median_ms)),
        "Throughput in items a second (higher is better)": _draw(bars(lambda row: row.timing.throughput)),
    }


def workload_charts(workloads: Sequence[WorkloadFacts]) -> dict[str, Markup]:
    def bars(figure_of: Callable[[WorkloadFacts], int | None]) -> list[Bar]:
        return [Bar(_shortened(w.name), figure_of(w) or 0, figures.scaled(figure_of(w))) for w in workloads]

    return {
        "Parameters": _draw(bars(lambda w: w.parameters)),
        "MACs for one item": _draw(bars(lambda w: w.macs)),
    }


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _label(row: Result, with_batch: bool) -> str:
    parts = [_shortened(row.workload.name), row.precision]
    parts += [f"batch {row.batch}"] if with_batch else []
    parts += [f"{row.effort} build"] if row.effort != "default" and row.device.kind == "gpu" else []
    parts += [row.accuracy.verdict] if row.accuracy.verdict != "pass" else []
    return " · ".join(parts)


def _draw(bars: Sequence[Bar]) -> Markup:
    svg = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure(figsize=(5.4, 0.2 + 0.25 * len(bars)), layout="constrained")
        axes = figure.subplots()
        drawn = axes.barh(range(len(bars)), [bar.value for bar in bars], color=[bar.colour for bar in bars])
        axes.bar_label(drawn, [bar.text for bar in bars], padding=3)
        axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
        axes.set(xticks=[], xlim=(0, 1.22 * max((bar.value for bar in bars), default=1) or 1))
        axes.set_ylim(len(bars) - 0.4, -0.6)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(
            svg, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    # Inside HTML it needs no prolog or namespace, and its groups' ids would repeat from chart to chart.
    body = svg.getvalue()[svg.getvalue().index("<svg") :]
    return Markup(re.sub(r'(?<=<g) id="[^"]*"', "", re.sub(r' xmlns(:\w+)?="[^"]*"', "", body, count=2)))
