"""Reads the energy of a PC's CPU packages from Linux's RAPL counters."""

import re
from pathlib import Path
from typing import Optional

from .sensors import Sensors, or_unknown

FOLDER = Path("/sys/class/powercap")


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
