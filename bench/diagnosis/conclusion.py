"""Writes the conclusion of a diagnosis, which says what was found and what to do about it."""

import shlex
from collections.abc import Sequence

from bench.diagnosis.search import HALF_MAX, Fusion, peak
from bench.results.diagnosis import Blob

_NAMED = 8


def _listed(layers: Sequence[str]) -> str:
    more = f" and {len(layers) - _NAMED} more" if len(layers) > _NAMED else ""
    return ", ".join(f'"{layer}"' for layer in layers[:_NAMED]) + more


def of_overflow(blobs: Sequence[Blob], layers: Sequence[str]) -> str:
    flags = " ".join(f"--keep-fp32 {shlex.quote(layer)}" for layer in layers)
    return (
        f'fp16 overflows at layer "{blobs[0].layer}" ({blobs[0].type}): "{blobs[0].blob}" reaches '
        f"{peak(blobs[0].reference_range):.3g}, and fp16 ends at {HALF_MAX:,.0f}.\n"
        f"To fix it, add to `bench run`: {flags}"
    )


def of_first(first: Blob, blobs: Sequence[Blob], precision: str) -> str:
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
        layer = shlex.quote(first.layer)
        text += f"\nIf fp32 passes, try --keep-fp32 {layer}" + (
            "." if first.state == "local" else ", and those before it."
        )
    return text


def of_fusion(fusion: Fusion | None, problem: str) -> str:
    hidden = (
        f"The engine is wrong ({problem}), but not with every tensor as an output, which undoes fusions.\n"
    )
    if not fusion:
        return hidden + (
            "No new engine has the fault, so it lies in that one build. Keep it for a bug report, then run "
            "`bench cache prune --all`."
        )
    return hidden + (
        f'Cut short, the net first goes wrong at "{fusion.layers[-1]}". The fewest layers that fail together '
        f"are {_listed(fusion.layers)}: {fusion.problem}."
    )


def of_success(blobs: Sequence[Blob]) -> str:
    compared = [blob for blob in blobs if blob.state != "unmatched"]
    if strays := [blob.layer for blob in compared if blob.state != "ok"]:
        return f"The outputs are within the tolerance. These layers exceed it: {_listed(strays)}."
    worst = max(compared, key=lambda blob: blob.error or 0)
    return (
        f'All {len(compared)} blobs match. The largest error is {worst.error or 0:.2g}, at "{worst.layer}".'
    )
