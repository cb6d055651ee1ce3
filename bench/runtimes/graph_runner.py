"""Runs graphs on a device only to get their outputs, without timing them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from bench.core.external import files_of
from bench.core.graph import Array, Graph, sha256_of
from bench.core.options import BuildOptions
from bench.devices.connection import Connection, spec_for
from bench.precision.half import kept_tensors
from bench.precision.targets import Target, as_sent, in_floats


@dataclass(frozen=True)
class GraphRunner:
    connection: Connection
    options: BuildOptions
    label: str
    keep_fp32: Collection[str] = ()  # the names of the nodes to keep in fp32
    is_stored: bool = False  # whether the graph is already in the requested precision

    @property
    def precision(self) -> str:
        return self.options.precision

    @property
    def target(self) -> Target:
        return Target.of(self.connection.description)

    @property
    def is_rounded(self) -> bool:
        """Whether the passes round the graph, which neither its file nor the runtime has done or will do."""
        return not (self.precision == "fp32" or self.is_stored or self.target.rounds_itself)

    def prepared(self, graph: Graph) -> Graph:
        """Returns the graph with its rounding written in, even where the runtime would be left to round."""
        target = replace(self.target, misread_in_fp16=())
        return in_floats(graph, self.options, target, self.keep_fp32, self.is_stored)

    def run(self, graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Returns the graph's outputs, reusing the engine that `bench run` cached for it, if any."""
        connection = self.connection
        graph = in_floats(graph, self.options, self.target, self.keep_fp32, self.is_stored)
        graph = as_sent(graph, self.options, self.target)
        files, label = files_of(graph), f"{self.label} {self.precision}"
        recipe = spec_for(sha256_of(files.model), self.options, kept_tensors(graph), label)
        connection.claim(wait=True)
        if not connection.load(**recipe):
            connection.build_files(files, **recipe)
        outputs = connection.infer({value.name: inputs[value.name] for value in graph.skeleton.graph.input})
        connection.release()
        return outputs
