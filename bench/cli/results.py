"""Prints the results of `bench run`: a few tables for each device, and then the warnings and objections."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.cli.generation import print_generations
from bench.cli.pipelines import print_pipeline, print_ranges
from bench.cli.terminal import STYLES, Record, on_stderr, outcome_of, print_records, say, warn
from bench.core import formats
from bench.core.errors import counted
from bench.core.notices import Notice
from bench.reporting.baselines import slower_when_quantized
from bench.reporting.details import SCENARIO_HEADINGS, scenario_row
from bench.results.cells import cells_of, grouped, use_of
from bench.results.evidence import Records, evidence_for
from bench.results.figures import LATENCY, THROUGHPUT, figures_in
from bench.results.objections import SEEDED_NOTE
from bench.results.roofline import roofline_sentences
from bench.results.schema import DataScores, EngineLayer, Result
from bench.results.selection import best_batches
from bench.results.store import load_results
from bench.running.planned_cell import cell_title

_SOURCES = {
    "seeded": "seeded inputs",
    "inputs": "given inputs",
    "calibration": "items of {}",
    "data": "items of {}, which are not scored",
}


def print_device(results: Sequence[Result]) -> None:
    device, backend = results[0].device, results[0].backend
    heading = f"\n{device.name}: {device.hardware}, {backend.name} {backend.version}"
    passes = [result for result in results if not result.workload.generates]
    if passes:
        print_records(list(_main_records(passes)), heading)
    else:
        say(heading, "bold")
    print_generations([result for result in results if result.workload.generates])
    for sentence in slower_when_quantized(cells_of(results)):
        say(sentence, "yellow")
    for result in results:
        print_pipeline(result, _title(result))
    _print_scores(passes)
    notes = [*dict.fromkeys(line for result in results for line in _notes(result)), *_batch_notes(results)]
    if notes:
        say("\n" + "\n".join(notes))
    for records_of in (_stream_records, _cost_records, _load_records):
        print_records(list(records_of(passes)))
    for result in results:
        print_records(list(_layer_records(result)), f"\n{_title(result)}, layer by layer:")
        for sentence in roofline_sentences(result):
            say(sentence)


def print_closing_notes(results: Sequence[Result], folders: Sequence[Path]) -> None:
    stored = load_results(folders, on_skip=lambda message: None)
    print_ranges(results, stored)
    say("")
    ended = [result for result in results if result.reason]
    for (status, reason), alike in grouped(ended, lambda result: (result.status, result.reason)).items():
        say(f"{status}: {_first_of(alike)}: {reason}", STYLES[status])
    for warning, alike in _group_warnings(results).items():
        warn(f"{_first_of(alike)}: {warning}")
    # This says now what `pick` and `engine` will say of the engines that passed.
    records = Records(stored)
    for result in (result for result in results if result.outcome == "pass"):
        for objection in evidence_for(result, records).objections(result.drop_limit):
            warn(f"{full_title(result)} will not be picked or handed over. {objection}")
    if any(result.workload.is_seeded for result in results):
        say(f"{SEEDED_NOTE} --weights gives trained ones.")
    if any(result.status == "failed" and result.outcome != "fail" for result in results):
        say("To run only the cells that failed, add --resume.")
    names = list(map(str, folders))
    say(f"Results are in {', '.join(names)}. For a report: bench report {shlex.join(names)}")


def _group_warnings(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Returns each warning that is to be said once, with the results that have it."""
    said = [(warning, result) for result in results for warning in result.warnings]
    kinds = Counter(warning.kind for warning, _ in said if isinstance(warning, Notice))
    groups = defaultdict(list)
    for warning, result in said:
        if isinstance(warning, Notice) and warning.kind.for_several and kinds[warning.kind] > 1:
            warning = warning.kind.for_several
        groups[warning].append(result)
    return groups


def _first_of(results: Sequence[Result]) -> str:
    first, *others = results
    return f"{full_title(first)} and {len(others)} more" if others else full_title(first)


def full_title(result: Result) -> str:
    threads = _chosen_threads(result)
    title = cell_title(result.workload.title, result.precision, result.batch, result.device.name, threads)
    return ", ".join([title, *use_of(result)])


