"""Steps that every kind of item may need: reading arrays, filling in inputs and dividing the outputs."""

import io
from typing import Any, Dict, List, Optional, Sequence

import numpy as np

Array = Any  # numpy 1.13 has no types


class Unreadable(Exception):
    """One item cannot be used. The message says why."""

    row: Optional[int] = None  # its place in the batch, if that is known


def read_arrays(content: bytes, name: str = "") -> Dict[str, Array]:
    """Reads the arrays of an .npz file, or the one of an .npy file, which gets this name."""
    try:
        found = np.load(io.BytesIO(content), allow_pickle=False)
        return {name: found} if isinstance(found, np.ndarray) else dict(found)
    except Exception:  # numpy and zipfile raise many types
        raise Unreadable("not an array of numbers") from None


def as_inputs(arrays: Dict[str, Array], inputs: Dict[str, Any]) -> Dict[str, Array]:
    """Gives one item's arrays the `shape` and `dtype` that each of the inputs has, without the batch."""
    fitted = {}
    for name, wanted in inputs.items():
        if name not in arrays:
            raise Unreadable(f'it has no array called "{name}"')
        found, shape = arrays[name], tuple(wanted["shape"])
        if [side for side in found.shape if side != 1] != [side for side in shape if side != 1]:
            raise Unreadable(f'its shape is {found.shape}, and the input "{name}" takes {shape}')
        fitted[name] = np.asarray(found, wanted["dtype"]).reshape(shape)
    return fitted


def stack_inputs(items: List[Dict[str, Array]]) -> Dict[str, Array]:
    return {name: np.stack([item[name] for item in items]) for name in items[0]}


def move_batch_axes(inputs: Dict[str, Array], axes: Dict[str, int]) -> Dict[str, Array]:
    return {
        name: np.ascontiguousarray(np.moveaxis(rows, 0, axes.get(name, 0))) for name, rows in inputs.items()
    }


def add_constants(
    inputs: Dict[str, Array], notes: List[Any], constants: Dict[str, Array], axes: Dict[str, int]
) -> Dict[str, Array]:
    """Adds the inputs that do not depend on the item. Those with a batch axis in `axes` are repeated."""
    for name, values in constants.items():
        inputs[name] = values.take(range(len(notes)), axes[name], mode="wrap") if name in axes else values
    return inputs


def split_outputs(
    outputs: Dict[str, Array], notes: List[Any], names: Sequence[str]
) -> List[Dict[str, Array]]:
    """Returns each item's row of these outputs."""
    return [{name: outputs[name][row] for name in names} for row in range(len(notes))]
