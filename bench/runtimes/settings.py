"""Checks `--option KEY=VALUE` against the backends of a run, and drops what a device cannot obey."""

from collections.abc import Sequence
from dataclasses import replace

from bench.agent.backends.settings import Setting
from bench.core.errors import BenchError, did_you_mean
from bench.core.options import QUANTIZED, BuildOptions
from bench.devices.backends import settings_of
from bench.devices.config import Device
from bench.devices.connection import Description
from bench.runtimes.support import changed_nothing


def configured(devices: Sequence[Device], options: BuildOptions) -> tuple[list[Device], BuildOptions]:
    """Returns the devices with the settings that override their keys, and the options in their one spelling.

    A key must be known to the backend of at least one device.
    """
    known = {key: setting for device in devices for key, setting in settings_of(device.backend).items()}
    values = {key: _normalized(key, text, known, devices) for key, text in options.chosen.items()}

    def overridden(device: Device) -> Device:
        own = settings_of(device.backend)
        keys = {key: value for key, value in values.items() if key in own and own[key].is_device_key}
        return replace(device, **keys)  # type: ignore[arg-type]

    return list(map(overridden, devices)), options.with_settings(values)


def _normalized(key: str, text: str, known: dict[str, Setting], devices: Sequence[Device]) -> str:
    if key not in known:
        lists = (
            f"\n  {device.name}: {', '.join(settings_of(device.backend)) or 'none'}" for device in devices
        )
        hint = " Use --threads for that." if key == "threads" else did_you_mean(key, known)
        raise BenchError(f'--option: there is no key "{key}".{hint} The keys by device are:{"".join(lists)}')
    try:
        return known[key].spell(text)
    except ValueError:
        raise BenchError(f'--option {key} is "{text}". Give {known[key].takes}.') from None


def obeyed(
    options: BuildOptions, found: Description, is_built: bool = False
) -> tuple[BuildOptions, list[str]]:
    """Returns the options without the settings that this device ignores, and a warning for each of those."""
    kept = {
        key: v for key, v in options.chosen.items() if key in found.settings and key not in found.refusals
    }
    ignored = sorted(options.chosen.keys() - kept)
    warnings = [changed_nothing(key, f"--option {key}", found) for key in ignored]
    if is_built:
        for key in sorted(kept.keys() & found.build_settings):
            warnings.append(f"The engine is already built, so --option {key} changed nothing.")
            del kept[key]
    if options.threads and "threads" not in found.options:
        warnings.append(changed_nothing("threads", "--threads", found))
        options = replace(options, threads=None)
    if options.rewrites and found.graph != "onnx":
        warnings.append(f"{found.backend} is not given an ONNX graph, so --rewrite changed nothing.")
        options = replace(options, rewrites=())
    if options.keep_fp32 and "keep_fp32" in found.refusals and options.precision not in QUANTIZED:
        warnings.append(changed_nothing("keep_fp32", "--keep-fp32", found))
        options = replace(options, keep_fp32=())
    return options.with_settings(kept), warnings
