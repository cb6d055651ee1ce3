"""Says how to install the optional libraries that a job needs."""

from importlib.util import find_spec

from bench.core.errors import BenchError


def require_extra(extra: str, job: str, *modules: str) -> None:
    """Raises an error with the install line unless the modules are installed. It imports none of them."""
    if missing := [name for name in modules if not _is_installed(name)]:
        raise BenchError(
            f"{job} needs {' and '.join(missing)}, which a plain install leaves out. "
            f"Run: pip install 'archbench[{extra}]'"
        )


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except (ImportError, ValueError):
        return False
