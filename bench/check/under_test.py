"""Opens a device on which `bench diagnose` and `bench sweep` run graphs, to compare them with a reference."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from bench.check.reference import References
from bench.core.options import BuildOptions
from bench.devices.config import Device
from bench.devices.connection import Connection, Description
from bench.runtimes.graph_runner import GraphRunner
from bench.runtimes.support import ignored_options, obeyed


@dataclass(frozen=True)
class DeviceUnderTest:
    device: Device
    found: Description
    runner: GraphRunner  # it has only the options that the device obeys
    references: References
    warnings: list[str]


@contextmanager
def under_test(device: Device, options: BuildOptions, label: str) -> Iterator[DeviceUnderTest]:
    with Connection(device) as connection, closing(References()) as references:
        found = connection.description
        options, ignored = obeyed(options, found)
        warnings = [*found.notes, *ignored, *ignored_options(options, found)]
        yield DeviceUnderTest(device, found, GraphRunner(connection, options, label), references, warnings)
