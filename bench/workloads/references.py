"""Reads --reference: the module that an ONNX file was exported from, or the outputs that it should give."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from bench.core.errors import BenchError, spell_shape
from bench.core.files import file_sha256
from bench.core.graph import Array
from bench.core.net import Given, Summary, Values
from bench.frontends.base import Frontend, ImportOptions, Source
from bench.frontends.onnx.frontend import OnnxFrontend
from bench.frontends.torch.frontend import TorchFrontend
from bench.frontends.torch.naming import SEEDED, as_source
from bench.inputs.generating import rows_of
from bench.inputs.given import read_given

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Original:
    """The PyTorch module behind an export."""

    frontend: TorchFrontend
    inputs: Mapping[str, str]  # the module's name for each of the file's inputs
    outputs: Sequence[str]  # the file's outputs
    name = TorchFrontend.reference_name

    @property
    def sha256(self) -> str:
        return self.frontend.fingerprint()

    def feed(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return {self.inputs[name]: values for name, values in inputs.items()}

    def infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return _paired(self.frontend.run_module(self.feed(inputs)), self.outputs, "the module's outputs")


@dataclass(frozen=True, eq=False)
class Expected:
    """The outputs that the user expects for the given inputs."""

    arrays: Mapping[str, Array]
    items: int  # how many items the inputs hold
    sha256: str
    name = "expected"

    def at(self, summary: Summary) -> dict[str, Array]:
        """Returns the outputs for a batch, which repeats the items as its inputs do."""
        rows, found = np.arange(summary.batch) % self.items, {}
        for name, values in self.arrays.items():
            shape = summary.outputs[name]
            values = values[None] if self.items == 1 and values.ndim == len(shape) - 1 else values
            pairs = enumerate(zip(values.shape, shape, strict=False))
            axes = [axis for axis, sizes in pairs if sizes == (self.items, summary.batch)]
            found[name] = values.take(rows, axes[0]) if axes else values
        return found


def outside_reference(given: object, frontend: Frontend, source: Source) -> Original | Expected:
    if not isinstance(frontend, OnnxFrontend):
        raise BenchError(
            f"{source.definition}: {frontend.title} itself is its reference. Leave --reference out."
        )
    summary = frontend.summary(None)
    definition, module = as_source(given)
    if definition.lower().endswith(".npz"):
        return _expected(Path(definition), summary, source.values)
    if not TorchFrontend.claims(definition):
        raise BenchError(
            f"--reference {definition}: give the module (timm:NAME, hf:REPO, a saved folder, model.pt2 or "
            "model.py:FUNCTION), or an .npz file of the outputs for --inputs."
        )
    examples = {name: Values(np.ones(spec.shape, spec.dtype)) for name, spec in summary.inputs.items()}
    module_source = replace(
        source,
        definition=Path(definition),
        module=module,
        options=ImportOptions(),
        values={},
        examples=examples,
        is_trained=frontend.graph_name != SEEDED,
    )
    original = TorchFrontend(module_source)
    names = {name: name for name in original.input_names}
    inputs = _paired(names, list(summary.inputs), "the module's inputs")
    if len(inputs) < len(summary.inputs):
        raise BenchError(
            f"--reference {definition}: it takes {', '.join(original.input_names)}, but the file takes "
            f"{', '.join(summary.inputs)}. Give the module that the file was exported from."
        )
    return Original(original, inputs, list(summary.outputs))


def _paired(theirs: Mapping[str, T], ours: Sequence[str], what: str) -> dict[str, T]:
    """Returns their values under our names, by name if any name is shared and otherwise by position."""
    lowered = {name.lower(): value for name, value in theirs.items()}
    if shared := [name for name in ours if name.lower() in lowered]:
        return {name: lowered[name.lower()] for name in shared}
    if len(theirs) != len(ours):
        raise BenchError(
            f"--reference: {what} are {', '.join(theirs)}, but the file's are {', '.join(ours)}. "
            "Name them alike."
        )
    return dict(zip(ours, theirs.values(), strict=True))


def _expected(path: Path, summary: Summary, given: Mapping[str, Given]) -> Expected:
    if missing := [name for name in summary.inputs if name not in given]:
        raise BenchError(
            f'--reference {path}: expected outputs belong to certain inputs, but "{missing[0]}" has no '
            "values. Give them all with --inputs FILE.npz."
        )
    stored = {name: fill.array for name, fill in read_given(path).items() if isinstance(fill, Values)}
    arrays = _paired(stored, list(summary.outputs), f"the arrays of {path}")
    counts = [
        len(rows_of(name, summary.inputs[name], fill))
        for name, fill in given.items()
        if isinstance(fill, Values) and summary.inputs[name].batch_axis is not None
    ]
    expected = Expected(arrays, max(counts, default=1), file_sha256(path))
    for name, values in expected.at(summary).items():
        if values.shape != summary.outputs[name]:
            raise BenchError(
                f'{path}: "{name}" is {spell_shape(arrays[name].shape)}, but that output is '
                f"{spell_shape(summary.outputs[name])}. Save the outputs for the items of --inputs."
            )
    return expected
