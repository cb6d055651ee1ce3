"""The backends that a device can name, as the host sees them before it connects."""

import inspect
from pathlib import Path

from platformdirs import user_data_path

from bench.agent import backends
from bench.agent.backends.base import Backend
from bench.agent.wire import Fields
from bench.core.plugins import Table

BACKENDS = Table("backend", Backend, backends.BUILT_IN)


def backend_of(name: str) -> type[Backend]:
    return backends.backend_class(name) if name == backends.AUTO else BACKENDS.find(name)


def _is_a_plugin(name: str) -> bool:
    return name not in (backends.AUTO, *backends.BUILT_IN)


def plugin_files(name: str) -> dict[str, str]:
    """A plugin's one file, under the path that the agent imports it from."""
    if not _is_a_plugin(name):
        return {}
    source = Path(inspect.getfile(backend_of(name))).read_text(encoding="utf-8-sig")
    return {backends.PLUGIN_MODULE.replace(".", "/") + ".py": source}


def naming(name: str) -> Fields:
    """The fields by which a request tells the agent which backend is meant."""
    return {"backend": name, "plugin_class": backend_of(name).__name__ if _is_a_plugin(name) else None}


def environment_of(name: str) -> Path:
    """The folder that may hold a Python for this backend, as `bench install-caffe` makes for Caffe."""
    return user_data_path("bench") / name
