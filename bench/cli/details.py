"""Prints the details below a run's main table: inputs, calibration, builds, costs, loads and layers."""

from collections.abc import Iterator, Sequence

from bench.cli.terminal import print_table, say
from bench.core.errors import counted
from bench.results import figures
from bench.results.batches import best_batches
from bench.results.scenarios import HEADINGS, row_of
from bench.results.schema import Result

_SOURCES = {
    "seeded": "seeded inputs",
    "inputs": "given inputs",
    "calibration": "items of {}",
    "data": "items of {}, which are not scored",
}


def print_details(results: Sequence[Result], stderr: bool) -> None:
    """Prints the notes and extra tables for the results of one device."""
    if lines := [
        *dict.fromkeys(line for result in results for line in _notes(result)),
        *_sweep_notes(results),
    ]:
        say("\n" + "\n".join(lines), stderr=stderr)
    if rows := [row for result in results for row in _stream_rows(result)]:
        say("", stderr=stderr)
        print_table(("Cell", ">Streams", ">Latency ms", ">Items/s", ">Gain"), rows, stderr)
    if rows := [_cost_row(result) for result in results if result.status == "ok"]:
        say("", stderr=stderr)
        print_table(("Cell", ">Engine", ">Memory", ">Load ms", ">First inference ms"), rows, stderr)
    if rows := [[short_title(r), *row_of(found)] for r in results for found in r.scenarios or ()]:
        say("", stderr=stderr)
        first, *numbers, last = HEADINGS
        print_table(("Cell", first, *(f">{title}" for title in numbers), last), rows, stderr)
    for result in results:
        if rows := list(_layer_rows(result)):
            say(f"\n{short_title(result)}, layer by layer:", "bold", stderr)
            print_table(("Layers", "Precision", ">ms", ">Share %"), rows, stderr)


def short_title(result: Result) -> str:
    """Returns a cell's title without the device, for use under that device's heading."""
    return f"{result.workload.title} {result.precision} batch {result.batch}{_with_threads(result)}"


def _with_threads(result: Result) -> str:
    return f" with {counted(threads, 'thread')}" if (threads := chosen_threads(result)) else ""


def chosen_threads(result: Result) -> int | None:
    """Returns the result's threads if the user chose them."""
    return result.threads if " --threads " in result.command else None


def _cost_row(result: Result) -> list[str]:
    engine = result.engine
    sizes = (figures.scaled(size, "B") for size in (engine.bytes, engine.memory_bytes))
    times = (engine.load_seconds and 1000 * engine.load_seconds, engine.first_inference_ms)
    return [short_title(result), *sizes, *map(figures.significant, times)]


def _notes(result: Result) -> Iterator[str]:
    for name, words in (result.workload.input_values or {}).items():
        yield f'{result.workload.name}: the input "{name}" is {words}.'
    if (found := result.quantization) and found.source != "file":
        items = _SOURCES[found.source].format(found.name)
        kept = f" Left out: {', '.join(found.kept_layers)}." if found.kept_layers else ""
        steps = f" Tensors that were smoothed: {found.smoothed}." if found.smoothed else ""
        steps += f" Tensors with a dynamic range: {found.dynamic}." if found.dynamic else ""
        yield (
            f"{result.workload.title} {result.precision}: {found.quantized_layers} layers are quantised, "
            f"calibrated by {found.method} on {found.items} {items}.{steps}{kept}"
        )
    if (pace := result.accuracy.pace) and pace.batch != result.batch:
        yield f"{short_title(result)}: its score is that of batch {pace.batch}, as a sample matched."
    if stem := result.accuracy.saved_outputs:
        yield f"{short_title(result)}: its outputs are in {stem}.engine.npz, beside the reference's."
    if builds := result.builds:
        medians = ", ".join(figures.significant(engine.median_ms) for engine in builds.engines)
        yield f"{short_title(result)}: its builds differ by {builds.spread:.1%} ({medians} ms)."


def _sweep_notes(results: Sequence[Result]) -> Iterator[str]:
    for first, best in best_batches(results):
        start = f"{first.workload.title} {first.precision}{_with_threads(first)}"
        start += f" under {first.max_latency_ms:g} ms"
        if best:
            speed, latency = figures.significant(best.timing.throughput), figures.latency(best.timing)
            yield f"{start}: batch {best.batch} is best, with {speed} items/s at {latency} ms."
        elif first.status == "ok":
            yield f"{start}: even batch {first.batch} takes {figures.latency(first.timing)} ms."


def _stream_rows(result: Result) -> Iterator[list[str]]:
    for found in result.streams or ():
        gain = found.throughput / (result.timing.throughput or found.throughput)
        numbers = map(figures.significant, (found.latency_ms, found.throughput))
        yield [short_title(result), str(found.count), *numbers, f"{gain:.2f}×"]


def _layer_rows(result: Result) -> Iterator[list[str]]:
    total = sum(layer.ms or 0 for layer in result.layers or ())
    for layer in result.layers or ():
        if layer.ms is not None:
            name = " + ".join(layer.computes) or f"({layer.name})"
            share = figures.percent(100 * layer.ms / (total or 1))
            yield [name, layer.precision or figures.MISSING, f"{layer.ms:.4f}", share]
