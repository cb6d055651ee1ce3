"""Turns problems seen in the telemetry into advice, with commands to fix them. It changes no settings."""

from bench.results.schema import Telemetry

_THROTTLING_REMEDIES = {
    "thermal": "Improve its cooling, or let it cool",
    "power cap": "The figure holds for this power limit; `sudo nvidia-smi -pl WATTS` sets another",
    "over-current": "Use a stronger power supply, or a lower mode with `sudo nvpmodel -m N`",
    "": "Check its power supply and cooling with `nvidia-smi -q -d PERFORMANCE`",
}


def advice(telemetry: Telemetry, kind: str | None) -> dict[str, str]:
    """Returns advice by topic. `kind` is the kind of telemetry that the backend declares, such as "gpu"."""
    found = {}
    if telemetry.source == "sysfs" and telemetry.power_w is None:
        found["telemetry"] = (
            "Energy is unknown, as the board's power rails cannot be read. This opens them "
            "until the next boot: sudo chmod -R a+rX /sys/bus/i2c/drivers/ina3221*/*-004*/"
        )
    if kind != "gpu":
        return found
    if telemetry.source is None:
        found["telemetry"] = (
            "Energy, clocks and temperature are unknown, as NVML cannot be reached. "
            "Run `pip install nvidia-ml-py` for the device's Python."
        )
    if telemetry.is_mig_slice:
        found["telemetry"] = (
            "This GPU is a MIG slice. Energy and memory are unknown, as NVML gives only the whole card's. "
            "Measure them on a whole GPU."
        )
    if telemetry.clocks_pinned is False:
        found["clocks"] = (
            "The GPU's clock follows the load. For steady figures, run `sudo jetson_clocks` there."
        )
    if telemetry.throttling:
        remedy = next(
            text for why, text in _THROTTLING_REMEDIES.items() if why in (*telemetry.throttling, "")
        )
        found["throttling"] = f"The GPU was throttled ({', '.join(telemetry.throttling)}). {remedy}."
    if telemetry.other_processes:
        found["other processes"] = (
            "Another process is on this GPU, and may slow it and add to its energy. "
            "Find it with `nvidia-smi` and stop it, or choose another `gpu`."
        )
    return found
