"""Reads the tensors in a .safetensors file or a checkpoint of `torch.save`, and runs none of its code."""

import pickle
import re
import tarfile
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.torch_version import TorchVersion

from bench.core.errors import BenchError
from bench.core.files import require_file
from bench.frontends import hub
from bench.frontends.onnx.reading import MAX_WEIGHT_BYTES
from bench.frontends.wrong_files import refuse_wrong_file

State = dict[str, Any]  # tensors by name, and any extra state that a module keeps
# Earlier releases let a crafted file run code even with weights_only (CVE-2025-32434 and CVE-2026-24747).
SAFE_RELEASE = "2.10"
_MAX_DEPTH = 3
_RESAVE = "If you trust it, load it yourself, and give the file from torch.save(module.state_dict(), FILE)"


class _Skipped:
    """Takes the place of a setting or a score, so that its own class is neither imported nor called."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Table:
    """Takes the place of a subclass of dict, since the loader fills only a few types."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


# What training scripts save beside the weights, by module.
_SETTINGS = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "builtins": "bytes dict float frozenset int list object range slice str tuple",
    "collections": "deque",
    "datetime": "date datetime timedelta timezone",
    "pathlib": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "pathlib._local": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
    "typing": "Any",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "_reconstruct scalar",
    "numpy._core.multiarray": "_reconstruct scalar",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode PathNode StringNode",
    "torch.torch_version": "TorchVersion",
}
_TABLES = {
    "collections": "defaultdict",
    "easydict": "EasyDict",
    "lightning.fabric.utilities.data": "AttributeDict",
    "lightning.pytorch.utilities.parsing": "AttributeDict",
    "lightning_fabric.utilities.data": "AttributeDict",
    "pytorch_lightning.utilities.parsing": "AttributeDict",
    "yacs.config": "CfgNode",
}
_STAND_INS: list[Any] = [
    (stand_in, f"{module}.{name}")
    for stand_in, modules in ((_Skipped, _SETTINGS), (_Table, _TABLES))
    for module, names in modules.items()
    for name in names.split()
]


def read_checkpoint(path: Path) -> Mapping[Any, Any]:
    """Returns what a file holds. The index of a sharded model gives the tensors of all its shards."""
    shards = hub.shards_of(path)
    if not shards:
        return _read_file(path)
    return {key: value for name in shards for key, value in _read_file(path.parent / name).items()}


def states_in(table: Mapping[Any, Any], keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, State]]:
    """Yields each table of named tensors, with the keys that lead to it. The file's own table has none."""
    seen.add(id(table))  # a pickle can refer to one table any number of times
    named = {key: value for key, value in table.items() if isinstance(key, str)}
    if any(isinstance(value, Tensor) for value in named.values()):
        yield ".".join(keys), table if len(named) == len(table) and isinstance(table, dict) else named
    for key, value in named.items():
        if isinstance(value, Mapping) and len(keys) < _MAX_DEPTH and id(value) not in seen:
            yield from states_in(value, (*keys, key), seen)


def require_safe_loader(path: Path) -> None:
    if TorchVersion(torch.__version__) < SAFE_RELEASE:
        raise BenchError(
            f"{path}: PyTorch {torch.__version__} lets a crafted checkpoint run code. "
            f"Run: pip install --upgrade 'torch>={SAFE_RELEASE}', or give a .safetensors file."
        )


def _read_file(path: Path) -> Mapping[Any, Any]:
    require_file(path, "weights file", MAX_WEIGHT_BYTES)
    refuse_wrong_file(path, "checkpoint")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"  # its JSON follows an 8-byte length
    try:
        content = load_file(path) if is_safetensors else _unpickled(path)
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from None
    if not isinstance(content, Mapping):
        raise no_tensors(path)
    return content


def _unpickled(path: Path) -> object:
    require_safe_loader(path)
    try:
        with (
            path.open("rb") as file,
            torch.serialization.safe_globals(_STAND_INS),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise BenchError(
                f"{path}: it needs the code of {needed[1][:100]} to load, and a checkpoint's code is never "
                f"run. {_RESAVE}, or export the module to ONNX."
            ) from None
        raise BenchError(
            f"{path}: PyTorch's safe loader cannot read it, so it is damaged or is not from torch.save with "
            f"the usual pickle protocol. {_RESAVE}."
        ) from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        if _is_for_the_unsafe_loader(path):
            raise BenchError(
                f"{path}: it is TorchScript or in PyTorch's old tar format, and loading either can run code. "
                f"{_RESAVE}."
            ) from None
        raise _damaged(path, error) from None


def _is_for_the_unsafe_loader(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return tarfile.is_tarfile(path)


def no_tensors(path: Path) -> BenchError:
    remedy = "Save it with torch.save(module.state_dict(), FILE)."
    return BenchError(f"{path}: it holds no tensors by name. {remedy}")


def _damaged(path: Path, error: Exception) -> BenchError:
    cause = str(error).partition(". ")[0][:200] or type(error).__name__
    return BenchError(f"{path}: it is truncated or corrupt ({cause}). Save or download it again.")
