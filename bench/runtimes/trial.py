"""Runs graphs on a device for their outputs alone, with no timing."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from bench.core.graph import Array, Graph
from bench.core.options import BuildOptions
from bench.devices.connection import Connection, recipe_for
from bench.precision import at_precision
from bench.precision.keep import kept_tensors
from bench.precision.kernels import with_kernel_shapes


@dataclass(frozen=True)
class Trial:
    connection: Connection
    options: BuildOptions
    label: str
    keep_fp32: Collection[str] = ()  # nodes
    is_stored: bool = False  # the graph is in that precision already

    @property
    def precision(self) -> str:
        return self.options.precision

    @property
    def effort(self) -> str:
        return self.options.effort

    @property
    def passes(self) -> str:
        """The precision whose passes the graph goes through."""
        return "fp32" if self.is_stored else self.precision

    def prepared(self, graph: Graph) -> Graph:
        return at_precision(graph, self.passes, self.keep_fp32)

    def run(self, graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The graph that `bench run` had finds the very engine that it built."""
        connection = self.connection
        graph = at_precision(graph, self.passes, self.keep_fp32, connection.description.misread_in_fp16)
        graph = with_kernel_shapes(graph) if self.is_stored else graph
        label = f"{self.label} {self.precision}"
        recipe = recipe_for(graph.sha256(), self.options, kept_tensors(graph), label)
        connection.claim(wait=True)
        if not connection.load(**recipe):
            connection.build(graph, **recipe)
        outputs = connection.infer({value.name: inputs[value.name] for value in graph.skeleton.graph.input})
        connection.release()
        return outputs
