"""What the page says about one result, below its row."""

from collections.abc import Iterator

from bench import figures
from bench.errors import spell_shape
from bench.results.conditions import conditions
from bench.results.schema import Result


def details(result: Result) -> Iterator[tuple[str, str]]:
    yield from _measures(result)
    yield from _scores(result)
    yield from conditions(result).items()
    yield "Run at", result.created


def _measures(result: Result) -> Iterator[tuple[str, str]]:
    timing, accuracy, sensors = result.timing, result.accuracy, result.telemetry
    if inputs := result.workload.inputs:
        yield "Input", ", ".join(map(spell_shape, inputs.values()))
    for name, values in (result.workload.input_values or {}).items():
        yield f"Values of {name}", values
    if result.engine.memory_bytes:
        yield "Memory", figures.scaled(result.engine.memory_bytes, "B")
    if timing.interval_ms:
        low, high = timing.interval_ms
        yield "Median", f"{low:.4g} to {high:.4g} ms at 95%, from {len(timing.samples_ms):,} samples"
    if timing.process_medians_ms:
        yield "In each process", f"{', '.join(map(figures.significant, timing.process_medians_ms))} ms"
    if timing.end_to_end_ms:
        yield "End to end", f"{figures.significant(timing.end_to_end_ms)} ms"
    if accuracy.error is not None:
        errors = ", ".join(f"{name} {figures.error(error)}" for name, error in accuracy.outputs.items())
        yield "Error", f"{errors or figures.error(accuracy.error)}; limit {figures.error(accuracy.tolerance)}"
    if sensors:
        readings = ((sensors.power_w, "W"), (sensors.gpu_clock_mhz, "MHz"), (sensors.temperature_c, "°C"))
        if known := [f"{figures.significant(value)} {unit}" for value, unit in readings if value]:
            yield "Under load", ", ".join(known)
    if builds := result.builds:
        medians = ", ".join(figures.significant(engine.median_ms) for engine in builds.engines)
        yield "Builds", f"{medians} ms, a spread of {builds.spread:.1%}"
    for streams in result.streams or ():
        yield f"{streams.count} streams", f"{figures.significant(streams.throughput)} items/s"


def _scores(result: Result) -> Iterator[tuple[str, str]]:
    for data in filter(None, (result.accuracy.data, result.accuracy.held_out)):
        for title, score in (
            (f"On {data.items:,} of {data.name}", data.engine),
            ("Its reference", data.reference),
        ):
            if score:
                top1 = figures.percent(score.top1, score.top1_interval)
                yield title, f"top-1 {top1}, top-5 {figures.percent(score.top5, score.top5_interval)}"
        if data.agreement is not None:
            yield "The same top class", f"{figures.percent(data.agreement)}%"
    if published := result.workload.published:
        yield "Published top-1", f"{figures.percent(published.top1)} on {published.dataset}"
