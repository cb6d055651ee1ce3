"""Decides from a backend's declared abilities whether it can do what is asked."""

from collections.abc import Iterator

from bench.core.errors import BenchError
from bench.core.options import QUANTIZED, STORED_ONLY, BuildOptions
from bench.devices.config import Device
from bench.devices.connection import Description


def as_stored(precision: str, found: Description) -> str:
    """Returns the precision that a device must support to run a file that is stored in `precision`.

    A CPU runs any file as it is written, so it needs only fp32.
    """
    if not found.is_accelerator:
        return "fp32"
    return precision if precision == "fp64" else STORED_ONLY.get(precision, precision)


def why_unsupported(precision: str, device: Device, found: Description) -> str | None:
    if device.dla is not None and device.dla >= found.dla_cores:
        missing = f"no DLA core {device.dla}" if found.dla_cores else "no DLA"
        return f"{found.backend} finds {missing} on this device"
    if precision in found.refusals or precision in found.precisions:
        return found.refusals.get(precision)
    return f"{found.backend} has no fast {precision} on this {found.kind.upper()}"


def ignored_options(options: BuildOptions, found: Description) -> Iterator[str]:
    for name in options.for_the_backend:
        if name not in found.options:
            yield changed_nothing(name, f"--{name.replace('_', '-')}", found)


def changed_nothing(name: str, flag: str, found: Description) -> str:
    reason = found.refusals.get(name, f"{found.backend} {found.version} has no such setting")
    return f"{reason}, so {flag} changed nothing."


def require_support(precision: str, device: Device, found: Description) -> int:
    """Returns the device's opset, or raises BenchError if a trial of this precision cannot run there."""
    if found.opset is None:
        raise BenchError(
            f'"{device.name}" is a reference itself, and takes no ONNX graph. Choose another --device.'
        )
    if precision in QUANTIZED:
        raise BenchError(
            f"{precision} needs calibration, which this command does not do. Choose another precision."
        )
    if reason := why_unsupported(precision, device, found):
        raise BenchError(f'Device "{device.name}": {reason}. Choose another precision or device.')
    return found.opset
