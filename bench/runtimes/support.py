"""Decides from a backend's declared abilities what it can be asked, and checks `--option` against it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from bench.agent.backends.settings import Setting
from bench.core.errors import BenchError, did_you_mean
from bench.core.formats import scaled
from bench.core.notices import Notice, Warn
from bench.core.options import NO_REWRITES, QUANTIZED, REWRITES_BY_FORMAT, STORED_ONLY, BuildOptions
from bench.devices.config import Device, settings_of
from bench.devices.connection import Description, why_not_pinned


def as_stored(precision: str, found: Description) -> str:
    """Returns the precision that a device must support to run a file that is stored in `precision`.

    A CPU runs any file as it is written, so it needs only fp32.
    """
    if not found.is_accelerator:
        return "fp32"
    return precision if precision == "fp64" else STORED_ONLY.get(precision, precision)


def why_unsupported(precision: str, device: Device, found: Description) -> str | None:
    if reason := why_not_pinned(device, found):
        return reason
    if device.dla is not None and device.dla >= found.dla_cores:
        missing = f"no DLA core {device.dla}" if found.dla_cores else "no DLA"
        return f"{found.backend} finds {missing} on this device"
    if precision in found.refusals or precision in found.precisions:
        return found.refusals.get(precision)
    if precision == "int4":
        return "--int4 quantises the weights of a model that generates, and this one runs in one pass"
    return f"{found.backend} has no fast {precision} on this {found.kind.upper()}"


def why_no_decoder(precision: str, needed_bytes: float, device: Device, found: Description) -> str | None:
    """Says why a device cannot generate in this precision, with weights and a cache of this size."""
    if reason := why_not_pinned(device, found):
        return reason
    if not found.generates or device.dla is not None:
        return f"{found.backend} cannot generate tokens here. Give --dim sequence=N to time one pass"
    if precision not in found.generation_precisions:
        others = ", ".join(found.generation_precisions)
        return f"{found.backend} cannot generate in {precision} on this {found.kind.upper()}. It has {others}"
    memory = found.machine.get("gpu_memory_bytes") or found.machine.get("memory_bytes")
    if memory and needed_bytes > memory:
        return (
            f"its weights and cache need at least {scaled(needed_bytes, 'B')} in {precision}, and the "
            f"device has {scaled(memory, 'B')}. Use fewer bits, fewer tokens or a smaller batch"
        )
    return None


def ignored_options(options: BuildOptions, found: Description) -> Iterator[Notice]:
    for name in options.for_the_backend:
        if name not in found.options:
            yield changed_nothing(name, f"--{name.replace('_', '-')}", found)


def changed_nothing(name: str, flag: str, found: Description) -> Notice:
    reason = found.refusals.get(name, f"{found.backend} {found.version} has no such setting")
    return Warn.NO_EFFECT(reason=reason, flag=flag)


def require_support(precision: str, device: Device, found: Description) -> int:
    """Returns the device's opset, or raises BenchError if a trial of this precision cannot run there."""
    if found.opset is None:
        raise BenchError(
            f'"{device.name}" takes no ONNX graph, which this command needs. Choose another --device, or '
            "find a faulty layer there with `bench run --output LAYER`."
        )
    if precision in QUANTIZED:
        raise BenchError(
            f"{precision} needs calibration, which this command does not do. Choose another precision."
        )
    if reason := why_unsupported(precision, device, found):
        raise BenchError(f'Device "{device.name}": {reason}. Choose another precision or device.')
    return found.opset


def configured(devices: Sequence[Device], options: BuildOptions) -> tuple[list[Device], BuildOptions]:
    """Returns the devices with the settings that override their keys, and the options in their one spelling.

    A key and its value must be known to the backend of at least one device.
    """
    known: dict[str, list[Setting]] = {}
    for device in devices:
        for key, setting in settings_of(device.backend).items():
            known.setdefault(key, []).append(setting)
    values = {key: _normalized(key, text, known, devices) for key, text in options.chosen.items()}

    def overridden(device: Device) -> Device:
        own = settings_of(device.backend)
        keys = {key: value for key, value in values.items() if key in own and own[key].is_device_key}
        return replace(device, **keys)  # type: ignore[arg-type]

    return list(map(overridden, devices)), options.with_settings(values)


def _normalized(key: str, text: str, known: dict[str, list[Setting]], devices: Sequence[Device]) -> str:
    if key not in known:
        lists = (
            f"\n  {device.name}: {', '.join(settings_of(device.backend)) or 'none'}" for device in devices
        )
        hint = " Use --threads for that." if key == "threads" else did_you_mean(key, known)
        raise BenchError(f'--option: there is no key "{key}".{hint} The keys by device are:{"".join(lists)}')
    for setting in known[key]:
        with suppress(ValueError):
            return setting.spell(text)
    takes = ", or else ".join(dict.fromkeys(setting.takes for setting in known[key]))
    raise BenchError(f'--option {key} is "{text}". Give {takes}.')


def obeyed(
    options: BuildOptions, found: Description, is_built: bool = False
) -> tuple[BuildOptions, list[Notice]]:
    """Returns the options without the settings that this device ignores, and a warning for each of those."""
    kept = {
        key: v for key, v in options.chosen.items() if key in found.settings and key not in found.refusals
    }
    ignored = sorted(options.chosen.keys() - kept)
    warnings = [changed_nothing(key, f"--option {key}", found) for key in ignored]
    if is_built:
        for key in sorted(kept.keys() & found.build_settings):
            warnings.append(Warn.NO_EFFECT(reason="The engine is already built", flag=f"--option {key}"))
            del kept[key]
    if options.threads and "threads" not in found.options:
        warnings.append(changed_nothing("threads", "--threads", found))
        options = replace(options, threads=None)
    known = REWRITES_BY_FORMAT.get(found.graph, ())
    if unknown := [name for name in options.rewrites if not (known and name in (*known, NO_REWRITES))]:
        has = f"only the rewrites {', '.join(known)}" if known else "no rewrites"
        flag = f"--rewrite {','.join(unknown)}"
        warnings.append(Warn.NO_EFFECT(reason=f"{found.backend} has {has}", flag=flag))
        options = replace(options, rewrites=tuple(name for name in options.rewrites if name not in unknown))
    if options.keep_fp32 and "keep_fp32" in found.refusals and options.precision not in QUANTIZED:
        warnings.append(changed_nothing("keep_fp32", "--keep-fp32", found))
        options = replace(options, keep_fp32=())
    return options.with_settings(kept), warnings
