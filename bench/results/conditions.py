"""Lists the conditions under which a result was measured, and finds where results differ in them."""

from collections.abc import Iterable, Mapping

from bench.results.schema import Quantization, Result, Telemetry

Conditions = Mapping[str, str]

# The conditions that affect a measurement, whatever the network and the device.
UNLIKE = (
    "Processor",
    "Runtime",
    "CUDA driver",
    "L4T",
    "Threads",
    "Provider",
    "Timing",
    "Effort",
    "Power mode",
    "Power limit",
    "Governor",
    "Clocks",
    "Throttling",
    "Other processes",
)


def conditions(result: Result) -> Conditions:
    """Returns the result's conditions by name, leaving out unknown conditions."""
    device, backend, workload = result.device, result.backend, result.workload
    sensors, package = result.telemetry or Telemetry(), workload.package
    found: dict[str, object] = {
        "Processor": device.kind.upper() if device.kind else None,
        "Hardware": device.hardware,
        "Runtime": f"{backend.name} {backend.version}",
        "CUDA driver": device.details.get("cuda_driver"),
        "L4T": device.details.get("l4t"),
        "Threads": result.thread_count,
        "Provider": backend.details.get("provider"),
        "Timing": result.timing.method,
        "Effort": None if device.is_cpu else result.effort,
        "Power mode": sensors.power_mode,
        "Power limit": None if sensors.power_limit_w is None else f"{sensors.power_limit_w:g} W",
        "Governor": sensors.governor,
        "Clocks": {True: "pinned", False: "not pinned", None: None}[sensors.clocks_pinned],
        "Throttling": None if sensors.throttling is None else ", ".join(sensors.throttling) or "none",
        "Other processes": sensors.other_processes,
        "Weights": workload.weights,
        "Package": f"version {package.version} ({package.sha256[:12]})" if package else None,
        **(_quantization(result.quantization) if result.quantization else {}),
        "Kept in fp32": ", ".join(result.keep_fp32 or ()) or None,
        "Build options": ", ".join(f"{name} {value}" for name, value in (result.options or {}).items())
        or None,
        **{f"Library of {stage.name}": stage.library for stage in result.at("pipeline.stages") or ()},
        "Engine file": result.engine.built_elsewhere,
        "Reference": result.accuracy.reference,
        "bench": result.bench_version or None,
    }
    return {name: str(value) for name, value in found.items() if value is not None}


def _quantization(found: Quantization) -> dict[str, object]:
    if found.source == "weights":
        return {
            "Scheme": found.method,
            "Group size": found.group_size,
            "Bits in a weight": found.weight_bits,
            "Not quantised": ", ".join(found.kept_layers) or None,
        }
    calibration = f"{found.method}, on {found.items} items ({found.name or found.source})"
    return {
        "Calibration": "the file's own" if found.source == "file" else calibration,
        "Quantiser": found.quantizer,
        "Bits in a weight": found.weight_bits,
        "Left out of 8 bits": ", ".join(found.kept_layers) or "none",
        "Attention in fp16": found.spared_layers and f"{found.spared_layers} layers",
    }


def differences(each: Iterable[Conditions]) -> dict[str, list[str]]:
    """Returns each condition that differs, with its values in order of appearance."""
    values: dict[str, dict[str, None]] = {}
    for own in each:
        for name, value in own.items():
            values.setdefault(name, {})[value] = None
    return {name: list(seen) for name, seen in values.items() if len(seen) > 1}


def unlike(each: Iterable[Conditions]) -> list[str]:
    """Returns a phrase for each reason why results with these conditions are not directly comparable."""
    return [
        "CPU against GPU" if name == "Processor" else f"{name}: {' / '.join(values)}"
        for name, values in differences(each).items()
        if name in UNLIKE
    ]
