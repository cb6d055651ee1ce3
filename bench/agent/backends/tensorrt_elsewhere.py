"""Finds out how to call a TensorRT engine that was built elsewhere, or why it does not load."""

import re
from typing import Any, Dict, List, Sequence

import numpy as np

from ..engine_files import other_kind_of_file, require_shapes, spell_shape, spell_shapes
from ..errors import Failure
from ..wire import Fields
from .tensorrt_calls import Calls, ImplicitBatch, SizeRange
from .tensorrt_layouts import LINEAR

Profile = Dict[str, SizeRange]  # by the name of each input
_MISSING_PLUGIN = r"(?i)(could not|cannot) find plugin|PluginCreator not found|Plugin not found"


def calls_for(calls: Calls, engine: Any, shapes: Fields, output_shapes: Fields) -> Calls:
    """Returns the calls that run this engine on inputs of `shapes`."""
    # Implicit batches went with `execute_async`, in TensorRT 10.
    if hasattr(calls.trt.IExecutionContext, "execute_async") and engine.has_implicit_batch_dimension:
        batch = next((shape[0] for shape in shapes.values() if shape), 1)
        if batch > engine.max_batch_size:
            raise Failure(
                f"the engine was built for a batch of at most {engine.max_batch_size}, and this one is "
                f"{batch}. Lower --batch."
            )
        return ImplicitBatch(calls.trt, batch, dict(output_shapes, **shapes))
    count = engine.num_optimization_profiles
    if count <= 1:
        return calls
    choices = [type(calls)(calls.trt, profile, count) for profile in range(count)]
    return choices[_best_profile([choice.size_ranges(engine) for choice in choices], shapes)]


def how_it_is_called(calls: Calls, engine: Any) -> Dict[str, str]:
    """Returns whatever a user's program must do for this engine beyond the usual."""
    layouts = sorted({port.layout for port in calls.ports(engine)} - {LINEAR})
    found = {
        "implicit_batch": "on" if isinstance(calls, ImplicitBatch) else "",
        "profile": str(calls.profile) if calls.profiles > 1 else "",
        "layouts": ",".join(layouts),
    }
    return {key: value for key, value in found.items() if value}


def _best_profile(profiles: List[Profile], shapes: Fields) -> int:
    """Returns the profile that holds these shapes, and was tuned for the nearest size."""
    require_shapes({name: _shape_across(profiles, name) for name in profiles[0]}, shapes)

    def holds(index: int) -> bool:
        return all(sizes.holds(shapes[name]) for name, sizes in profiles[index].items())

    def distance(index: int) -> int:
        gaps = [np.prod(sizes.best) - np.prod(shapes[name]) for name, sizes in profiles[index].items()]
        return int(np.abs(gaps).sum())

    holding = [index for index in range(len(profiles)) if holds(index)]
    if not holding:
        wanted = spell_shapes({name: shapes[name] for name in profiles[0]})
        raise Failure(
            f"none of the engine's profiles takes {wanted}. Give a --batch or --input-shape within one: "
            f"{'; '.join(map(_spell_profile, profiles))}."
        )
    return min(holding, key=distance)


def _shape_across(profiles: List[Profile], name: str) -> Sequence[int]:
    """Returns an input's shape, with -1 for each size that is not the same throughout."""
    limits = [shape for profile in profiles for shape in (profile[name].least, profile[name].most)]
    return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*limits)]


def _spell_profile(profile: Profile) -> str:
    return ", ".join(f"{spell_shape(sizes.least)} to {spell_shape(sizes.most)}" for sizes in profile.values())


def why_not_loaded(plan: bytes, errors: Sequence[str], platform: str) -> str:
    """Returns the likely cause and its remedy, from the file's start and from what TensorRT logged."""
    if re.search(_MISSING_PLUGIN, " ".join(errors)):
        return "It needs a plugin that this TensorRT lacks. Load that with --option plugins=FILE.so."
    if plan[1:4].lower() != b"trt":  # every release's engines start with "ptrt", "ftrt" or the like
        return other_kind_of_file(plan) or "The file does not start as a TensorRT engine does. Copy it again."
    return (
        "An engine runs only on the TensorRT release and the kind of GPU that built it, and this is "
        f"{platform}. If those match, the file is damaged."
    )