def _title(result: Result) -> str:
    """Returns a cell's title without the device, for use under that device's heading."""
    title = f"{result.workload.title} {result.precision} batch {result.batch}{_with_threads(result)}"
    return ", ".join([title, *use_of(result)])


def _with_threads(result: Result) -> str:
    threads = _chosen_threads(result)
    return f" with {counted(threads, 'thread')}" if threads else ""


def _chosen_threads(result: Result) -> int | None:
    return result.threads if " --threads " in result.command else None


def _main_records(results: Sequence[Result]) -> Iterator[Record]:
    goals = [figure for figure in figures_in(results) if figure.is_goal and not figure.is_detail]
    if not all(figure.is_always_shown for figure in goals):  # there is then no room for an empty column
        goals = [figure for figure in goals if any(map(figure.value, results))]
    has_threads = any(map(_chosen_threads, results))
    has_ranges = any(result.engine.ranges for result in results)
    has_seeded = any(result.workload.is_seeded for result in results)
    for result in results:
        yield {
            "Workload": result.workload.title,
            "Precision": result.precision,
            ">Batch": str(result.batch),
            **({"Engine?": _taken_sizes(result)} if has_ranges else {}),
            **({">Threads": str(result.threads)} if has_threads else {}),
            **{f">{figure.heading}": figure.table_text(result) for figure in goals},
            "Verdict": outcome_of(result.outcome),
            ">Error?": formats.error(result.accuracy.error),
            "Reference?": result.accuracy.reference or formats.MISSING,
            **({"Weights": result.workload.weights or ""} if has_seeded else {}),
        }


def _taken_sizes(result: Result) -> str:
    return "range" if result.engine.ranges else "fixed"


def _print_scores(results: Sequence[Result]) -> None:
    """Prints one table for each set of metrics, with a row for the engine and one for its reference."""
    tables: dict[tuple[str, ...], list[Record]] = defaultdict(list)
    for result in results:
        data, held_out = result.accuracy.data, result.accuracy.held_out
        second_title = "  on the 8-bit cells' items" if data else f"{_title(result)}, on held-out items"
        for title, scores in ((_title(result), data), (second_title, held_out)):
            if scores and scores.by_name:
                tables[tuple(scores.by_name)] += _score_records(
                    title, scores, "pipeline" if result.is_pipeline and data else "engine"
                )
    for records in tables.values():
        print_records(records)


def _score_records(title: str, data: DataScores, subject: str) -> Iterator[Record]:
    metrics = {
        f">{formats.metric_heading(name, metric.unit)}": metric for name, metric in data.by_name.items()
    }
    name, main = data.main
    engine = {"Cell": title, "Of": subject, ">Items?": f"{data.items:,}"}
    engine |= {heading: formats.score(m.value, m.unit, m.interval) for heading, m in metrics.items()}
    if data.engine:
        engine[">Agree %?"] = formats.percent(data.agreement, data.agreement_interval)
    change = formats.score_change(main.change, main.unit, main.change_interval)
    engine[f">{formats.metric_heading(name, 'change')}?"] = change
    yield engine
    if data.reference_source:
        theirs = {key: formats.score(m.reference, m.unit, m.reference_interval) for key, m in metrics.items()}
        yield {"Of": data.reference_source, ">Items?": f"{data.items:,}"} | theirs


