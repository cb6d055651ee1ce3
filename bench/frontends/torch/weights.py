"""Finds a module's weights in a checkpoint, loads them, and makes sure that inference reads no others."""

import math
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bench.core.errors import BenchError, counted, spell_shape
from bench.core.graph import Shape
from bench.core.notices import Notice, Warn
from bench.frontends import hub
from bench.frontends.torch.checkpoints import State, no_tensors, read_checkpoint, states_in
from bench.frontends.torch.network import Network

# What torch.compile, DataParallel and Lightning put into names. A real child may have such a name too, so
# as few are overlooked as will do.
_WRAPPERS = ("_orig_mod", "module", "model")
_LIGHTNING = "pytorch-lightning_version"
_TOP = "top"  # the key of the tensors that are under no other
_MAX_PREFIX_PARTS = 8
_MAX_PREFIXES = 32
_RIVAL_SHARE = 0.9  # an average of the weights may lack the buffers
_LISTED = 8
_REMEDY = "Give the weights of this very network."
# What a training wrapper keeps beside its network, and the small tensors there that may change its answers.
_FOR_TRAINING = re.compile(r"(?i)(.*_)?(loss(es)?|criteri(on|a)|metrics?|(class|pos)_weights?)(_.*|fn|\d+)?")
_FOR_INFERENCE = re.compile(r"(?i)mean|std|bias|scale|temperature")


@dataclass(frozen=True)
class Match:
    """A set of weights in a checkpoint, paired with a module's names."""

    path: Path
    table: str  # the keys that lead to the table which holds these weights
    key: str  # those keys and the prefix of the names, as in "state_dict.model"
    state: State  # under the module's names, where it has them
    paired: Collection[str]  # the names that the module has
    renamed: int  # how many of those differ from the stored names by a wrapper
    beside: State  # what the same table holds outside the prefix
    versions: Mapping[str, Any]  # PyTorch's record of the version of each submodule that was saved
    passed_over: Sequence[str] = ()  # the keys of other weights that would also fit


def find_weights(path: Path, wanted: Mapping[str, Any], preferred: Sequence[str] = ()) -> Match:
    """Returns the weights in FILE or FILE:KEY that fit the state `wanted`.

    Where several fit, `preferred` has the keys that the module's own library would take, in its order.
    """
    file, key = hub.file_and_key(path)
    checkpoint = read_checkpoint(file)
    states = dict(states_in(checkpoint, (), set()))
    if not states:
        raise no_tensors(file)
    matches = [match for where, state in states.items() for match in _matches(file, where, state, wanted)]
    if key:
        matches = _under(key, matches, file)
    rivals = _rivals(matches, wanted)
    # Lightning loads "state_dict", where it puts the average if it has kept one.
    usual = ("state_dict",) if _LIGHTNING in checkpoint else preferred
    groups = ([one for one in rivals if one.table == word] for word in usual)
    chosen, *others = next((group for group in groups if group), rivals)
    if others:
        raise BenchError(
            f"{file}: it holds several sets of weights that fit: {', '.join(one.key for one in rivals)}. "
            f"Name the one to use, as in --weights {file}:{others[-1].key}"
        )
    return replace(chosen, passed_over=[one.key for one in rivals if one is not chosen])


def _matches(path: Path, where: str, state: State, wanted: Mapping[str, Any]) -> Iterator[Match]:
    """Yields the table as it is, and its part behind each prefix that many of the module's names follow."""
    bare = {_without(name, _WRAPPERS) for name in wanted}
    counts = Counter[str]()
    for name in state:
        parts = name.split(".", _MAX_PREFIX_PARTS)
        for depth in range(1, len(parts)):
            if _without(".".join(parts[depth:]), _WRAPPERS) in bare:
                counts[".".join(parts[:depth]) + "."] += 1
    most = max(counts.values(), default=0)
    common = [prefix for prefix, count in counts.most_common(_MAX_PREFIXES) if 2 * count >= most]
    versions = getattr(state, "_metadata", {})
    for prefix in ("", *common):
        inside = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
        pairings = (_paired(inside, wanted, _WRAPPERS[:count]) for count in range(len(_WRAPPERS) + 1))
        names = max(pairings, key=len)
        yield Match(
            path=path,
            table=where,
            key=".".join(part for part in (where, prefix[:-1]) if part) or _TOP,
            state={names.get(name, name): value for name, value in inside.items()},
            paired=set(names.values()),
            renamed=sum(name != own for name, own in names.items()),
            beside={name: value for name, value in state.items() if not name.startswith(prefix)},
            versions={
                f"{name}.".removeprefix(prefix)[:-1]: notes
                for name, notes in versions.items()
                if f"{name}.".startswith(prefix)
            },
        )


