"""Loads a `Pipeline` as an application: a workload for each network, and one that stands for the whole."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bench.agent.applications.wiring import INPUT
from bench.agent.wire import Fields
from bench.core.errors import BenchError
from bench.core.graph import Array, Shape
from bench.core.net import Input, LayerSummary, Summary, Values
from bench.core.options import LoadOptions
from bench.data.recipe import Preprocessing, sides_of
from bench.frontends.base import Card, Frontend, ImportOptions, UnknownSizes, parse_input_shapes
from bench.frontends.functions import CodePacker
from bench.frontends.pipelines import OBJECT, Pipeline
from bench.frontends.torch.naming import is_module, name_in
from bench.inputs.given import read_given
from bench.results.schema import APPLICATION
from bench.workloads.locating import is_seeded, is_trained
from bench.workloads.manifest import Manifest
from bench.workloads.naming import renamed, told_apart
from bench.workloads.workload import Workload

LoadNetwork = Callable[[Any, LoadOptions], Workload]
_OWN_SIZES = (
    "the shape of its input is not known, and the flags are for the pipeline's own input. Load it with "
    'bench.load_workload(NETWORK, input_shapes="1x3x224x224"), or pair a module with example inputs.'
)
_OF_THE_INPUT = ("input_shapes", "inputs", "preprocess", "preprocessing")
_OF_THE_WHOLE = (*_OF_THE_INPUT, "weights", "dims", "name", "task")


@dataclass(frozen=True, eq=False)
class Stage:
    name: str
    network: Workload | None = None
    function: Fields = field(default_factory=dict)  # as it is sent


@dataclass(frozen=True, eq=False)
class Application(Frontend):
    """A pipeline whose networks are loaded and whose functions are packed. It has no graph of its own."""

    format = APPLICATION
    title = "a pipeline"

    pipeline: Pipeline
    stages: Sequence[Stage]
    code: CodePacker
    example: Mapping[str, Array]  # of the input; empty if that is the first network's
    card: Card
    # A task is chosen by these outputs. They are the last network's, whatever a function then makes of them.
    shows_scores: bool = False

    @property
    def networks(self) -> dict[str, Workload]:
        return {stage.name: stage.network for stage in self.stages if stage.network}

    @property
    def is_seeded(self) -> bool:  # type: ignore[override]
        return any(network.is_seeded for network in self.networks.values())

    @property
    def size_names(self) -> Sequence[str]:  # type: ignore[override]
        return [name for network in self.networks.values() for name in network.frontend.size_names]

    @property
    def has_batch_axis(self) -> bool:
        return all(values.shape[:1] == (1,) for values in self.example.values())

    @property
    def sets_the_input(self) -> Workload | None:
        """The network whose inputs are the pipeline's, if there is no example."""
        return None if self.example else next(iter(self.networks.values()))

    def summary(self, batch: int | None) -> Summary:
        if network := self.sets_the_input:
            first = network.summary(batch or network.default_batch())
            batch, inputs = first.batch, first.inputs
        else:
            batch = batch or 1
            inputs = {name: self._input_like(values, batch) for name, values in self.example.items()}
        layers = list(map(_described, self.stages))
        outputs: dict[str, Shape] = {}
        if self.shows_scores or self.stages[-1].network:
            last = list(self.networks.values())[-1].summary()
            for name, shape in last.outputs.items():
                outputs[name] = (batch, *shape[1:]) if shape[:1] == (last.batch,) else shape
        return Summary(batch, inputs, outputs, layers, sum(layer.parameters for layer in layers), ())

    def _input_like(self, example: Array, batch: int) -> Input:
        if batch > 1 and not self.has_batch_axis:
            raise BenchError(
                f"--batch is {batch}, but the pipeline's input is one item with no batch axis. Give `input` "
                "a first axis of 1, or give one network a batch with load_workload(..., input_shapes=...)."
            )
        shape = (batch, *example.shape[self.has_batch_axis :])
        if example.size and example.min() < example.max():
            return Input(shape, example.dtype.name, fill=Values(example.reshape(1, *shape[1:])))
        return Input(shape, example.dtype.name, whole_below=256 if example.dtype == np.uint8 else None)

    def value_of(self, inputs: Mapping[str, Array]) -> Any:
        """Returns a batch of inputs as the first stage gets it."""
        own = {name: values if self.has_batch_axis else values[0] for name, values in inputs.items()}
        return own if len(own) > 1 else next(iter(own.values()))

    def fingerprint(self) -> str:
        return self._sha256

    @cached_property
    def _sha256(self) -> str:
        stages = [
            (stage.name, stage.network and stage.network.net_sha256, stage.function) for stage in self.stages
        ]
        digest = hashlib.sha256(json.dumps([stages, self.code.identity, list(self.example)]).encode())
        for values in (*self.code.arrays.values(), *self.example.values()):
            digest.update(f"{values.dtype} {values.shape}".encode() + values.tobytes())
        return digest.hexdigest()

    def wiring(self, summaries: Mapping[str, Summary], inputs: Sequence[str]) -> list[Fields]:
        """Describes the stages for bench/agent/applications/wiring.py, with each network at these sizes."""
        found, after, only_output = list[Fields](), INPUT, None
        for stage in self.stages:
            own = {"name": stage.name, "after": after, "only_output": only_output, "inputs": list(inputs)}
            own |= _ports_of(summaries[stage.name]) if stage.network else stage.function
            found.append(own)
            outputs = list(summaries[stage.name].outputs) if stage.network else []
            after, only_output = stage.name, outputs[0] if len(outputs) == 1 else None
        return found


