"""Finds a module's weights among all that a checkpoint holds, whatever wrappers they were saved through."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from bench.core.errors import BenchError
from bench.frontends import hub
from bench.frontends.torch.checkpoints import State, read_checkpoint, states_in

# What torch.compile, DataParallel and Lightning put into names. A real child may have such a name too, so
# as few are overlooked as will do.
_WRAPPERS = ("_orig_mod", "module", "model")
_LIGHTNING = "pytorch-lightning_version"
_TOP = "top"  # the key of the tensors that are under no other
_MAX_PREFIX_PARTS = 8
_MAX_PREFIXES = 32
_RIVAL_SHARE = 0.9  # an average of the weights may lack the buffers


@dataclass(frozen=True)
class Match:
    table: str  # the keys that lead to the table which holds these weights
    key: str  # those keys and the prefix of the names, as in "state_dict.model"
    state: State  # under the module's names, where it has them
    paired: Collection[str]  # the names that the module has
    renamed: int  # how many of those differ from the stored names by a wrapper
    beside: State  # what the same table holds outside the prefix
    versions: Mapping[str, Any]  # PyTorch's record of the version of each submodule that was saved


@dataclass(frozen=True)
class Found:
    path: Path
    match: Match
    passed_over: Sequence[str] = ()  # the keys of other weights that would also fit


def find_weights(path: Path, wanted: Mapping[str, Any], preferred: Sequence[str] = ()) -> Found:
    """Returns the weights in FILE or FILE:KEY that fit the state `wanted`.

    Where several fit, `preferred` has the keys that the module's own library would take, in its order.
    """
    file, key = hub.file_and_key(path)
    checkpoint = read_checkpoint(file)
    if not (states := states_in(checkpoint)):
        raise BenchError(
            f"{file}: it holds no tensors by name. Save it with torch.save(module.state_dict(), FILE)."
        )
    matches = [match for where, state in states.items() for match in _matches(where, state, wanted)]
    if key:
        matches = _under(key, matches, file)
    rivals = _rivals(matches, wanted)
    # Lightning loads "state_dict", where it puts the average if it has kept one.
    usual = ("state_dict",) if _LIGHTNING in checkpoint else preferred
    groups = ([one for one in rivals if one.table == word] for word in usual)
    chosen, *others = next(filter(None, groups), rivals)
    if others:
        raise BenchError(
            f"{file}: it holds several sets of weights that fit: {', '.join(one.key for one in rivals)}. "
            f"Name the one to use, as in --weights {file}:{others[-1].key}"
        )
    return Found(file, chosen, [one.key for one in rivals if one is not chosen])


def _matches(where: str, state: State, wanted: Mapping[str, Any]) -> Iterator[Match]:
    """Yields the table as it is, and its part behind each prefix that many of the module's names follow."""
    bare = {_without(name, _WRAPPERS) for name in wanted}
    counts = Counter[str]()
    for name in state:
        parts = name.split(".", _MAX_PREFIX_PARTS)
        for depth in range(1, len(parts)):
            if _without(".".join(parts[depth:]), _WRAPPERS) in bare:
                counts[".".join(parts[:depth]) + "."] += 1
    common = [
        prefix for prefix, count in counts.most_common(_MAX_PREFIXES) if 2 * count >= max(counts.values())
    ]
    versions = getattr(state, "_metadata", {})
    for prefix in ("", *common):
        inside = {
            name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)
        }
        pairings = (_paired(inside, wanted, _WRAPPERS[:count]) for count in range(len(_WRAPPERS) + 1))
        names = max(pairings, key=len)
        yield Match(
            table=where,
            key=".".join(filter(None, (where, prefix[:-1]))) or _TOP,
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
    found = [one for one in matches if one.key == key and one.paired]
    found = [replace(one, beside={}) for one in found] + [
        one for one in matches if one.key.startswith(f"{key}.")
    ]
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
        return sum(stored.numel() for stored, own in pairs if has_shape_of(stored, own))

    def merit(match: Match) -> tuple[int, ...]:
        return size(match), len(match.paired), -match.renamed, len(match.state)

    ranked = sorted(matches, key=merit, reverse=True)
    rivals, least = ranked[:1], max(1, _RIVAL_SHARE * size(ranked[0]))
    for match in ranked[1:]:
        if size(match) >= least and all(_differ(match, other) for other in rivals):
            rivals.append(match)
    return rivals


def has_shape_of(stored: object, own: object) -> bool:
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
