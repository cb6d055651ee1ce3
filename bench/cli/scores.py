"""The tables of accuracy that `bench run --data` prints."""

from collections.abc import Iterator, Sequence

from bench.cli.details import short_title
from bench.cli.terminal import print_table, say
from bench.results import figures
from bench.results.cells import grouped
from bench.results.schema import DataScores, Result


def print_scores(results: Sequence[Result], stderr: bool) -> None:
    """Prints one table for each set of metrics, with a row for the engine and one for its reference."""
    sets = [
        (title, data)
        for result in results
        for title, data in (
            (short_title(result), result.accuracy.data),
            (_held_out_title(result), result.accuracy.held_out),
        )
        if data and data.by_name
    ]
    for names, alike in grouped(sets, lambda pair: tuple(pair[1].by_name)).items():
        metrics = alike[0][1].by_name
        headers = [
            *("Cell", "Of", ">Items?"),
            *(f">{figures.metric_heading(name, metric.unit)}" for name, metric in metrics.items()),
            *([">Agree %?"] if alike[0][1].engine else []),
            f">{figures.metric_heading(names[0], 'change')}?",
        ]
        say("", stderr=stderr)
        print_table(headers, [row for title, data in alike for row in _rows(title, data)], stderr)


def _held_out_title(result: Result) -> str:
    return (
        "  on the 8-bit cells' items" if result.accuracy.data else f"{short_title(result)}, on held-out items"
    )


def _rows(title: str, data: DataScores) -> Iterator[list[str]]:
    metrics, items = list(data.by_name.values()), f"{data.items:,}"
    ends = [figures.percent(data.agreement, data.agreement_interval)] if data.engine else []
    ends.append(figures.score_change(metrics[0].change, metrics[0].unit, metrics[0].change_interval))
    yield [title, "engine", items, *(figures.score(m.value, m.unit, m.interval) for m in metrics), *ends]
    if data.reference_source:
        theirs = (figures.score(m.reference, m.unit, m.reference_interval) for m in metrics)
        yield ["", data.reference_source, items, *theirs, *[""] * len(ends)]
