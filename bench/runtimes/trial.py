"""Runs graphs on a device only to get their outputs, without timing them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bench.core.external import files_of
from bench.core.graph import Array, Graph, sha256_of
from bench.core.options import BuildOptions
from bench.devices.connection import Connection, recipe_for
from bench.frontends.onnx.lowering import nearest_to
from bench.precision import at_precision
from bench.precision.keep import kept_tensors
from bench.precision.kernels import with_kernel_shapes
from bench.precision.ports import with_port_types


@dataclass(frozen=True)
class Trial:
    connection: Connection
    options: BuildOptions
    label: str
    keep_fp32: Collection[str] = ()  # the names of the nodes to keep in fp32
    is_stored: bool = False  # whether the graph is already in the requested precision

    @property
    def precision(self) -> str:
        return self.options.precision

    @property
    def passes(self) -> str:
        """The precision of the passes. It is fp32 if the graph or the runtime has the precision."""
        return "fp32" if self.is_stored or self.connection.description.rounds_itself else self.precision

    @property
    def _rewrites(self) -> tuple[str, ...]:
        return self.options.rewrites_beside(() if self.is_stored else self.connection.description.rewrites)

    def prepared(self, graph: Graph) -> Graph:
        return at_precision(graph, self.passes, self.keep_fp32, rewrites=self._rewrites)

    def run(self, graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the graph's outputs, reusing the engine that `bench run` cached for it, if any."""
        connection = self.connection
        misread = connection.description.misread_in_fp16
        graph = at_precision(graph, self.passes, self.keep_fp32, misread, self._rewrites)
        graph = with_kernel_shapes(graph) if self.is_stored else graph
        graph = nearest_to(with_port_types(graph, self.options.chosen), connection.description.lowers_to)
        files, label = files_of(graph), f"{self.label} {self.precision}"
        recipe = recipe_for(sha256_of(files.model), self.options, kept_tensors(graph), label)
        connection.claim(wait=True)
        if not connection.load(**recipe):
            connection.build_files(files, **recipe)
        outputs = connection.infer({value.name: inputs[value.name] for value in graph.skeleton.graph.input})
        connection.release()
        return outputs
