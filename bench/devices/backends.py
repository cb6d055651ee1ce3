"""Looks up the backends that a device can name, on the host and before any connection is made."""

import inspect
from pathlib import Path

from platformdirs import user_data_path

from bench.agent import backends
from bench.agent.backends.base import Backend
from bench.agent.backends.settings import Setting
from bench.core.plugins import Table

BACKENDS = Table("backend", Backend, backends.BUILT_IN)


def backend_of(name: str) -> type[Backend]:
    return backends.backend_class(name) if name == backends.AUTO else BACKENDS.find(name)


def settings_of(name: str) -> dict[str, Setting]:
    names = backends.AUTO_CHOICES if name == backends.AUTO else [name]
    return {key: setting for one in names for key, setting in backend_of(one).settings.items()}


def plugin_class(name: str) -> str | None:
    """Returns the name of a plugin's class, or None for a built-in backend."""
    return None if name in (backends.AUTO, *backends.BUILT_IN) else backend_of(name).__name__


def plugin_files(name: str) -> dict[str, str]:
    """Returns a plugin's source, keyed by the path that the agent imports. A built-in backend has none."""
    if not plugin_class(name):
        return {}
    source = Path(inspect.getfile(backend_of(name))).read_text(encoding="utf-8-sig")
    return {backends.PLUGIN_MODULE.replace(".", "/") + ".py": source}


def environment_of(name: str) -> Path:
    """Returns the folder for this backend's own Python environment, such as `bench install-caffe` makes."""
    return user_data_path("bench") / name
