"""Lists and prunes a device's cache, for `bench cache`."""

from collections.abc import Sequence
from contextlib import closing

from bench.agent.cache import is_sent
from bench.core.errors import BenchError
from bench.devices.config import Device
from bench.devices.connection import probe
from bench.devices.link import AgentError, Link
from bench.devices.replies import CachedFile, Inventory, understood

DAY_SECONDS = 86_400


def take_inventory(link: Link, remove: Sequence[CachedFile] = ()) -> Inventory:
    return understood(Inventory, link.request("inventory", remove=[file.name for file in remove]).fields)


def prune_cache(
    device: Device, idle_days: float = float("inf"), max_bytes: float = float("inf")
) -> tuple[list[CachedFile], Inventory]:
    """Prunes the cache to the limits, and returns the deleted files and an inventory of the rest.

    With no limits, it only lists the cache.
    """
    try:
        with closing(Link(device)) as link:
            probe(link, device)
            expired = _past_the_limits(take_inventory(link).entries, idle_days, max_bytes)
            return expired, take_inventory(link, expired)
    except AgentError as error:
        raise BenchError(f'Device "{device.name}": {error}') from None


def _past_the_limits(files: Sequence[CachedFile], idle_days: float, max_bytes: float) -> list[CachedFile]:
    expired = [file for file in files if file.idle_seconds >= idle_days * DAY_SECONDS]
    # Delete graphs first, because sending a graph again is quicker than rebuilding an engine.
    kept = sorted((file for file in files if file not in expired), key=lambda file: not is_sent(file.name))
    while kept and sum(file.bytes for file in kept) > max_bytes:
        expired.append(kept.pop(0))
    return expired
