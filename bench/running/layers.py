"""Writes an engine's layers into a result."""

from collections.abc import Sequence
from dataclasses import replace

from bench.core.net import Summary
from bench.devices import replies
from bench.results.schema import EngineLayer, Result
from bench.running.outcome import rounded, warned
from bench.runtimes.layers import LayerNames

_MIN_SHARE = 0.5


def with_layers(
    result: Result,
    names: LayerNames,
    layers: Sequence[replies.Layer],
    times: Sequence[tuple[str, float]] = (),
) -> Result:
    """Returns the result with the engine's layers. If `times` is given, only those layers are listed."""
    known = {layer.name: layer for layer in layers}
    if times:
        layers = [known.get(name) or replies.Layer(name, [], None) for name, _ in times]
    found = [
        EngineLayer(layer.name, sources, layer.precision, rounded(times[index][1], 4) if times else None)
        for index, (layer, sources) in enumerate(zip(layers, names.sources(layers), strict=True))
    ]
    return replace(result, layers=found or None)


def doubting_precision(result: Result, summary: Summary) -> Result:
    """Adds a warning if most of the MACs ran in another precision, which a runtime may choose silently."""
    told = [layer for layer in result.layers or () if layer.precision]
    labelled = {name for layer in told if layer.precision == result.precision for name in layer.sources}
    other = {name for layer in told for name in layer.sources} - labelled
    if result.keep_fp32 or (result.quantization and result.quantization.kept_layers):
        return result
    macs = sum(layer.macs for layer in summary.layers if layer.name in other)
    if macs <= _MIN_SHARE * summary.macs:
        return result
    return warned(
        result,
        f"{macs / summary.macs:.0%} of the arithmetic did not run in {result.precision}. "
        "--profile shows each layer's precision.",
    )
