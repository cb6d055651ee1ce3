"""The command line of run.py, and the model that it has when no steps are known: arrays in, arrays out."""

import argparse
import io
import json
import runpy
import sys
from typing import Any, Dict, Iterator, List

import numpy as np

from bench.agent.steps.items import Unreadable, read_arrays

from .onnxruntime_engine import Engine
from .printing import print_outputs as print_answer
from .reading import group_texts, read_item
from .settings import (
    BATCH,
    ENGINE,
    FOLDER,
    INPUTS,
    INSTALL,
    IS_BATCHED,
    ITEM,
    MEASURED_ON,
    NEW_TOKENS,
    TAKES_PAIRS,
    TAKES_TEXTS,
    TEXTS,
)


def require_sizes(inputs: Dict[str, Any]) -> Dict[str, Any]:
    for name, port in INPUTS.items():
        shape, least, most = list(inputs[name].shape), port["least"], port["most"]
        if len(shape) != len(least) or any(not a <= b <= c for a, b, c in zip(least, shape, most)):
            takes = least if least == most else f"{least} to {most}"
            raise Unreadable(f'it makes "{name}" {shape}, and the engine takes {takes}')
    return inputs


class Model:
    def __init__(self) -> None:
        self.engine = Engine()

    def predict(self, items: List[bytes]) -> List[Dict[str, Any]]:
        """Takes the bytes of one .npy or .npz file, which has one row or a batch of them."""
        arrays, inputs = read_arrays(items[0], next(iter(INPUTS))), {}
        rows = filled = 0
        for name, port in INPUTS.items():
            if name not in arrays:
                raise Unreadable(f'it has no array called "{name}". Give an .npz with {", ".join(INPUTS)}')
            values, axis, least = arrays[name], port["batch_axis"], port["least"]
            if values.dtype.kind not in "biuf":
                raise Unreadable("not an array of numbers")
            if axis is not None and values.ndim == len(least) - 1:
                values = np.expand_dims(values, axis)
            if axis == 0 and values.ndim and 0 < len(values) < least[0]:  # the last row fills the batch
                rows, filled = len(values), least[0]
                values = values.take(range(filled), axis=0, mode="clip")
            inputs[name] = np.array(values, port["dtype"] or ("f4" if values.dtype.kind == "f" else None))
            if values.dtype.kind == "f" != inputs[name].dtype.kind and (inputs[name] != values).any():
                raise Unreadable(f'"{name}" takes whole numbers')
        outputs = self.engine.run(require_sizes(inputs))
        return [
            {
                name: own[:rows] if rows and own.shape[:1] == (filled,) else own
                for name, own in outputs.items()
            }
        ]


def load() -> Model:
    try:
        return Model()
    except ImportError as error:
        sys.exit(f"error: {error}. {INSTALL}")
    except Exception as error:  # each runtime has its own types
        sys.exit(f"error: {ENGINE} did not load ({error}). It is for {MEASURED_ON}. --check tests the files.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("items", nargs="*", metavar=ITEM)
    parser.add_argument("--json", action="store_true", help="print the answers as JSON")
    parser.add_argument("--check", action="store_true", help="test the files and the engine on this machine")
    if TAKES_PAIRS:
        parser.add_argument("--pairs", action="store_true", help="take the texts two at a time")
    if NEW_TOKENS:
        parser.add_argument("--tokens", type=int, default=NEW_TOKENS, help="the most tokens to write")
    arguments = parser.parse_args()
    sys.stdout = io.TextIOWrapper(sys.stdout.detach(), "utf-8", "surrogateescape")  # type: ignore[union-attr]
    if arguments.check:
        return int(runpy.run_path(str(FOLDER / "check.py"))["check"](load))
    if not arguments.items:
        parser.error(f"give {ITEM}, or --check")
    names = arguments.items
    if TAKES_PAIRS:
        names = group_texts(names, 2 if arguments.pairs else 1)
    elif TAKES_TEXTS:
        names = group_texts(names, TEXTS)
    model, answers = load(), []
    if NEW_TOKENS:
        model.new_tokens = max(1, arguments.tokens)  # type: ignore[attr-defined]
    for name, answer in answer_all(model, names):
        answers.append({"item": name, **answer})
        if not arguments.json:
            print_answer(name, answer)
    if arguments.json:
        print(json.dumps(answers, default=lambda values: values.tolist()))
    return int(len(answers) < len(names))


def answer_all(model: Model, names: List[Any]) -> Iterator[Any]:
    """Yields each item with its answer. One that cannot be used gets an error, and the others go on."""
    if IS_BATCHED:
        for batch in (names[start : start + BATCH] for start in range(0, len(names), BATCH)):
            try:
                yield from zip(batch, model.predict([read_item(name) for name in batch]))
            except Exception as error:
                if len(batch) == 1:
                    print(
                        f"error: {batch[0]!r:.200}: {getattr(error, 'strerror', 0) or error}", file=sys.stderr
                    )
                else:
                    yield from (found for name in batch for found in answer_all(model, [name]))
    else:
        for name in names:
            try:
                yield name, model.predict([read_item(name)])[0]
            except Exception as error:
                print(f"error: {name!r:.200}: {getattr(error, 'strerror', 0) or error}", file=sys.stderr)
