"""Loads a checkpoint's weights into a module, and makes sure that inference reads no other values."""

import math
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bench.core.errors import BenchError, counted, spell_shape
from bench.frontends.torch.checkpoints import State
from bench.frontends.torch.matching import Found, find_weights, has_shape_of

_LISTED = 8
_REMEDY = "Give the weights of this very network."
# What a training wrapper keeps beside its network, and the small tensors there that may change its answers.
_FOR_TRAINING = re.compile(r"(?i)(.*_)?(loss(es)?|criteri(on|a)|metrics?|(class|pos)_weights?)(_.*|fn|\d+)?")
_FOR_INFERENCE = re.compile(r"(?i)mean|std|bias|scale|temperature")


@dataclass(frozen=True)
class _Loaded:
    path: Path
    missing: Mapping[str, Tensor]
    warning: str | None


_loaded = WeakKeyDictionary[nn.Module, _Loaded]()


def load_weights(module: nn.Module, path: Path) -> None:
    found = find_weights(path, module.state_dict())
    fill(module, found.match.state, found)


def fill(module: nn.Module, state: State, found: Found, spare: Collection[str] = ()) -> None:
    """Loads `state`, which is what was found, or a library's translation of it. It may also hold `spare`."""
    wanted = module.state_dict()
    reshaped = {
        name: (value.shape, wanted[name].shape)
        for name, value in state.items()
        if isinstance(value, Tensor) and isinstance(wanted.get(name), Tensor)
        if not has_shape_of(value, wanted[name])
    }
    fitting = OrderedDict((name, value) for name, value in state.items() if name not in reshaped)
    # A module converts the tensors of its older versions. Those under its own names are of this version.
    own_versions = getattr(wanted, "_metadata", {}) if wanted.keys() <= state.keys() else {}
    vars(fitting)["_metadata"] = {
        name: {"version": notes.get("version")}
        for name, notes in {**own_versions, **found.match.versions}.items()
    }
    report = module.load_state_dict(fitting, strict=False)
    tensors = {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
    absent = set(report.missing_keys)
    filled = {tensor.data_ptr() for name, tensor in tensors.items() if name not in absent}
    missing = [  # tied weights are stored once
        name for name, tensor in tensors.items() if tensor.data_ptr() not in filled and name not in reshaped
    ]
    unused = [
        name for name in report.unexpected_keys if name not in spare and _is_a_weight(name, state.get(name))
    ]
    require_match(found, missing, unused + _weights_beside(found), reshaped)
    note_loaded(module, found, missing)


def _is_a_weight(name: str, value: object) -> bool:
    is_for_training = any(map(_FOR_TRAINING.fullmatch, name.split(".")))
    return isinstance(value, Tensor) and value.is_floating_point() and not is_for_training


def _weights_beside(found: Found) -> list[str]:
    """Returns the tensors outside the network's prefix that may be a part of it, such as a new head."""
    return [
        name
        for name, value in found.match.beside.items()
        if _is_a_weight(name, value) and (value.ndim > 1 or _FOR_INFERENCE.search(name))
    ]


def require_match(
    found: Found,
    missing: Sequence[str],
    unused: Sequence[str],
    reshaped: Mapping[str, tuple[Sequence[int], Sequence[int]]],
) -> None:
    """Lists all that differs. Missing tensors alone are left to `require_unread`."""
    if not (unused or reshaped):
        return
    shapes = [
        f'"{name}" is {spell_shape(stored)}, but the module needs {spell_shape(own)}'
        for name, (stored, own) in reshaped.items()
    ]
    problems = [
        f"It lacks {_listed(missing)}." if missing else "",
        f"The module has no place for {_listed(unused)}." if unused else "",
        f"The shape differs for {counted(len(shapes), 'tensor')}: {_first(shapes, '; ')}." if shapes else "",
    ]
    remedy = _REMEDY
    if found.match.beside.keys() & set(unused):
        remedy += f" To use only its part of the file, give --weights {found.path}:{found.match.key}"
    raise BenchError(f"{found.path}: it does not fit. {' '.join(filter(None, problems))} {remedy}")


def _listed(names: Sequence[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    return f"{counted(len(names), 'tensor')}: {_first(quoted, ', ')}"


def _first(words: Sequence[str], separator: str) -> str:
    rest = f" and {len(words) - _LISTED:,} more" if len(words) > _LISTED else ""
    return separator.join(words[:_LISTED]) + rest


def note_loaded(module: nn.Module, found: Found, missing: Iterable[str]) -> None:
    """Keeps the tensors that the file lacks for `require_unread`, and blanks their random values."""
    state = module.state_dict()
    tensors = {name: state[name] for name in missing if name in state}
    for tensor in tensors.values():
        tensor.fill_(math.nan if tensor.is_floating_point() else 0)
    warning = None
    if found.passed_over:
        warning = (
            f'The checkpoint holds several sets of weights, and "{found.match.key}" was taken, as its '
            f"library does. For another, give --weights FILE:{found.passed_over[0]}."
        )
    _loaded[module] = _Loaded(found.path, tensors, warning)


def loading_warnings(module: nn.Module) -> list[str]:
    return [loaded.warning for loaded in _loads_in(module) if loaded.warning]


def _loads_in(module: nn.Module) -> list[_Loaded]:
    return [_loaded[part] for part in module.modules() if part in _loaded]


def require_unread(module: nn.Module, infer: Callable[[], object]) -> None:
    """Refuses a module if inference reads a tensor that its file lacks. Only training uses the others."""
    if not (loads := [loaded for loaded in _loads_in(module) if loaded.missing]):
        return
    reads = _Reads()
    try:
        with reads:
            infer()
    finally:  # a missing tensor may be why it failed
        for loaded in loads:
            needed = [
                name for name, tensor in loaded.missing.items() if _storage_of(tensor) in reads.storages
            ]
            if needed:
                raise BenchError(f"{loaded.path}: it lacks {_listed(needed)}. {_REMEDY}")


class _Reads(TorchDispatchMode):
    """Notes the storage of every tensor that an operator is given."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in pytree.tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value.layout == torch.strided:
                self.storages.add(_storage_of(value))
        return func(*args, **kwargs or {})


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
