"""Matches the names of --dim to the sizes that an ONNX file leaves open."""

from collections.abc import Mapping, Sequence

from bench.core.sizes import RESOLUTION, SEQUENCE

Dims = Sequence[int | str]
Place = tuple[str, int]  # an input and one of its axes


def places_by_name(inputs: Mapping[str, Dims], batch_axes: Mapping[str, int]) -> dict[str, list[Place]]:
    """Returns the places that each name sets. The general names come first, so that the file's own win."""
    places: dict[str, list[Place]] = {SEQUENCE: [], RESOLUTION: []}
    for name, dims in inputs.items():
        unset = {
            a: dim.lower() for a, dim in enumerate(dims) if isinstance(dim, str) and a != batch_axes[name]
        }
        lengths = [axis for axis, dim in unset.items() if "seq" in dim and "past" not in dim]
        places[SEQUENCE] += ((name, axis) for axis in (unset if len(dims) == 2 else lengths))
        if len(dims) >= 4 and len(unset) == 2 and not any("seq" in dim for dim in unset.values()):
            places[RESOLUTION] += ((name, axis) for axis in unset)
        for axis, dim in unset.items():
            places.setdefault(dim, []).append((name, axis))
    return {name: found for name, found in places.items() if found and name != "?"}
