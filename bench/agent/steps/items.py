"""Steps that every kind of item may need: reading arrays, filling in inputs and dividing the outputs."""

import io
from typing import Any, Dict, List, Sequence

import numpy as np

Array = Any  # numpy 1.13 has no types


class Unreadable(Exception):
    """One item cannot be used. The message says why."""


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


def pad_arrays(
    items: List[Dict[str, Array]], name: str, dtype: str, least: Sequence[int], most: Sequence[int]
) -> Dict[str, Array]:
    """Stacks arrays whose shapes are in a range, with zeros up to the largest of them."""
    arrays = [item[name] for item in items]
    arrays = [one[0] if one.ndim > len(least) and len(one) == 1 else one for one in arrays]
    for one in arrays:
        if one.ndim != len(least) or not np.array_equal(np.clip(one.shape, least, most), one.shape):
            raise Unreadable(f"its shape is {one.shape}, outside the range of {least} to {most}")
    batch = np.zeros((len(arrays), *np.max([one.shape for one in arrays], axis=0)), dtype)
    for row, one in zip(batch, arrays):
        row[tuple(map(slice, one.shape))] = one
    return {name: batch}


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


def whole_outputs(
    outputs: Dict[str, Array], notes: List[Any], axes: Dict[str, List[int]]
) -> List[Dict[str, Array]]:
    """Returns each item's part of the outputs. `axes` has the axes of each that may be the batch's."""
    answers: List[Dict[str, Array]] = [{} for _ in notes]
    for name in (name for name in axes if name in outputs):
        values = outputs[name]
        fitting = [axis for axis in axes[name] if values.shape[axis : axis + 1] == (len(notes),)]
        if fitting:
            for answer, row in zip(answers, np.moveaxis(values, fitting[0], 0)):
                answer[name] = np.array(row)
        elif len(notes) == 1:
            answers[0][name] = np.array(values)
    return answers


def with_masks(answers: List[Dict[str, Array]], notes: List[Any], name: str) -> List[Dict[str, Array]]:
    """Adds to each answer which of its tokens are not padding."""
    return [{**own, name: note["mask"]} if "mask" in note else own for own, note in zip(answers, notes)]


def embedding_of(outputs: Dict[str, Array], note: Dict[str, Any], output: str) -> Dict[str, Array]:
    """Returns an item's vector. That is the mean over its tokens or its pixels, if each has a vector."""
    values = outputs[output].astype(np.float32)
    if values.ndim != 2:
        return {"embedding": values.reshape(len(values), -1).mean(axis=1)}
    if "mask" in note and note["mask"].shape == values.shape[:1]:
        values = values[note["mask"]]
    return {"embedding": values.sum(axis=0) / max(len(values), 1)}
