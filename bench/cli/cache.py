import json
from dataclasses import asdict
from typing import Annotated

import typer

from bench.cli import options
from bench.cli.terminal import print_table, say
from bench.core.errors import counted
from bench.core.formats import scaled

app = typer.Typer(help="List or prune the graphs and engines that devices keep.", rich_markup_mode=None)
_DEFAULT_DAYS = 30.0
_NO_LIMIT = float("inf")


@app.callback(invoke_without_command=True)
def _root(context: typer.Context, devices: options.Devices = None, as_json: options.Json = False) -> None:
    context.obj = devices or []
    if not context.invoked_subcommand:
        list_files(context, None, as_json)


def _names(context: typer.Context, devices: list[str] | None) -> list[str]:
    """Returns the device names from --device, which may come before or after the subcommand."""
    return [*context.obj, *(devices or ())] or ["local"]


@app.command("list")
def list_files(
    context: typer.Context, devices: options.Devices = None, as_json: options.Json = False
) -> None:
    """List the files in each device's cache. This is the default."""
    from bench.devices.caches import DAY_SECONDS, prune_cache
    from bench.devices.config import find_device

    found = {device.name: prune_cache(device)[1] for device in map(find_device, _names(context, devices))}
    if as_json:
        print(json.dumps({name: asdict(inventory) for name, inventory in found.items()}))
        return
    for name, inventory in found.items():
        used, free = sum(file.bytes for file in inventory.entries), inventory.free_bytes
        say(f"{name}: {scaled(used, 'B')} in {inventory.folder}, {scaled(free, 'B')} free", "bold")
        rows = [
            (f.kind, f.label, scaled(f.bytes, "B"), f"{f.idle_seconds / DAY_SECONDS:.1f}", f.name[:12])
            for f in inventory.entries
        ]
        if rows:
            print_table(("Kind", "Of", ">Size", ">Days unused", "Hash"), rows)


@app.command()
def prune(
    context: typer.Context,
    devices: options.Devices = None,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Delete files that have not been used for this many days."),
    ] = None,
    max_size: Annotated[
        float | None,
        typer.Option(metavar="GB", min=0, help="Delete files, graphs first, until the cache is this small."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Delete everything.")] = False,
) -> None:
    """Delete cached files: by default, those unused for 30 days."""
    from bench.devices.caches import prune_cache
    from bench.devices.config import find_device

    if older_than is None:
        older_than = _DEFAULT_DAYS if max_size is None else _NO_LIMIT
    idle_days = 0 if everything else older_than
    max_bytes = _NO_LIMIT if max_size is None else max_size * 1e9
    for device in [find_device(name) for name in _names(context, devices)]:
        deleted, inventory = prune_cache(device, idle_days, max_bytes)
        freed = scaled(sum(file.bytes for file in deleted), "B")
        left = scaled(sum(file.bytes for file in inventory.entries), "B")
        say(f"{device.name}: deleted {counted(len(deleted), 'file')} of {freed}, and kept {left}.")
