"""What a machine's sensors offer. None means unknown."""

from typing import Callable, List, NamedTuple, Optional, TypeVar

T = TypeVar("T")


class Reading(NamedTuple):
    """What changes from moment to moment."""

    power_w: Optional[float] = None
    temperature_c: Optional[float] = None
    gpu_clock_mhz: Optional[float] = None
    memory_clock_mhz: Optional[float] = None
    memory_used_bytes: Optional[int] = None
    throttling: Optional[List[str]] = None
    processes: Optional[int] = None


class Settings(NamedTuple):
    """What someone has set."""

    power_mode: Optional[str] = None
    power_limit_w: Optional[float] = None
    gpu_max_clock_mhz: Optional[float] = None
    clocks_pinned: Optional[bool] = None
    is_mig_slice: Optional[bool] = None


class Sensors:
    """As it stands, a machine that has none."""

    source: Optional[str] = None

    def read(self) -> Reading:
        return Reading()

    def settings(self) -> Settings:
        return Settings()

    def energy_mj(self) -> Optional[float]:
        """A counter that only rises, in steps."""
        return None

    def over_current_events(self) -> Optional[float]:
        """How often the hardware has cut the clocks to limit the current. A cut is too short to read."""
        return None


def or_unknown(read: Callable[[], T]) -> Optional[T]:
    """No sensor may stop a run, whatever it raises."""
    try:
        return read()
    except Exception:
        return None