def _paired(stored: Collection[str], wanted: Collection[str], wrappers: Collection[str]) -> dict[str, str]:
    """Returns the module's name for each stored name that equals it, and no other, but for the wrappers."""
    ours, theirs = _by_bare_name(wanted, wrappers), _by_bare_name(stored, wrappers)
    return {name: ours[bare] for bare, name in theirs.items() if bare in ours}


def _by_bare_name(names: Collection[str], wrappers: Collection[str]) -> dict[str, str]:
    bare = {name: _without(name, wrappers) for name in names}
    counts = Counter(bare.values())
    return {short: name for name, short in bare.items() if counts[short] == 1}


def _without(name: str, wrappers: Collection[str]) -> str:
    *modules, tensor = name.split(".")
    return ".".join([*(part for part in modules if part not in wrappers), tensor])


def _under(key: str, matches: Sequence[Match], file: Path) -> list[Match]:
    """Returns the matches that the user's key leads to, without what lies outside that key."""
    found = [replace(one, beside={}) for one in matches if one.key == key and one.paired]
    found += [one for one in matches if one.key.startswith(f"{key}.")]
    if not found:
        known = [one.key for one in matches if one.paired] or [one.key for one in matches]
        raise BenchError(
            f'{file}: it has no weights that fit under "{key}". Choose from {", ".join(known[:20])}.'
        )
    return found


def _rivals(matches: Sequence[Match], wanted: Mapping[str, Any]) -> list[Match]:
    """Returns the best match, and then each that fits about as well and has other values."""

    def size(match: Match) -> int:
        pairs = ((match.state[name], wanted[name]) for name in match.paired)
        return sum(stored.numel() for stored, own in pairs if _has_shape_of(stored, own))

    def merit(match: Match) -> tuple[int, ...]:
        return size(match), len(match.paired), -match.renamed, len(match.state)

    ranked = sorted(matches, key=merit, reverse=True)
    rivals, least = ranked[:1], max(1, _RIVAL_SHARE * size(ranked[0]))
    for match in ranked[1:]:
        if size(match) >= least and all(_differ(match, other) for other in rivals):
            rivals.append(match)
    return rivals


def _has_shape_of(stored: object, own: object) -> bool:
    if not (isinstance(stored, Tensor) and isinstance(own, Tensor)):
        return False
    return is_lazy(own) or stored.shape == own.shape


def _differ(first: Match, second: Match) -> bool:
    pairs = ((first.state[name], second.state[name]) for name in first.paired if name in second.paired)
    return any(
        one is not other and not torch.equal(one, other)
        for one, other in pairs
        if isinstance(one, Tensor) and isinstance(other, Tensor)
    )


@dataclass(frozen=True)
class _Loaded:
    path: Path
    missing: Mapping[str, Tensor]
    warning: Notice | None


_loaded = WeakKeyDictionary[nn.Module, _Loaded]()


def load_weights(module: nn.Module, path: Path) -> None:
    found = find_weights(path, module.state_dict())
    fill(module, found.state, found)


