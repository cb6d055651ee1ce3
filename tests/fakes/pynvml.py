"""A GPU that draws 200 W. FAKE_NVML lists what is odd about it; without that there is no NVML."""

import os
import time
from types import SimpleNamespace

ODDITIES = os.environ["FAKE_NVML"].split(",")
NVML_TEMPERATURE_GPU, NVML_CLOCK_SM, NVML_CLOCK_MEM = 0, 1, 2
_ANSWERS = {
    "HandleByPciBusId": lambda: "gpu",
    "PowerUsage": lambda: 150_000,  # an average that lags
    "TotalEnergyConsumption": lambda: int(time.monotonic() * 10) * 20_000,
    "Temperature": lambda sensor: 61,
    "ClockInfo": {NVML_CLOCK_SM: 1500, NVML_CLOCK_MEM: 2600}.get,
    "MaxClockInfo": lambda clock: 1980,
    "MemoryInfo": lambda: SimpleNamespace(used=2**30),
    "EnforcedPowerLimit": lambda: 700_000,
    "CurrentClocksThrottleReasons": lambda: 0x22 if "hot" in ODDITIES else 0x2,
    "MigMode": lambda: [int("mig" in ODDITIES), 0],
    "ComputeRunningProcesses": lambda: [1, 2] if "shared" in ODDITIES else [1],
}


def nvmlInit():
    pass


def __getattr__(name):
    what = name[len("nvmlDeviceGet") :]
    if what not in _ANSWERS:
        raise AttributeError(name)

    def ask(gpu, *arguments):
        if what in ODDITIES or ("mute" in ODDITIES and what != "HandleByPciBusId"):
            raise RuntimeError("Not Supported")
        return _ANSWERS[what](*arguments)

    return ask
