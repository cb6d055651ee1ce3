"""Exports the report as CSV or JSON, for other programs to read."""

import csv
import io
import json
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from bench.core.sizes import spell_sizes
from bench.reporting.answers import Duel
from bench.reporting.content import Report
from bench.reporting.details import value_of
from bench.results.cells import Cell, variant_of
from bench.results.schema import Result
from bench.results.store import REPORT_FORMAT

_COLUMNS: dict[str, Callable[[Result], object]] = {
    "workload": lambda r: r.workload.name,
    "device": lambda r: r.device.name,
    "precision": lambda r: r.precision,
    "variant": lambda r: ", ".join(variant_of(r)),
    "batch": lambda r: r.batch,
    "status": lambda r: r.status,
    "verdict": lambda r: r.accuracy.verdict,
    "median_ms": lambda r: r.timing.median_ms,
    "throughput": lambda r: r.timing.throughput,
    "end_to_end_ms": lambda r: r.timing.end_to_end_ms,
    "energy_per_item_mj": lambda r: r.energy_per_item_mj,
    "power_w": lambda r: r.telemetry and r.telemetry.power_w,
    "error": lambda r: r.accuracy.error,
    "reference": lambda r: r.accuracy.reference,
    "top1": lambda r: r.accuracy.top1,
    "top5": lambda r: r.accuracy.top5,
    "published_top1": lambda r: r.published and r.published.top1,
    "engine_bytes": lambda r: r.engine.bytes,
    "parameters": lambda r: r.workload.parameters,
    "macs": lambda r: r.workload.macs,
    "weights": lambda r: r.workload.weights,
    "package_version": lambda r: r.workload.package and r.workload.package.version,
    "package_sha256": lambda r: r.workload.package and r.workload.package.sha256,
    "hardware": lambda r: r.device.hardware,
    "backend": lambda r: r.backend.name,
    "backend_version": lambda r: r.backend.version,
    "effort": lambda r: r.effort,
    "power_mode": lambda r: r.telemetry and r.telemetry.power_mode,
    "reason": lambda r: r.reason,
    "warnings": lambda r: " ".join(r.warnings),
    "created": lambda r: r.created,
    "command": lambda r: r.command,
}
# These columns come after "newest", so that the positions of the earlier columns stay fixed.
_LATER_COLUMNS: dict[str, Callable[[Result], object]] = {
    "interval_low_ms": lambda r: r.timing.interval_ms and r.timing.interval_ms[0],
    "interval_high_ms": lambda r: r.timing.interval_ms and r.timing.interval_ms[1],
    "memory_bytes": lambda r: r.engine.memory_bytes,
    "dims": lambda r: " ".join(spell_sizes(r.workload.dims)),
    "threads": lambda r: r.thread_count,
    "load_seconds": lambda r: r.engine.load_seconds,
    "first_inference_ms": lambda r: r.engine.first_inference_ms,
    "input_shapes": lambda r: " ".join(
        f"{name}={'x'.join(map(str, shape))}" for name, shape in r.workload.inputs.items()
    ),
    "data": lambda r: r.accuracy.data and r.accuracy.data.name,
    "data_items": lambda r: r.accuracy.data and r.accuracy.data.items,
    "label": lambda r: r.label,
    "commit": lambda r: r.commit,
}


def as_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    scored = dict.fromkeys(["top1", "top5", *(name for result in report.results for name in result.metrics)])
    titles = {name: name if name in _COLUMNS else f"metric_{name}" for name in scored}
    metrics = [name for name in scored if name not in _COLUMNS]
    ends = [f"{title}_{end}" for title in titles.values() for end in ("low", "high")]
    writer.writerow(
        [*_COLUMNS, "newest", *_LATER_COLUMNS, *map(titles.__getitem__, metrics), *ends, "objections"]
    )
    for cell in report.cells:
        for result in reversed(cell.history):
            row = [*(read(result) for read in _COLUMNS.values()), int(result is cell.result)]
            row += (read(result) for read in _LATER_COLUMNS.values())
            row += (value_of(result, name) for name in metrics)
            own = result.metrics
            row += (end for name in scored for end in (own[name].interval if name in own else (None, None)))
            row.append(" ".join(map(str, cell.evidence.objections())) if result is cell.result else None)
            writer.writerow(map(_inert, row))
    return text.getvalue()


def _inert(value: object) -> object:
    """Puts an apostrophe before text that starts like a formula, so that a spreadsheet does not run it."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def as_json(report: Report) -> str:
    indices = {id(result): index for index, result in enumerate(report.results)}

    def index(cell: Cell | None) -> int | None:
        return indices[id(cell.result)] if cell else None

    def duel(found: Duel) -> dict[str, Any]:
        change, basis = found.top1 or (None, None)
        gains = {name: gain if gain and math.isfinite(gain) else None for name, gain in found.gains.items()}
        sides: dict[str, Any] = {"result": index(found.cell), "base": index(found.base)}
        sides |= {"metric_changes": {name: metric.change for name, metric in found.metrics.items()}}
        return sides | {"gains": gains, "top1_change": change, "top1_basis": basis, "unlike": found.unlike}

    document = {
        "report": REPORT_FORMAT,
        "bench_version": report.version,
        "baseline": asdict(report.baseline),
        "pick": {
            "by": report.pick.by,
            "task": report.pick.contest.task,
            "best": index(picked.cell if (picked := report.pick.decision.best) else None),
            "ties": [index(tie.cell) for tie in report.pick.decision.ties],
        },
        "best": [
            {"device": best.cells[0].device, "task": best.task, "size": best.size}
            | {name: index(getattr(best, name)) for name in ("latency", "throughput", "energy")}
            for best in report.best
        ],
        "workloads": [duel(one) for duels in report.workload_duels.values() for one in duels],
        "devices": [duel(one) for duels in report.device_duels.values() for one in duels],
        "precisions": list(map(duel, report.precision_duels)),
        "objections": [
            {"result": index(cell), "objections": list(map(str, found))}
            for cell in report.cells
            if (found := cell.evidence.objections())
        ],
        "skipped": report.skipped,
        "results": [result.to_dict() for result in report.results],
        "sweeps": [sweep.to_dict() for sweep in report.sweeps],
        "diagnoses": [diagnosis.to_dict() for diagnosis in report.diagnoses],
    }
    return json.dumps(document) + "\n"
