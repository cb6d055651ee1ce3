"""Says why ONNX Runtime cannot run a graph on the host, with the remedy that fits the cause."""

from collections.abc import Mapping

from bench.agent.backends.onnxruntime_limits import limit_behind
from bench.core.drawing import described
from bench.core.fills import Needed
from bench.core.graph import Graph
from bench.core.net import Input
from bench.frontends.onnx.probe import CannotLoad
from bench.frontends.onnx.traits import plugin_problem


def needed_inputs(inputs: Mapping[str, Input]) -> str | None:
    needed = {name: spec.fill.why for name, spec in inputs.items() if isinstance(spec.fill, Needed)}
    if not needed:
        return None
    name, why = next(iter(needed.items()))
    flags = " ".join(f"--input {name}=VALUE" for name in needed)
    return f'no value can be guessed for the input "{name}", as {why}. Give {flags}, or --inputs FILE.npz.'


def why_it_fails(graph: Graph, inputs: Mapping[str, Input], error: Exception) -> str:
    if problem := plugin_problem(graph):
        return f"{problem}."
    if limit := limit_behind(str(error)):
        return limit
    if isinstance(error, CannotLoad):
        if "not supported" in str(error):
            return f"ONNX Runtime does not support this net: {error}. Export it without that feature."
    elif problem := needed_inputs(inputs):
        return problem
    elif values := described(inputs):
        tried = "; ".join(f'"{name}" {words}' for name, words in values.items())
        return f"it does not run: {error}. Its inputs were {tried}. Check --input and --input-shape."
    return f"it does not run: {error}. Check --input-shape, or export it again."
