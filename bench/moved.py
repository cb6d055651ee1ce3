"""Keeps the import paths of earlier releases working, for modules and names that have moved since."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType

_PACKAGES = {"accuracy": "check", "comparison": "analysis", "matrix": "running"}
_MODULES = {
    **{name: f"core.{name}" for name in ("errors", "files", "graph", "seeding", "validation")},
    "accuracy.scoring": "tasks.classification",
    "devices.trial": "runtimes.trial",
    "figures": "results.figures",
    "matrix.scores": "running.scoring",
    "workloads.recipe": "data.recipe",
}
# Names that did not move with the rest of their module.
_NAMES: dict[str, dict[str, str]] = {}


def _new_name(old: str) -> str | None:
    package, _, rest = old.partition(".")
    return _MODULES.get(old) or (f"{_PACKAGES[package]}.{rest}" if rest and package in _PACKAGES else None)


class _OldPaths(MetaPathFinder, Loader):
    """An old path gives the very module that the new one does, so no class or setting exists twice."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not fullname.startswith("bench."):
            return None
        if (old := fullname.removeprefix("bench.")) in _PACKAGES:
            return ModuleSpec(fullname, self, is_package=True)
        new = _new_name(old)
        return ModuleSpec(fullname, self) if new and find_spec(f"bench.{new}") else None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("bench.")
        if new := _new_name(old):
            sys.modules[module.__name__] = module = import_module(f"bench.{new}")
            vars(module).update(
                {name: resolve_name(f"bench.{to}") for name, to in _NAMES.get(old, {}).items()}
            )


def keep_old_paths() -> None:
    sys.meta_path.append(_OldPaths())
