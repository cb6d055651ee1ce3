"""Which network to ship, at which precision, on which device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bench.core.errors import BenchError

if TYPE_CHECKING:
    from bench.analysis.history import history
    from bench.analysis.picking.runner import pick
    from bench.analysis.runner import compare
    from bench.calibration.runner import calibrate
    from bench.diagnosis.runner import diagnose
    from bench.packages.authoring import new, pack
    from bench.packages.install import add, remove
    from bench.reporting.page import report
    from bench.reporting.plotting.runner import plot
    from bench.results.store import load_results
    from bench.running.runner import run
    from bench.shipping.engines import engine
    from bench.shipping.graphs import export
    from bench.sweeps.runner import sweep
    from bench.tuning.runner import tune
    from bench.workloads.loading import load_workload
    from bench.workloads.locating import fetch

__version__ = "0.1.0"
__all__ = [
    "BenchError",
    "add",
    "calibrate",
    "compare",
    "diagnose",
    "engine",
    "export",
    "fetch",
    "history",
    "load_results",
    "load_workload",
    "new",
    "pack",
    "pick",
    "plot",
    "remove",
    "report",
    "run",
    "sweep",
    "tune",
]

# Imported on first use, so that `bench --help` loads neither numpy nor onnx.
_HOMES = {
    "add": "bench.packages.install",
    "calibrate": "bench.calibration.runner",
    "compare": "bench.analysis.runner",
    "diagnose": "bench.diagnosis.runner",
    "engine": "bench.shipping.engines",
    "export": "bench.shipping.graphs",
    "fetch": "bench.workloads.locating",
    "history": "bench.analysis.history",
    "load_results": "bench.results.store",
    "load_workload": "bench.workloads.loading",
    "new": "bench.packages.authoring",
    "pack": "bench.packages.authoring",
    "pick": "bench.analysis.picking.runner",
    "plot": "bench.reporting.plotting.runner",
    "remove": "bench.packages.install",
    "report": "bench.reporting.page",
    "run": "bench.running.runner",
    "sweep": "bench.sweeps.runner",
    "tune": "bench.tuning.runner",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
