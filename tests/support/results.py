"""Real results, and changed copies of them."""

from dataclasses import replace
from functools import cache

import bench
from bench.results.schema import Accuracy, Telemetry, Timing
from tests.support.helpers import STORED

AWKWARD_NAMES = ["<script>", "=1+1", "$x_1$", "[bold]", '"><img src=x>', "{{ 7 }}", "网络 & co"]


@cache
def stored(folder=""):
    return bench.load_results(STORED / folder)


def real(name, folder="h100/warm", precision=None):
    return next(
        r for r in reversed(stored(folder)) if r.workload.name == name and precision in (None, r.precision)
    )


def changed(result, **fields):
    """As `replace`, and `device__name=` reaches into a part."""
    for key, value in fields.items():
        part, _, inner = key.partition("__")
        result = replace(
            result, **{part: changed(getattr(result, part), **{inner: value}) if inner else value}
        )
    return result


def slowed(result, factor):
    timing = result.timing
    return changed(
        result,
        timing__median_ms=timing.median_ms * factor,
        timing__throughput=timing.throughput / factor,
        timing__interval_ms=[end * factor for end in timing.interval_ms],
        timing__samples_ms=[sample * factor for sample in timing.samples_ms],
    )


def failed(result, reason="it is wrong", status="failed", **fields):
    verdict = Accuracy("fail" if status == "failed" else "unchecked")
    ended = replace(
        result, status=status, reason=reason, timing=Timing(), telemetry=Telemetry(), accuracy=verdict
    )
    return changed(ended, created="2999", **fields)


def named_everywhere(name):
    """Enough results to fill each kind of chart, with `name` wherever a user's text can be."""
    results = [*stored("h100/profiles"), *stored("cpu"), failed(real("vgg16"), name)]
    return [
        changed(
            r,
            workload__name=name if "resnet50" in r.workload.name else r.workload.name,
            device__name=name,
            command=name,
            warnings=[name],
            layers=r.layers and [replace(layer, sources=[name, name]) for layer in r.layers],
        )
        for r in results
    ]