def application_of(workload: Workload) -> Application:
    assert isinstance(workload.frontend, Application)
    return workload.frontend


def _ports_of(summary: Summary) -> Fields:
    ports = [
        {
            "name": name,
            "shape": spec.shape,
            "dtype": spec.dtype,
            "axis": spec.batch_axis if spec.shape else None,
        }
        for name, spec in summary.inputs.items()
    ]
    # With a batch of 1, an axis of 1 may be any. It is most likely where the first input has the batch.
    usual = next(iter(summary.inputs.values())).batch_axis or 0
    axes = {
        name: usual
        if shape[usual:][:1] == (summary.batch,) and len(shape) > 2
        else shape.index(summary.batch)
        for name, shape in summary.outputs.items()
        if summary.batch in shape
    }
    return {"batch": summary.batch, "ports": ports, "outputs": list(summary.outputs), "output_axes": axes}


def _described(stage: Stage) -> LayerSummary:
    if not stage.network:
        parameters = ", ".join([*stage.function["parameters"], *stage.function["keywords"]])
        return LayerSummary(stage.name, f"function({parameters})", {}, 0, 0)
    own = stage.network.summary()
    return LayerSummary(stage.name, f"network {stage.network.title}", own.outputs, own.parameters, own.macs)


def load_application(given: str, pipeline: Pipeline, options: LoadOptions, load: LoadNetwork) -> Workload:
    """Returns the workload that stands for the whole. `given` is how the user named the pipeline."""
    name = "pipeline" if given == OBJECT else Path(given).name
    try:
        _require_options_for_the_whole(options)
        example, code = _example_of(pipeline, options), CodePacker()
        stages = _with_networks_apart(
            list(_stages_of(given, name, pipeline, options, bool(example), load, code))
        )
        networks = [stage.network for stage in stages if stage.network]
        if not networks:
            raise BenchError("it has no network. Add one, such as the path of an ONNX file.")
    except BenchError as error:
        raise BenchError(f"{given}: {error}") from None
    first, last = networks[0], networks[-1].card
    # The first network says how items are read, and the last one what the answers mean.
    card = replace(
        Card() if example else first.card,
        task=last.task,
        labels=last.labels,
        notes=last.notes,
        skips_label_zero=last.skips_label_zero,
        sorts_naturally=last.sorts_naturally,
    )
    application = Application(pipeline, stages, code, example, card)
    recipe = _camera_recipe(application) if example else first.manifest.preprocessing
    return Workload(
        name=name,
        frontend=application,
        manifest=Manifest(preprocessing=recipe),
        definition=Path(given),
        folder=None,
        weights=None,
        options=ImportOptions() if example else ImportOptions(first.options.input_shapes),
        arguments=(given,),
        source=replace(first.source, definition=Path(given), module=pipeline, loading=options),
        mean_image=None if example else first.mean_image,
        given={} if example else first.given,
        card=card,
    )


def _camera_recipe(application: Application) -> Preprocessing | None:
    """An input of bytes gets pictures in RGB at its own size, as a camera gives them."""
    spec = next(iter(application.summary(None).inputs.values()))
    sides = sides_of(spec)
    return Preprocessing(size=sides, channels="RGB") if sides and spec.dtype == "uint8" else None