def _notes(result: Result) -> Iterator[str]:
    if result.workload.generates:
        return
    for name, words in (result.workload.input_values or {}).items():
        yield f'{result.workload.name}: the input "{name}" is {words}.'
    found, pace = result.quantization, result.accuracy.pace
    if found and found.source != "file":
        items = _SOURCES[found.source].format(found.name)
        kept = f" Left out: {', '.join(found.kept_layers)}." if found.kept_layers else ""
        steps = f" Tensors that were smoothed: {found.smoothed}." if found.smoothed else ""
        steps += f" Tensors with a dynamic range: {found.dynamic}." if found.dynamic else ""
        steps += " Attention that TensorRT cannot fuse in INT8 stays in fp16." if found.spared_layers else ""
        yield (
            f"{result.workload.title} {result.precision}: {found.quantized_layers} layers are quantised, "
            f"calibrated by {found.method} on {found.items} {items}.{steps}{kept}"
        )
    if pace and pace.batch != result.batch:
        yield f"{_title(result)}: its score is that of batch {pace.batch}, as a sample matched."
    if stem := result.accuracy.saved_outputs:
        yield f"{_title(result)}: its outputs are in {stem}.engine.npz, beside the reference's."
    if builds := result.builds:
        medians = ", ".join(formats.significant(engine.median_ms) for engine in builds.engines)
        yield f"{_title(result)}: its builds differ by {builds.spread:.1%} ({medians} ms)."


def _batch_notes(results: Sequence[Result]) -> Iterator[str]:
    for first, best in best_batches(results):
        start = f"{first.workload.title} {first.precision}{_with_threads(first)}"
        start += f" under {first.max_latency_ms:g} ms"
        if best:
            speed = f"{THROUGHPUT.for_result(best).text(best)} at {LATENCY.text(best)}"
            yield f"{start}: batch {best.batch} is best, with {speed}."
        elif first.status == "ok":
            yield f"{start}: even batch {first.batch} takes {LATENCY.text(first)}."


def _stream_records(results: Sequence[Result]) -> Iterator[Record]:
    for result in results:
        for found in result.streams or ():
            yield {
                "Cell": _title(result),
                ">Streams": str(found.count),
                ">Latency ms": formats.significant(found.latency_ms),
                ">Items/s": formats.significant(found.throughput),
                ">Gain": f"{found.throughput / (THROUGHPUT.value(result) or found.throughput):.2f}×",
            }


def _cost_records(results: Sequence[Result]) -> Iterator[Record]:
    costs = [figure for figure in figures_in(results) if not (figure.is_goal or figure.is_detail)]
    for result in (result for result in results if result.status == "ok" and not result.is_application):
        seconds = result.engine.load_seconds
        yield {
            "Cell": _title(result),
            ">Engine": formats.scaled(result.engine.bytes, "B"),
            **{f">{figure.heading}": figure.table_text(result) for figure in costs},
            ">Load ms": formats.significant(None if seconds is None else 1000 * seconds),
            ">First inference ms": formats.significant(result.engine.first_inference_ms),
        }


def _load_records(results: Sequence[Result]) -> Iterator[Record]:
    first, *numbers, last = SCENARIO_HEADINGS
    headers = [first, *(f">{heading}" for heading in numbers), last]
    for result in results:
        for found in result.scenarios or ():
            yield {"Cell": _title(result)} | dict(zip(headers, scenario_row(found), strict=True))


def _layer_records(result: Result) -> Iterator[Record]:
    total = sum(layer.ms or 0 for layer in result.layers or ())
    for layer in result.layers or ():
        if layer.ms is not None:
            yield {
                "Layers": _layer_title(layer),
                "Precision": layer.precision or formats.MISSING,
                ">ms": f"{layer.ms:.4f}",
                ">Share %": formats.percent(100 * layer.ms / (total or 1)),
                **(_roofline_record(layer) if result.roofline else {}),
            }


def _layer_title(layer: EngineLayer) -> str:
    names = layer.computes
    if layer.is_block and len(names) > 2:
        return f"{names[0]} to {names[-1]}, {len(names)} layers fused"
    return " + ".join(names) or f"({layer.name})"


def _roofline_record(layer: EngineLayer) -> Record:
    return {
        ">MACs": formats.scaled(layer.macs or None),
        ">Moves": formats.scaled(layer.bytes or None, "B"),
        "Bound": layer.bound or formats.MISSING,
        ">Of limit %": formats.percent(100 * (layer.share_of_limit or 0)),
    }


def print_results(results: Sequence[Result], folders: Sequence[Path], stderr: bool) -> None:
    with on_stderr(stderr):
        for _, own in sorted(grouped(results, lambda result: result.device.name).items()):
            print_device(own)
        print_closing_notes(results, folders)
