"""Keeps the import paths of earlier releases working, for modules and names that have moved since."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_PACKAGES = {"accuracy": "check", "comparison": "analysis", "matrix": "running"}
_MODULES = {
    **{name: f"core.{name}" for name in ("errors", "files", "graph", "seeding", "validation")},
    "accuracy.scoring": "tasks.classification",
    "devices.trial": "runtimes.trial",
    "figures": "results.figures",
    "matrix.scores": "running.scoring",
    "workloads.recipe": "data.recipe",
}
# For each old module, the names that did not move with the rest, under the module that has them now.
_NAMES = {
    "accuracy.reference": {"former": "Source"},
    "accuracy.rounding": {"core.options": "COARSE"},
    "accuracy.scoring": {
        "core.progress": "Progress",
        "former": "Answers Task classify plan_task",
        "tasks.metrics": "paired_change",
    },
    "agent.backends.base": {"agent.scenarios.latency": "latency_fields", "former": "layer_medians"},
    "agent.backends.tensorrt_layers": {"former": "make_profiler"},
    "calibration.request": {"former": "Request"},
    "cli.options": {
        "cli.former": "Bf16 Calibration Calibrator Channels Data Effort Fp16 Fp32 InputShapes Interpolation "
        "KeepFp32 Mean Out Outputs Resize Scale Size Stages Std Tf32"
    },
    "data.dataset": {"former": "Batch in_batches"},
    "devices.connection": {"former": "caffe_chunks engine_recipe"},
    "devices.trial": {"former": "Trial"},
    "frontends.base": {"core.net": "Input LayerSummary Tap", "former": "PAST_THE_EDGE SEVERAL_SCORES"},
    "matrix.batches": {"results.batches": "best_batches is_within_limit"},
    "matrix.host": {"former": "Host"},
    "matrix.plan": {
        "former": "Cell check_choices plan_cells",
        "running.request": "MAX_BUILDS MAX_STREAMS",
        "runtimes.support": "require_support",
    },
    "matrix.runner": {"running.host": "T"},
    "matrix.scores": {
        "former": "recipe_warnings",
        "tasks.classification": "MIN_AGREEMENT MIN_COARSE_AGREEMENT",
    },
    "matrix.shipment": {"former": "prepare"},
}
# For each module, a class with the methods that it has lost. `former.<class>Methods` has them now.
_METHODS = {"agent.backends.base": ("Engine", "exercise profile time time_streams")}
# For each module, a class with the old and the new name of one of its arguments.
_RENAMED = {
    "devices.replies": ("Figures", "launch_bound", "launch_remedy"),
    "reporting.pareto": ("Entry", "top1", "value"),
}


def _new_name(old: str) -> str | None:
    package, _, rest = old.partition(".")
    return _MODULES.get(old) or (f"{_PACKAGES[package]}.{rest}" if rest and package in _PACKAGES else None)


def _forward(module: ModuleType, rest: ModuleType | None = None) -> None:
    """Looks each name up on first use, since its new home may import this module."""
    homes = _NAMES[module.__name__.removeprefix("bench.")]

    def find(name: str) -> object:
        for home, names in homes.items():
            if name in names.split():
                return resolve_name(f"bench.{home}:{name}")
        if rest:
            return getattr(rest, name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find


def _former_method(path: str) -> Callable[..., Any]:
    return lambda *positional, **named: resolve_name(f"bench.former:{path}")(*positional, **named)


def _also_taking(function: Callable[..., None], old: str, new: str) -> Callable[..., None]:
    @wraps(function)
    def renaming(*positional: Any, **named: Any) -> None:
        function(*positional, **{new if name == old else name: value for name, value in named.items()})

    return renaming


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if (name := module.__name__.removeprefix("bench.")) in _NAMES:
            _forward(module)
        if name in _METHODS:
            owner, methods = _METHODS[name]
            for method in methods.split():
                setattr(getattr(module, owner), method, _former_method(f"{owner}Methods.{method}"))
        if name in _RENAMED:
            owner, old, new = _RENAMED[name]
            getattr(module, owner).__init__ = _also_taking(getattr(module, owner).__init__, old, new)


class _OldPaths(MetaPathFinder, Loader):
    """Where a module moved whole, its old path gives the very module that the new one does."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if not fullname.startswith("bench."):
            return None
        if (old := fullname.removeprefix("bench.")) in _PACKAGES:
            return ModuleSpec(fullname, self, is_package=True)
        if new := _new_name(old):
            return ModuleSpec(fullname, self) if find_spec(f"bench.{new}") else None
        is_amended = old in _NAMES or old in _METHODS or old in _RENAMED
        if is_amended and (spec := PathFinder.find_spec(fullname, path)) and spec.origin:
            spec.loader = _WithOldNames(fullname, spec.origin)
            return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("bench.")
        if (new := _new_name(old)) and old in _NAMES:
            _forward(module, import_module(f"bench.{new}"))
        elif new:
            sys.modules[module.__name__] = import_module(f"bench.{new}")


def keep_old_paths() -> None:
    # It goes first, or a folder that an upgrade left with only __pycache__ would be found instead.
    sys.meta_path.insert(0, _OldPaths())
