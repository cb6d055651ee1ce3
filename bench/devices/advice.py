"""Turns problems seen in the telemetry into advice, with commands to fix them. It changes no settings."""

from bench.core.notices import Notice, Warn
from bench.results.schema import Telemetry

_THROTTLING_REMEDIES = {
    "thermal": "Improve its cooling, or let it cool",
    "power cap": "The figure holds for this power limit; `sudo nvidia-smi -pl WATTS` sets another",
    "over-current": "Use a stronger power supply, or a lower mode with `sudo nvpmodel -m N`",
    "": "Check its power supply and cooling with `nvidia-smi -q -d PERFORMANCE`",
}


def advice(telemetry: Telemetry, kind: str | None) -> dict[str, Notice]:
    """Returns advice by topic. `kind` is the kind of telemetry that the backend declares, such as "gpu"."""
    found = {}
    if telemetry.source == "sysfs" and telemetry.power_w is None:
        found["telemetry"] = Warn.UNREADABLE_RAILS()
    if kind != "gpu":
        return found
    if telemetry.source is None:
        found["telemetry"] = Warn.NO_NVML()
    if telemetry.is_mig_slice:
        found["telemetry"] = Warn.MIG_SLICE()
    if telemetry.clocks_pinned is False:
        found["clocks"] = Warn.CLOCKS_NOT_PINNED()
    if telemetry.throttling:
        remedy = next(
            text for why, text in _THROTTLING_REMEDIES.items() if why in (*telemetry.throttling, "")
        )
        found["throttling"] = Warn.THROTTLED(causes=", ".join(telemetry.throttling), remedy=remedy)
    if telemetry.other_processes:
        found["other processes"] = Warn.OTHER_PROCESS()
    return found