def fill(module: nn.Module, state: State, found: Match, spare: Collection[str] = ()) -> None:
    """Loads `state`, which is what was found, or a library's translation of it. It may also hold `spare`."""
    wanted = module.state_dict()
    reshaped = {
        name: (value.shape, wanted[name].shape)
        for name, value in state.items()
        if isinstance(value, Tensor) and isinstance(wanted.get(name), Tensor)
        if not _has_shape_of(value, wanted[name])
    }
    fitting = OrderedDict((name, value) for name, value in state.items() if name not in reshaped)
    # A module converts the tensors of its older versions. Those under its own names are of this version.
    own_versions = getattr(wanted, "_metadata", {}) if wanted.keys() <= state.keys() else {}
    vars(fitting)["_metadata"] = {
        name: {"version": notes.get("version")} for name, notes in {**own_versions, **found.versions}.items()
    }
    report = module.load_state_dict(fitting, strict=False)
    tensors = {name: value for name, value in module.state_dict().items() if isinstance(value, Tensor)}
    absent = set(report.missing_keys)
    filled = {tensor.data_ptr() for name, tensor in tensors.items() if name not in absent}
    missing = [  # tied weights are stored once
        name for name, tensor in tensors.items() if tensor.data_ptr() not in filled and name not in reshaped
    ]
    unexpected = [name for name in report.unexpected_keys if name not in spare]
    unused = [name for name in unexpected if _is_a_weight(name, state.get(name))]
    require_match(found, missing, unused + _weights_beside(found), reshaped)
    note_loaded(module, found, missing)


def _is_a_weight(name: str, value: object) -> bool:
    is_for_training = any(map(_FOR_TRAINING.fullmatch, name.split(".")))
    return isinstance(value, Tensor) and value.is_floating_point() and not is_for_training


def _weights_beside(found: Match) -> list[str]:
    """Returns the tensors outside the network's prefix that may be a part of it, such as a new head."""
    weights = {name: value for name, value in found.beside.items() if _is_a_weight(name, value)}
    return [name for name, value in weights.items() if value.ndim > 1 or _FOR_INFERENCE.search(name)]


def require_match(
    found: Match,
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
    message = f"{found.path}: it does not fit."
    if missing:
        message += f" It lacks {_listed(missing)}."
    if unused:
        message += f" The module has no place for {_listed(unused)}."
    if shapes:
        message += f" The shape differs for {counted(len(shapes), 'tensor')}: {_first(shapes, '; ')}."
    message += f" {_REMEDY}"
    if found.beside.keys() & set(unused):
        message += f" To use only its part of the file, give --weights {found.path}:{found.key}"
    raise BenchError(message)


def _listed(names: Sequence[str]) -> str:
    quoted = [f'"{name}"' for name in names]
    return f"{counted(len(names), 'tensor')}: {_first(quoted, ', ')}"


def _first(words: Sequence[str], separator: str) -> str:
    rest = f" and {len(words) - _LISTED:,} more" if len(words) > _LISTED else ""
    return separator.join(words[:_LISTED]) + rest


def note_loaded(module: nn.Module, found: Match, missing: Iterable[str]) -> None:
    """Keeps the tensors that the file lacks for `require_unread`, and blanks their random values."""
    state = module.state_dict()
    tensors = {name: state[name] for name in missing if name in state}
    for tensor in tensors.values():
        tensor.fill_(math.nan if tensor.is_floating_point() else 0)
    warning = None
    if found.passed_over:
        warning = Warn.SEVERAL_SETS_OF_WEIGHTS(key=found.key, other=found.passed_over[0])
    _loaded[module] = _Loaded(found.path, tensors, warning)


def loading_warnings(module: nn.Module) -> list[Notice]:
    return [loaded.warning for loaded in _loads_in(module) if loaded.warning]


def _loads_in(module: nn.Module) -> list[_Loaded]:
    return [_loaded[part] for part in module.modules() if part in _loaded]


def require_unread(network: Network, shapes: Mapping[str, Shape]) -> None:
    """Refuses a module if inference reads a tensor that its file lacks. Only training uses the others."""
    loads = [loaded for loaded in _loads_in(network.module) if loaded.missing]
    if not loads:
        return
    reads = _Reads()
    try:
        with reads:
            network.run(shapes)
    finally:  # a missing tensor may be why it failed
        for loaded in loads:
            needed = [name for name, own in loaded.missing.items() if _storage_of(own) in reads.storages]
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