def _require_options_for_the_whole(options: LoadOptions) -> None:
    is_a_file = options.weights and not (is_trained(options.weights) or is_seeded(options.weights))
    for keyword in options.keywords:
        if keyword not in _OF_THE_WHOLE or (keyword == "weights" and is_a_file):
            raise BenchError(
                f"{LoadOptions.declared()[keyword].flag} belongs to one network, and this is a pipeline. "
                f"Make that stage with bench.load_workload(NETWORK, {keyword}=...)."
            )


def _is_a_network(stage: Any) -> bool:
    return isinstance(stage, str | os.PathLike | Workload) or is_module(stage)


def _example_of(pipeline: Pipeline, options: LoadOptions) -> dict[str, Array]:
    """Returns an example of the input if a function takes it, from `input`, --input or --input-shape."""
    given = pipeline.input
    if _is_a_network(pipeline.stages[0][1]):
        if given is not None:
            raise BenchError("`input` is for a first stage that is a function. Give a network --input.")
        return {}
    if given is None or isinstance(given, Mapping):
        example = {name: np.asarray(values) for name, values in (given or {}).items()}
    else:
        example = {INPUT: np.asarray(given)}
    only = next(iter(example), INPUT)
    for name, shape in parse_input_shapes(options.input_shapes).items():
        example[name or only] = np.zeros(
            shape, example[name or only].dtype if (name or only) in example else "f4"
        )
    for name, fill in read_given(options.inputs).items():
        if not isinstance(fill, Values):
            raise BenchError("its first stage is a function, so --input takes an .npy file. Give one.")
        example[name or only] = fill.array
    if isinstance(given, tuple) or any(
        own.dtype.kind not in "biuf" or not own.size for own in example.values()
    ):
        raise BenchError(
            "`input` is not an array of numbers. Give one such as np.zeros((480, 640, 3), np.uint8)."
        )
    return example


def _stages_of(
    given: str,
    whole: str,
    pipeline: Pipeline,
    options: LoadOptions,
    has_example: bool,
    load: LoadNetwork,
    code: CodePacker,
) -> Iterator[Stage]:
    taken = {INPUT, *(name for name, _ in pipeline.stages if name)}
    loaded: dict[object, Workload] = {}  # a network that is in several stages is built once
    for number, (name, body) in enumerate(pipeline.stages, 1):
        if _is_a_network(body):
            key = body if isinstance(body, str | os.PathLike) else id(body)
            keywords = ("weights",) if loaded or has_example else ("weights", *_OF_THE_INPUT)
            own = LoadOptions.of({keyword: getattr(options, keyword) for keyword in keywords})
            try:
                network = loaded.get(key) or _network(_located(body, given), own, load)
            except BenchError as error:
                lacks_sizes = isinstance(error, UnknownSizes) and bool(loaded or has_example)
                cause = _OWN_SIZES if lacks_sizes else error
                raise BenchError(f"""stage {f'"{name}"' if name else number}: {cause}""") from None
            name = name or _unused(network.name, taken)
            if is_module(body) and key not in loaded:  # a class's name, such as Sequential, says little
                network = renamed(network, f"{whole}/{name}")
            loaded[key] = network
            yield Stage(name, network)
        elif callable(body):
            own_name = getattr(getattr(body, "func", body), "__name__", type(body).__name__)
            name = name or _unused(own_name if own_name.isidentifier() else f"stage{number}", taken)
            yield Stage(name, function=code.stage_of(name, body))
        else:
            raise BenchError(
                f"stage {number} is of type {type(body).__name__}. Give a function, or a network as a name, "
                "a path, a loaded workload or a module with its example inputs."
            )


def _network(body: Any, options: LoadOptions, load: LoadNetwork) -> Workload:
    network = load(body, options)
    if network.generates:
        raise BenchError("it generates tokens, which a stage cannot. Load it with `dims` for one pass.")
    return network


def _located(network: Any, given: str) -> Any:
    """A path starts from the pipeline's own file if the network is there, as in a study."""
    name = name_in(given)
    if not (name and name.file and isinstance(network, str | os.PathLike)):
        return network
    beside = str(name.file.parent / network)
    return beside if os.path.exists(beside) or os.path.isfile(beside.rpartition(":")[0]) else network


def _unused(name: str, taken: set[str]) -> str:
    found = next(
        own for own in (name, *(f"{name}_{n}" for n in range(2, len(taken) + 3))) if own not in taken
    )
    taken.add(found)
    return found


def _with_networks_apart(stages: list[Stage]) -> list[Stage]:
    networks = {id(stage.network): stage.network for stage in stages if stage.network}
    named = dict(zip(networks, told_apart(list(networks.values())), strict=True))
    return [replace(stage, network=named.get(id(stage.network))) for stage in stages]
