"""Hands each stage's outputs to the next stage: to a function's parameters, or to a network's inputs.

The host runs this with each network's reference, and the agent with the engines.
"""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np

from ..errors import Failure
from ..wire import Arrays, Fields
from .values import Outputs

INPUT = "input"  # stands for the pipeline's own input, among the stages' names
History = Dict[str, Any]  # the pipeline's input and the output of each stage so far, by name
Named = List[Tuple[Optional[str], Any]]


def spelt(shape: Sequence[Any]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def _giver(stage: Fields) -> str:
    return "the pipeline's input" if stage["after"] == INPUT else f'the stage "{stage["after"]}"'


def _named(value: Any) -> Named:
    """Returns a stage's outputs, each with its name if it has one. A tuple or a dict holds several."""
    if isinstance(value, dict) and value:
        return list(value.items())
    if isinstance(value, tuple) and value:
        return list(zip(getattr(value, "_fields", None) or [None] * len(value), value))
    return [(None, value)]


def arguments_for(stage: Fields, history: History) -> Tuple[List[Any], Fields]:
    """Returns the positional and the keyword arguments of a function.

    A parameter that is named `input`, or after an earlier stage or an output of the last one, gets that. The
    others get the last stage's outputs in order, and one that is then left over gets the pipeline's input.
    """
    parameters, last = stage["parameters"] + stage["keywords"], history[stage["after"]]
    outputs = [(stage["only_output"], last)] if stage["only_output"] else _named(last)
    known = dict(_named(history[INPUT])) if len(stage["inputs"]) > 1 else {}
    known.update({name: history[INPUT] for name in stage["inputs"] if not known})
    known.update(history)
    known.update(outputs)
    if len(parameters) == 1 and not stage["takes_more"]:  # whatever its name, it is for the last stage
        known = dict(outputs)
    given = {name: known[name] for name in parameters if name in known}
    free = [name for name in parameters if name not in given]
    left = [] if stage["after"] in given else [value for name, value in outputs if name not in given]
    if len(left) == len(outputs) and not free and not stage["takes_more"]:
        # Nothing would get the last stage's outputs, so a parameter has a name of the inputs by chance.
        free = [name for name in parameters if name in stage["inputs"] and name not in history][:1]
    takes_them_together = len(free) == 1 or len(outputs) > len(free) == 2
    if takes_them_together and len(left) == len(outputs) and not stage["takes_more"]:
        left = [last]
    if len(free) == len(left) + 1 and INPUT not in given:
        left.append(history[INPUT])
    if len(free) > len(left) or (free and len(free) < len(left) and not stage["takes_more"]):
        names = ", ".join(str(name or "one without a name") for name, _ in outputs)
        raise Failure(
            f"it has the parameters {', '.join(parameters)}, but {_giver(stage)} gives {len(outputs)} "
            f"({names}). Give it one parameter for each, or one for all of them. Name any other `{INPUT}`, "
            "or after an earlier stage."
        )
    given.update(zip(free, left))
    more = left[len(free) :] if stage["takes_more"] else []
    keywords = {name: given[name] for name in stage["keywords"]}
    return [given[name] for name in stage["parameters"]] + more, keywords


def feed_for(stage: Fields, history: History) -> Tuple[Arrays, int]:
    """Returns a network's inputs and their number of rows, which need not be its batch size."""
    ports, given = stage["ports"], _named(history[stage["after"]])
    names = [port["name"] for port in ports]
    by_name = dict(given)
    if all(name in by_name for name in names):
        values = [by_name[name] for name in names]
    elif len(given) == len(names) and not any(name in by_name for name in names):
        values = [value for _, value in given]
    else:
        theirs = ", ".join(str(name or "one without a name") for name, _ in given)
        raise Failure(
            f"it takes {', '.join(names)}, but {_giver(stage)} gives {len(given)} ({theirs}). Have a "
            "function return one array for each input, as a tuple or as a dict with those names."
        )
    feed = {port["name"]: _fitted(stage, port, value) for port, value in zip(ports, values)}
    counts = {feed[port["name"]].shape[port["axis"]] for port in ports if port["axis"] is not None}
    if len(counts) > 1:
        rows = " and ".join(map(str, sorted(counts)))
        raise Failure(f"{_giver(stage)} gives its inputs {rows} rows. Give them all the same number.")
    return feed, counts.pop() if counts else stage["batch"]


def _fitted(stage: Fields, port: Fields, value: Any) -> Any:
    axis, dtype, shape = port["axis"], np.dtype(port["dtype"]), port["shape"]
    wanted = ["N" if place == axis else size for place, size in enumerate(shape)]

    def wrong(what: str, remedy: str) -> Failure:
        return Failure(
            f'it takes "{port["name"]}" as {spelt(wanted)} of {dtype}, but {_giver(stage)} gives {what}. '
            + remedy
        )

    if isinstance(value, list) and len({np.shape(row) for row in value}) > 1:
        raise wrong("rows of different shapes", "Resize them all to that shape.")
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise wrong(f"a {type(value).__name__} that is not of numbers", "Return an array.")
    if axis is not None and array.shape == (0,):
        return np.empty([0 if size == "N" else size for size in wanted], dtype)
    if array.ndim != len(shape) or any(size not in ("N", own) for size, own in zip(wanted, array.shape)):
        raise wrong(spelt(array.shape), "Have a function before it return that shape.")
    # A cast between kinds would hide a forgotten step, such as normalising the pixels.
    if (array.dtype.kind == "f") != (dtype.kind == "f") and array.size:
        raise wrong(str(array.dtype), f"Have a function before it convert them, as with .astype(np.{dtype}).")
    fitted = np.asarray(array, dtype, order="C")
    if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(fitted, array):
        raise wrong(f"{array.dtype} values outside that type's range", "Clip them.")
    return fitted


class Network:
    """Runs a network on any number of rows, in as many batches of its own size as they need."""

    def __init__(self, stage: Fields, infer: Callable[[Arrays], Arrays]) -> None:
        self._stage, self._infer = stage, infer
        self._no_rows: Optional[Arrays] = None

    def outputs_for(self, feed: Arrays, rows: int) -> Arrays:
        """Returns all the outputs, with those that only the check reads."""
        batch = self._stage["batch"]
        if rows == batch:
            return self._infer(feed)
        axes = self._stage["output_axes"]
        for name in (name for name in self._stage["outputs"] if name not in axes):
            raise Failure(
                f"{_giver(self._stage)} gives it {rows} rows, but it was built for {batch}, and its output "
                f'"{name}" does not have one row for each. Give it exactly {batch}.'
            )
        if not rows:
            return self._empty_outputs()
        parts = [self._infer(self._batch_from(feed, start, rows)) for start in range(0, rows, batch)]
        # An engine also gives tensors that only the check reads, such as logits.
        others = {name: 0 for name, own in parts[0].items() if own.shape[:1] == (batch,)}
        return {
            name: _first_rows(np.concatenate([part[name] for part in parts], axis), axis, rows)
            for name, axis in dict(others, **axes).items()
        }

    def _batch_from(self, feed: Arrays, start: int, rows: int) -> Arrays:
        """A short batch is filled with its last row, since zeros may not be valid values."""
        chosen = np.minimum(np.arange(start, start + self._stage["batch"]), rows - 1)
        axes = {port["name"]: port["axis"] for port in self._stage["ports"]}
        return {
            name: own if axes[name] is None else own.take(chosen, axes[name]) for name, own in feed.items()
        }

    def _empty_outputs(self) -> Arrays:
        if self._no_rows is None:  # only an inference shows the outputs' types
            ports, axes = self._stage["ports"], self._stage["output_axes"]
            outputs = self._infer({port["name"]: np.ones(port["shape"], port["dtype"]) for port in ports})
            self._no_rows = {
                name: _first_rows(outputs[name], axes[name], 0) for name in self._stage["outputs"]
            }
        return self._no_rows


def _first_rows(values: Any, axis: int, count: int) -> Any:
    return values[(slice(None),) * axis + (slice(count),)]


def value_of(stage: Fields, outputs: Arrays) -> Any:
    """Returns what the next stage gets of a network's outputs: the only one, or all of them."""
    names = stage["outputs"]
    return outputs[names[0]] if len(names) == 1 else Outputs.of(names, [outputs[name] for name in names])
