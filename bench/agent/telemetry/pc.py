"""Reads a PC's sensors: its GPU's through NVML, and its CPU's energy from Linux's RAPL counters."""

import importlib
import re
from pathlib import Path
from typing import Any, List, Optional

from ..hardware import or_unknown
from .sensors import Reading, Sensors, Settings

FOLDER = Path("/sys/class/powercap")
_THROTTLING = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "thermal", 0x80: "power brake"}
_MIG_IS_ON = 1
# NVML gives these for the whole card, which a MIG slice shares with others.
_OF_THE_CARD = ("PowerUsage", "TotalEnergyConsumption", "MemoryInfo", "ComputeRunningProcesses")


class RaplSensors(Sensors):
    source = "rapl"

    def __init__(self) -> None:
        """Raises an error unless every package's counter can be read, which usually takes root."""
        # The other zones are parts of a package, the whole platform, or the same package by another route.
        zones = [zone for zone in sorted(FOLDER.iterdir()) if re.fullmatch(r"intel-rapl:\d+", zone.name)]
        self._zones = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
        if not self._zones:
            raise LookupError("no package")
        self._ranges = [int((zone / "max_energy_range_uj").read_text()) for zone in self._zones]
        self._last = [int((zone / "energy_uj").read_text()) for zone in self._zones]
        self._total_uj = 0

    def energy_mj(self) -> Optional[float]:
        return or_unknown(self._advance)

    def _advance(self) -> float:
        now = [int((zone / "energy_uj").read_text()) for zone in self._zones]
        # A counter starts again from 0 every few minutes.
        self._total_uj += sum((new - old) % top for new, old, top in zip(now, self._last, self._ranges))
        self._last = now
        return self._total_uj / 1000


class NvmlSensors(Sensors):
    source = "nvml"

    def __init__(self, pci_address: str) -> None:
        self._nvml = importlib.import_module("pynvml")
        self._nvml.nvmlInit()
        # NVML and CUDA number GPUs differently.
        self._gpu = self._nvml.nvmlDeviceGetHandleByPciBusId(pci_address.encode())
        self._is_slice = or_unknown(lambda: self._ask("MigMode")[0]) == _MIG_IS_ON

    def read(self) -> Reading:
        nvml = self._nvml
        return Reading(
            power_w=or_unknown(lambda: self._ask("PowerUsage") / 1000 or None),
            temperature_c=or_unknown(lambda: self._ask("Temperature", nvml.NVML_TEMPERATURE_GPU)),
            gpu_clock_mhz=or_unknown(lambda: self._ask("ClockInfo", nvml.NVML_CLOCK_SM) or None),
            memory_clock_mhz=or_unknown(lambda: self._ask("ClockInfo", nvml.NVML_CLOCK_MEM) or None),
            memory_used_bytes=or_unknown(lambda: self._ask("MemoryInfo").used),
            throttling=or_unknown(self._throttling),
            # This process uses the GPU, so an empty list means that processes are hidden from it.
            processes=or_unknown(lambda: len(self._ask("ComputeRunningProcesses")) or None),
        )

    def settings(self) -> Settings:
        return Settings(
            power_limit_w=or_unknown(lambda: self._ask("EnforcedPowerLimit") / 1000 or None),
            gpu_max_clock_mhz=or_unknown(lambda: self._ask("MaxClockInfo", self._nvml.NVML_CLOCK_SM) or None),
            is_mig_slice=self._is_slice or None,
        )

    def energy_mj(self) -> Optional[float]:
        return or_unknown(lambda: float(self._ask("TotalEnergyConsumption")))

    def _ask(self, what: str, *arguments: Any) -> Any:
        if what in _OF_THE_CARD and self._is_slice:
            raise LookupError(what)
        return getattr(self._nvml, "nvmlDeviceGet" + what)(self._gpu, *arguments)

    def _throttling(self) -> List[str]:
        bits = or_unknown(lambda: self._ask("CurrentClocksEventReasons"))
        if bits is None:
            bits = self._ask("CurrentClocksThrottleReasons")  # its name before driver 535
        return [reason for mask, reason in _THROTTLING.items() if bits & mask]
