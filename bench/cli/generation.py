"""Prints the results of models that generate. Each model has its own tables, which fit 80 columns."""

from collections.abc import Callable, Sequence

from rich.text import Text

from bench.cli.terminal import outcome_of, print_records, say
from bench.core import formats
from bench.core.errors import counted
from bench.core.sizes import NEW_TOKENS, PROMPT_TOKENS
from bench.results.cells import grouped
from bench.results.figures import FIRST_TOKEN, LATENCY, MEMORY, TOKENS, Figure, figures_in
from bench.results.schema import KL, SAME_TOKEN, DataScores, Result

_LEADING = (TOKENS, FIRST_TOKEN, MEMORY)


def print_generations(results: Sequence[Result]) -> None:
    for title, own in grouped(results, _title).items():
        names = _namer(own)
        print_records([names(result) | _speed_record(result) for result in own], f"\n{title}")
        timed = [result for result in own if result.generation]
        others = [figure for figure in figures_in(timed) if not (figure in _LEADING or figure.is_of_pipeline)]
        print_records([names(result) | _details_record(result, others) for result in timed])
        scored = [(result, data) for result in own if (data := result.accuracy.data) and data.by_name]
        for alike in grouped(scored, lambda pair: (pair[1].name, *pair[1].by_name)).values():
            print_records([names(result) | _score_record(data) for result, data in alike])
            counts = " or ".join(dict.fromkeys(counted(data.items, data.item_noun) for _, data in alike))
            say(f"These scores are on {counts} of {alike[0][1].name}.")
        for line in dict.fromkeys(filter(None, map(_scheme_note, own))):
            say(line)


def _title(result: Result) -> str:
    net, file = result.workload, result.engine.built_elsewhere
    if file:
        return f"{file}, against {net.name}"
    return f"{net.name}, with seeded weights" if net.is_seeded else net.name


def _namer(results: Sequence[Result]) -> Callable[[Result], dict[str, str]]:
    """Returns a function that gives the columns which tell these results apart."""
    has_batches = any(result.batch > 1 for result in results)
    has_threads = len({result.threads for result in results}) > 1

    def columns(result: Result) -> dict[str, str]:
        dims = result.workload.dims or {}
        return {
            "Tokens": "+".join(str(dims[name]) for name in (PROMPT_TOKENS, NEW_TOKENS) if name in dims),
            "Precision": result.precision,
            **({">Batch": str(result.batch)} if has_batches else {}),
            **({">Threads": str(result.threads)} if has_threads else {}),
        }

    return columns


def _narrow(heading: str) -> str:
    """Returns the header of a column of numbers, on two lines."""
    return ">" + heading.replace(" ", "\n", 1)


def _speed_record(result: Result) -> dict[str, str | Text]:
    closeness = {name: metric.value for name, metric in result.closeness.items()}
    return {
        _narrow(TOKENS.heading): formats.significant(TOKENS.value(result)),
        _narrow(FIRST_TOKEN.heading): FIRST_TOKEN.table_text(result),
        _narrow(MEMORY.heading): MEMORY.table_text(result),
        ">KL": formats.divergence(closeness.get(KL)),
        ">Same\ntoken %": formats.percent(closeness.get(SAME_TOKEN)),
        "Verdict": outcome_of(result.outcome),
        ">Error?": formats.error(result.accuracy.error),
    }


def _details_record(result: Result, figures: Sequence[Figure]) -> dict[str, str]:
    seconds = result.engine.load_seconds
    return {
        ">Tokens/s\nat 95%": formats.span(TOKENS.interval(result)) or formats.MISSING,
        ">Load\nms?": formats.significant(None if seconds is None else 1000 * seconds),
        ">Engine?": formats.scaled(result.engine.bytes, "B"),
        ">In all\nms?": formats.significant(LATENCY.value(result)),
        **{_narrow(figure.heading): figure.table_text(result) for figure in figures if figure is not LATENCY},
    }


def _score_record(data: DataScores) -> dict[str, str]:
    record = {}
    for name, metric in data.by_name.items():
        if name not in (KL, SAME_TOKEN):
            ours, theirs = (
                formats.score(v, metric.unit, name=name) for v in (metric.value, metric.reference)
            )
            heading = formats.capitalized(formats.metric_heading(name, metric.unit))
            record[f">{heading}\n(reference)"] = f"{ours} ({theirs})"
    return record | {">Loss %\n(at least)": _loss(data.drop, data.least_drop)}


def _loss(drop: float | None, least: float | None) -> str:
    """The default limit is on the least loss that chance leaves possible, so that is shown too."""
    if drop is None:
        return formats.MISSING
    return f"{drop:z.2f}" + ("" if least is None else f" ({least:z.2f})")


def _scheme_note(result: Result) -> str | None:
    found = result.quantization
    if not found or found.source == "file":
        return None
    groups = f", in groups of {found.group_size}" if found.group_size else ""
    kept = f" Left out: {', '.join(found.kept_layers)}." if found.kept_layers else ""
    return f"{result.precision}: the weights are quantised by {found.method}{groups}.{kept}"
