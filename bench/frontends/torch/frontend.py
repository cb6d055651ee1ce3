"""Loads a PyTorch source, exports it at each size that is needed, and offers the module as the reference."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from bench.agent.backends.settings import ON
from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.graph import Array, Graph
from bench.core.net import DEFAULT_OPSET, Program, Summary, Trace
from bench.core.sizes import BATCH, HEIGHT, NEW_TOKENS, RESOLUTION, WIDTH
from bench.frontends.base import Frontend, Infer, NoProgram, Source
from bench.frontends.ranges import Axes, FixedSize, OpenGraph, Ranges
from bench.frontends.torch.generation import GenerationFrontend
from bench.frontends.torch.naming import LOADERS, Name, imported_files, name_in, saved_files
from bench.inputs.generating import input_values
from bench.inputs.given import matched

if TYPE_CHECKING:
    from bench.frontends.torch.export import Export
    from bench.frontends.torch.network import Network
    from bench.frontends.torch.opening import Opening


class TorchFrontend(Frontend):
    format = reference_name = "pytorch"
    title = "PyTorch"
    holds_its_weights = False
    may_pass_2_gib = gets_its_own_weights = has_nested_layers = True
    _fuses_attention: bool | None = None  # in its programs; None leaves that to the model's library
    _rewrites: Sequence[str] = ()  # of its programs

    @classmethod
    def claims(cls, source: str) -> bool:
        return name_in(source) is not None

    @classmethod
    def file_of(cls, definition: Path) -> Path | None:
        return _name_of(definition).file

    @classmethod
    def files_beside(cls, definition: Path) -> Iterable[str]:
        name = _name_of(definition)
        if name.file and name.kind == "folder":
            return saved_files(name.file.parent)
        return imported_files(name.file) if name.file and name.kind == "function" else ()

    @classmethod
    def is_code(cls, definition: Path) -> bool:
        return _name_of(definition).kind == "function"

    @classmethod
    def fetch(cls, source: Source) -> Path:
        loader = _loader(source)
        if not hasattr(loader, "fetch"):
            raise BenchError(f"{source.definition}: it has no published weights. Give --weights FILE.")
        return Path(loader.fetch(_name_of(source.definition), source))

    @classmethod
    def open(cls, source: Source) -> Any:
        return cls(source)._as_asked()

    def __init__(self, source: Source, network: "Network | None" = None) -> None:
        if source.options.stages or source.parameters:
            raise BenchError(f"{source.definition}: --stage and [parameters] are for Caffe. Leave them out.")
        loader = _loader(source)
        from bench.frontends.torch.network import Shapes, explained
        from bench.frontends.torch.weights import loading_warnings, require_unread

        with explained(f"{source.definition}: it cannot be loaded", "Check that it loads in PyTorch."):
            network = network or loader.load(_name_of(source.definition), source)
            self.network: Network = network
            self._shapes = Shapes(network, source)
            require_unread(network, self._shapes.at(self._export_batch(self._shapes.batch)))
            self.card = network.card(self._shapes.sides)
        self.generator, self.loading_warnings = network.generator, loading_warnings(network.module)
        self._source, self.is_seeded, self.revision = source, network.is_seeded, network.revision
        self.is_identified_by_its_hash = network.code is not None
        self.size_names = [*network.sizes, RESOLUTION] if self._shapes.sides else list(network.sizes)
        self.input_names = list(network.ports)
        self._graphs: dict[int, Graph] = {}
        self._exports: dict[int, Export] = {}
        self._openings: dict[tuple[object, ...], Opening] = {}

    def resized(self, source: Source) -> Any:
        return type(self)(source, None if self.network.has_fixed_sizes else self.network)._as_asked()

    def _as_asked(self) -> Frontend:
        if self.generator and NEW_TOKENS in self._source.options.dims:
            return GenerationFrontend(self, self._source)
        return self

    def portable(self, source: Source) -> tuple[Path, Path | None]:
        if self.network.code is None:
            raise BenchError(
                "A package cannot hold a Python object. Save the module with torch.export.save, or write a "
                "function that builds it, and give model.pt2 or model.py:FUNCTION."
            )
        return self.network.portable or super().portable(source)

    @property
    def takes_any_batch(self) -> bool:
        return not self.network.has_fixed_batch

    @contextmanager
    def expecting(self, batches: Iterable[int]) -> Iterator[None]:
        from bench.frontends.torch.exporter import start_export, wait_for_exports

        others = set(map(self._export_batch, batches)) - {
            self._export_batch(self._shapes.batch),
            *self._graphs,
        }
        for size in sorted(others, reverse=True):
            with suppress(BenchError):  # it is reported when that size is asked for
                identity, place = self.fingerprint() + self._weights_sha256, str(self._source.definition)
                start_export(self.network, self._shapes.at(size), identity, place)
        yield
        wait_for_exports()  # one that went on would disturb a timing

    def summary(self, batch: int | None) -> Summary:
        summary = self._at(batch).summary
        return replace(summary, warnings=[*summary.warnings, *self.loading_warnings])

    def graph(self, batch: int | None, opset: int = DEFAULT_OPSET, logits: bool = False) -> Graph:
        """Returns the graph at opset 17, whatever `opset` is. It is lowered further for an older runtime."""
        return self._at(batch).graph(logits)

    def trace(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Trace:
        return self._at(batch).trace()

    def nodes_by_layer(self, batch: int | None, opset: int = DEFAULT_OPSET) -> Mapping[str, Sequence[str]]:
        return self._at(batch).nodes_by_layer()

    def reference(self, batch: int | None) -> Infer:
        return self._at(batch).reference(self.graph(batch, logits=True))

    def reference_for_any_batch(self) -> Infer | None:
        return self.reference(None) if self._at(None).is_all_in_the_module else None

    def traced_reference(self, batch: int | None) -> Infer:
        return self._at(batch).reference(self.trace(batch).graph)

    def program(self, format: str, batch: int | None) -> Program:
        return self.program_in(format, batch, "fp32")

    def program_in(self, format: str, batch: int | None, precision: str) -> Program:
        if format != self.format:
            return super().program(format, batch)
        return self._at(batch).program(precision, self._fuses_attention, self._rewrites)

    def for_settings(self, settings: Mapping[str, str], rewrites: Sequence[str] = ()) -> Frontend:
        if "fused_attention" not in settings and not rewrites:
            return self
        _ = self.network  # loaded now, so that the copy shares it
        other = copy.copy(self)
        other._rewrites = rewrites
        if "fused_attention" in settings:
            other._fuses_attention = settings["fused_attention"] == ON
        return other

    def program_rewrites(self, format: str, batch: int | None) -> list[str]:
        if format == self.format:
            with suppress(BenchError, NoProgram):  # it is reported when the program is asked for
                return self._at(batch).program_rewrites
        return []

    def ignores(self, settings: Mapping[str, str]) -> bool:
        from bench.frontends.torch.programs import has_other_attention

        if settings.keys() - {"cudnn_attention"} != {"fused_attention"}:
            return False
        return not has_other_attention(self.network, settings["fused_attention"] == ON)

    def open_axes(self, ranges: Ranges, batch: int) -> Axes:
        return self._opening(ranges, batch).axes

    def open_graph(self, ranges: Ranges, batch: int, opset: int = DEFAULT_OPSET) -> OpenGraph:
        from bench.frontends.torch.export import nodes_by_layer

        if self.network.has_fixed_batch and BATCH in ranges:
            graph = self._at(batch).rebatched(ranges)
        else:
            whole = self._opening(ranges, batch).graph(self.fingerprint() + self._weights_sha256)
            graph = self._at(batch).opened(whole, ranges)
        return OpenGraph(graph, nodes_by_layer(graph))

    def open_program(self, format: str, ranges: Ranges, batch: int, precision: str) -> Program:
        if format != self.format:
            return super().open_program(format, ranges, batch, precision)
        outputs = self._at(batch).program_outputs()
        return self._opening(ranges, batch).program(outputs, precision, self._fuses_attention, self._rewrites)

    def _opening(self, ranges: Ranges, batch: int) -> "Opening":
        from bench.frontends.torch.opening import Opening

        key, network, place = (batch, *ranges.items()), self.network, str(self._source.definition)
        if key not in self._openings:
            names = {name: name for name in ranges}
            if RESOLUTION in ranges:
                names |= {
                    side: RESOLUTION for side in (HEIGHT, WIDTH) if side not in self._source.options.dims
                }
            axes = {
                name: {axis: names[str(size)] for axis, size in enumerate(port.shape) if size in names}
                for name, port in network.ports.items()
            }
            others = ranges.keys() - {BATCH}
            if network.has_fixed_batch and others and (BATCH in ranges or batch != network.batch):
                raise FixedSize(place, ranges, f"it was exported at the fixed batch {network.batch}")
            opening = Opening(network, self._shapes.at(batch), axes, ranges, place)
            opening.require_it_runs()
            if network.has_fixed_sizes and others:
                raise FixedSize(place, ranges, "its library builds it anew for each size of picture")
            self._openings[key] = opening
        return self._openings[key]

    def run_module(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the module's own outputs, which needs no export."""
        from bench.frontends.torch.export import run_module

        return run_module(self.network, inputs)

    def may_give_nan(self, batch: int) -> bool:
        try:
            outputs = self.reference(batch)(input_values(self.summary(batch).inputs))
        except BenchError:
            return True
        return any(np.isnan(values).any() for values in outputs.values())

    def fingerprint(self) -> str:
        """Seeded values are left out, since a rare one may round differently on another machine."""
        from bench.frontends.torch.seeded import RULES

        state = self.network.module.state_dict()
        layout = [(name, list(getattr(value, "shape", ()))) for name, value in state.items()]
        content = RULES if self.is_seeded else self._weights_sha256
        return hashlib.sha256(repr([self._layers, layout, self.network.code, content]).encode()).hexdigest()

    @cached_property
    def _layers(self) -> list[tuple[str, str, str]]:
        modules = self.network.module.named_modules()
        return [(path, type(module).__name__, module.extra_repr()) for path, module in modules]

    @cached_property
    def _weights_sha256(self) -> str:
        from bench.frontends.torch.exporter import bytes_of

        digest, module = hashlib.sha256(), self.network.module
        for tensor in (*module.parameters(), *module.buffers()):
            digest.update(bytes_of(tensor))
        return digest.hexdigest()

    def _export_batch(self, batch: int) -> int:
        return self.network.batch if self.network.has_fixed_batch else batch

    def _at(self, batch: int | None) -> "Export":
        from bench.frontends.torch.export import Export
        from bench.frontends.torch.exporter import exported

        batch = batch or self._shapes.batch
        size, place = self._export_batch(batch), str(self._source.definition)
        if size not in self._graphs:
            identity = self.fingerprint() + self._weights_sha256
            self._graphs[size] = exported(self.network, self._shapes.at(size), identity, place)
        if batch not in self._exports:
            source = replace(self._source, values=matched(self._source.values, self.input_names))
            graph, shapes = self._graphs[size], self._shapes.at(batch)
            self._exports[batch] = Export(self.network, graph, source, batch, shapes)
        return self._exports[batch]


def _name_of(definition: Path) -> Name:
    name = name_in(str(definition))
    assert name
    return name


def _loader(source: Source) -> ModuleType:
    module, libraries = LOADERS[_name_of(source.definition).kind]
    require_extra("torch", str(source.definition), "torch", "onnxscript", *libraries)
    try:
        return import_module(f"{__package__}.sources.{module}")
    except (ImportError, OSError, RuntimeError) as error:
        raise BenchError(
            f"{source.definition}: PyTorch or a library of it cannot be imported ({error}). "
            "Run: pip install 'archbench[torch]'"
        ) from None
