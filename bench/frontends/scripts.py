"""Runs the user's own Python file, as in model.py:FUNCTION. It imports PyTorch only if the file uses it."""

import hashlib
import logging
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import MIB, read_text
from bench.frontends.pipelines import Pipeline
from bench.frontends.torch.naming import imported_files, is_module, name_in

# An export swaps a module's weights for fake ones while it runs, so one thread at a time may use PyTorch.
TORCH_LOCK = threading.RLock()
_LIBRARIES = ("site-packages", "dist-packages", str(Path(__file__).parent), "<")
_IMPORTS_TORCH = re.compile(r"\b(import|from)\b[\w\s,.]*?\b(torch|timm|torchvision|\w*transformers)\b")


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Runs other people's code quietly, and turns whatever it raises into a message."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with TORCH_LOCK, redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            yield
    except BenchError:
        raise
    except (Exception, SystemExit) as error:
        raise BenchError(f"{problem}: {cause_of(error)}. {remedy}") from None
    finally:
        logging.disable(level)


def cause_of(error: BaseException) -> str:
    """Returns the first line of the deepest cause, with the line of the user's code that led to it."""
    while error.__cause__:
        error = error.__cause__
    libraries = (*_LIBRARIES, sys.base_prefix + "/lib")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(library in frame.filename for library in libraries)]
    place = f", at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300].rstrip('.')}{place}"


def pipeline_in(source: str) -> Pipeline | None:
    """Returns the pipeline that FILE.py:FUNCTION gives. A file that does not speak of one is not run."""
    name = name_in(source)
    if not (name and name.kind == "function" and name.file and name.file.is_file()):
        return None
    text = "\n".join(_texts_of(name.file).values())
    if not (re.search(r"\bPipeline\b", text) and re.search(r"\bbench\b", text)):
        return None
    built = built_by(name.file, name.text)[0]
    return built if isinstance(built, Pipeline) else None


def built_by(file: Path, function: str) -> tuple[object, str]:
    """Calls the function, and returns what it gives with a hash of the code."""
    texts = _texts_of(file)
    digest = hashlib.sha256(repr([function, list(texts.values())]).encode()).hexdigest()
    spec = spec_from_file_location(f"bench_model_{digest[:16]}", file)
    assert spec
    script = sys.modules[spec.name] = module_from_spec(spec)
    own, before = {path.resolve() for path in texts}, set(sys.modules)
    folder = str(file.parent.resolve())
    sys.path.insert(0, folder)
    try:
        with explained(f"{file}: it fails", "Correct that line."), _seeded("\n".join(texts.values())):
            exec(compile(texts[file], file, "exec"), vars(script))
            if not hasattr(script, function):
                raise _no_function(file, function, script)
            found = getattr(script, function)
            return found if is_module(found) or isinstance(found, Pipeline) else found(), digest
    finally:
        sys.path.remove(folder)
        # Another model's folder may have files of the same names.
        for key in set(sys.modules) - before:
            if Path(vars(sys.modules[key]).get("__file__") or "") in own:
                del sys.modules[key]


def _texts_of(file: Path) -> dict[Path, str]:
    files = [file, *(file.parent / name for name in imported_files(file))]
    return {path: read_text(path, "Python file", 16 * MIB) for path in files}


@contextmanager
def _seeded(code: str) -> Iterator[None]:
    """Seeds PyTorch, so that weights that the code leaves random are the same in every run."""
    if not (sys.modules.get("torch") or (_IMPORTS_TORCH.search(code) and find_spec("torch"))):
        yield
        return
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _no_function(file: Path, function: str, script: ModuleType) -> BenchError:
    known = [key for key, one in vars(script).items() if getattr(one, "__module__", "") == script.__name__]
    problem = f'it has no "{function}".' if function else "name the function to call."
    example = known[-1] if known else "FUNCTION"
    return BenchError(f"{file}: {problem}{did_you_mean(function, known)} Write it as in {file}:{example}.")
