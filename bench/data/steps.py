"""Builds a plan, which names the steps around an engine. `bench/agent/steps/plans.py` describes its JSON."""

import inspect
import io
import json
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from bench.agent.steps import items
from bench.agent.steps.plans import function_of
from bench.core.graph import Array
from bench.core.net import Input

CONSTANTS_FILE = "constants.npz"  # the inputs that are the same for every item

LABELS_FILE = "labels.json"
POSTPROCESS = "postprocess"
Answer = Mapping[str, Any]  # what the last step gives for one item: arrays, numbers or text by name


@dataclass(frozen=True)
class Setup:
    """An argument of a step that is made once, perhaps from one of the plan's files."""

    function: str
    file: str | None
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Step:
    stage: str
    function: str
    settings: Mapping[str, Any]
    setup: Mapping[str, Setup]
    each: bool
    noted: bool
    needs: Sequence[str] = ()
    faster: Sequence["Step"] = ()
    slower: Sequence["Step"] = ()

    def calls(self, function: Callable[..., Any]) -> bool:
        return self.function == _name_of(function)

    def run(self, *given: Any) -> Any:
        """Calls the step's function here on the host. The step must have no setup."""
        return function_of(self.function)(*given, **self.settings)

    def needing(self, *modules: str) -> Self:
        return replace(self, needs=modules)

    def or_faster(self, *steps: "Step") -> Self:
        """Returns the step with others that give the same result, of which the quickest comes first."""
        return replace(self, faster=steps)

    def or_slower(self, *steps: "Step") -> Self:
        return replace(self, slower=steps)


def on_batch(stage: str, function: Callable[..., Any], /, **arguments: Any) -> Step:
    """Returns a step for a whole batch. It gets the notes if its second parameter is `note` or `notes`."""
    made = {name: value for name, value in arguments.items() if isinstance(value, Setup)}
    settings = {name: value for name, value in arguments.items() if name not in made}
    is_noted = list(inspect.signature(function).parameters)[1:2] in (["note"], ["notes"])
    return Step(stage, _name_of(function), settings, made, each=False, noted=is_noted)


def on_each(stage: str, function: Callable[..., Any], /, **arguments: Any) -> Step:
    return replace(on_batch(stage, function, **arguments), each=True)


def made_once(function: Callable[..., Any], file: str | None = None, /, **settings: Any) -> Setup:
    return Setup(_name_of(function), file, settings)


def _name_of(function: Callable[..., Any]) -> str:
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


@dataclass(frozen=True)
class StepPlan:
    """A plan, or a part of one. `|` joins the part before the engine to the part after it."""

    takes: str = ""
    before: Sequence[Step] = ()
    after: Sequence[Step] = ()
    files: Mapping[str, bytes] = field(default_factory=dict)  # those that the steps name, and the labels
    task: str = ""
    has_passes: bool = False
    generate: Step | None = None

    def __or__(self, other: "StepPlan") -> "StepPlan":
        return StepPlan(
            takes=self.takes or other.takes,
            before=(*self.before, *other.before),
            after=(*self.after, *other.after),
            files={**self.files, **other.files},
            task=self.task or other.task,
            has_passes=self.has_passes or other.has_passes,
            generate=self.generate or other.generate,
        )

    def to_json(self) -> dict[str, Any]:
        plan = {
            "task": self.task,
            "takes": self.takes,
            "labels": LABELS_FILE if LABELS_FILE in self.files else None,
            "before": list(map(asdict, self.before)),
            "after": list(map(asdict, self.after)),
            "passes": self.has_passes,
            "generate": self.generate and asdict(self.generate),
        }
        return dict(json.loads(json.dumps(plan)))


def labels_file(labels: Sequence[Sequence[str]]) -> dict[str, bytes]:
    """Returns the file with the first name of each class, or nothing if the classes have no names."""
    names = [own[0] if own else str(number) for number, own in enumerate(labels)]
    return {LABELS_FILE: json.dumps(names, indent=0).encode()} if labels else {}


def for_each_answer(names: Sequence[str], function: Callable[..., Any], /, **arguments: Any) -> StepPlan:
    """Returns the steps that give `function` each item's row of these outputs."""
    split = on_batch(POSTPROCESS, items.split_outputs, names=list(names))
    return StepPlan(after=[split, on_each(POSTPROCESS, function, **arguments)])


def array_steps(inputs: Mapping[str, Input]) -> StepPlan:
    """Returns the steps for items that are .npz files with these inputs, or .npy files if there is one."""
    wanted = {
        name: {"shape": spec.batch_first().shape[1:], "dtype": spec.dtype} for name, spec in inputs.items()
    }
    steps = [
        on_each("decode", items.read_arrays, name=next(iter(inputs))),
        on_each("prepare", items.as_inputs, inputs=wanted),
        on_batch("prepare", items.stack_inputs),
    ]
    return StepPlan("array", steps)


def with_other_inputs(
    plan: StepPlan,
    inputs: Mapping[str, Input],
    fed: Collection[str],
    values: Callable[[], Mapping[str, Array]],
) -> StepPlan:
    """Completes steps that give the inputs `fed` with the batch first. `values` gives the other inputs."""
    stage, others = plan.before[-1].stage, [name for name in inputs if name not in fed]
    if moved := {name: inputs[name].batch_axis for name in fed if inputs[name].batch_axis}:
        plan |= StepPlan(before=[on_batch(stage, items.move_batch_axes, axes=moved)])
    if not others:
        return plan
    axes = {name: inputs[name].batch_axis for name in others if inputs[name].batch_axis is not None}
    step = on_batch(
        stage, items.add_constants, constants=made_once(items.read_arrays, CONSTANTS_FILE), axes=axes
    )
    constants = {name: array for name, array in values().items() if name in others}
    return plan | StepPlan(before=[step], files={CONSTANTS_FILE: as_npz(constants)})


def as_npy(values: Array) -> bytes:
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def as_npz(arrays: Mapping[str, Array]) -> bytes:
    """Unlike np.savez, this takes any names, and gives the same bytes each time."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, values in arrays.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), as_npy(values))
    return file.getvalue()
