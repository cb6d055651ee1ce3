"""Draws the conclusion of a diagnosis, which says what was found and what to do about it."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from bench.core.graph import Graph
from bench.diagnosis.search import HALF_MAX, FaultSearch, peak
from bench.results.diagnosis import Blob, Diagnosis

_NAMED = 8


def conclude(blank: Diagnosis, search: FaultSearch, problem: str | None) -> tuple[Diagnosis, Graph | None]:
    """Runs the search, and returns the finished diagnosis with the smallest network that shows any fault.

    `problem` says why the engine that `bench run` builds fails its check, if it does.
    """
    blobs = search.compare()
    failed = replace(blank, verdict="fail", blobs=blobs)
    compared = [blob for blob in blobs if blob.state != "unmatched"]
    wrong = [blob for blob in compared if blob.state != "ok" and not blob.is_folded]
    overflows = [blob for blob in wrong if blob.state == "overflow"]
    # An error that grows and then fades in later layers is not a fault, unless the outputs fail too.
    faults = wrong if problem or blank.against else overflows
    if faults:
        # Blame the first blob that is wrong by itself, rather than an earlier one that only inherits error.
        first = next((blob for blob in faults if blob.state != "inherited"), faults[0])
        texts = [] if first.state == "overflow" else [_of_first(first, blobs, blank.precision)]
        texts += [_of_overflow(overflows[0], search.to_keep(overflows))] if overflows else []
        layers = list(dict.fromkeys(blob.layer for blob in overflows))
        found = replace(failed, first_wrong=first.layer, conclusion="\n".join(texts), overflows=layers)
        return found, search.smallest_net(first)
    if problem:
        return _bisected(failed, search, problem)
    last = compared[-1]
    if last.reference_range is None and last.shape and 0 not in last.shape:
        first = next(blob for blob in compared if blob.reference_range is None)
        return replace(failed, first_wrong=first.layer, conclusion=_of_first(first, blobs, "")), None
    if last.reference_range == (0, 0):
        dead = next(blob for blob in blobs if blob.reference_range == (0, 0))
        text = f'Both sides match, but end in all zeros, first at "{dead.layer}". Check its weights.'
        return replace(blank, verdict="vacuous", conclusion=text, blobs=blobs), None
    return replace(blank, conclusion=_of_success(compared), blobs=blobs), None


def _listed(layers: Sequence[str]) -> str:
    more = f" and {len(layers) - _NAMED} more" if len(layers) > _NAMED else ""
    return ", ".join(f'"{layer}"' for layer in layers[:_NAMED]) + more


def _of_overflow(first: Blob, layers: Sequence[str]) -> str:
    flags = " ".join(f"--keep-fp32 {shlex.quote(layer)}" for layer in layers)
    return (
        f'fp16 overflows at layer "{first.layer}" ({first.type}): "{first.blob}" reaches '
        f"{peak(first.reference_range):.3g}, and fp16 ends at {HALF_MAX:,.0f}.\n"
        f"To fix it, add to `bench run`: {flags}"
    )


def _of_first(first: Blob, blobs: Sequence[Blob], precision: str) -> str:
    if first.reference_range is None or first.cause == "reference":
        return (
            f'The reference itself has NaN or infinity from "{first.layer}" on. Check its weights and input.'
        )
    text = f'The first layer to go wrong is "{first.layer}" ({first.type}): {first.problem}.\n'
    text += {
        "local": "The error starts in this layer, which is also wrong when given the reference's input.",
        "inherited": "It is right on the reference's input, so error builds up over the layers before it.",
    }.get(first.state, "It is right when run alone, and wrong only inside the net.")
    if others := [blob.layer for blob in blobs if blob.state == "local" and blob is not first]:
        text += f" Also wrong by themselves: {_listed(others)}."
    elif inherited := sum(blob.state == "inherited" and blob is not first for blob in blobs):
        text += f" {inherited} later blob{' only inherits' if inherited == 1 else 's only inherit'} it."
    if precision != "fp32":
        ending = "." if first.state == "local" else ", and those before it."
        text += f"\nIf fp32 passes, try --keep-fp32 {shlex.quote(first.layer)}{ending}"
    return text


def _bisected(failed: Diagnosis, search: FaultSearch, problem: str) -> tuple[Diagnosis, Graph | None]:
    text = f"The engine is wrong ({problem}), but not with every tensor as an output, which undoes fusions.\n"
    if not (fusion := search.bisect()):
        text += (
            "No new engine has the fault, so it lies in that one build. Keep it for a bug report, then run "
            "`bench cache prune --all`."
        )
        return replace(failed, conclusion=text), None
    text += (
        f'Cut short, the net first goes wrong at "{fusion.layers[-1]}". The fewest layers that fail together '
        f"are {_listed(fusion.layers)}: {fusion.problem}."
    )
    return replace(failed, conclusion=text, first_wrong=fusion.layers[-1], fused=fusion.layers), fusion.net


def _of_success(compared: Sequence[Blob]) -> str:
    if strays := [blob.layer for blob in compared if blob.state != "ok"]:
        return f"The outputs are within the tolerance. These layers exceed it: {_listed(strays)}."
    worst = max(compared, key=lambda blob: blob.error or 0)
    return (
        f'All {len(compared)} blobs match. The largest error is {worst.error or 0:.2g}, at "{worst.layer}".'
    )
