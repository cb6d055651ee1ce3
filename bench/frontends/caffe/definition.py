"""Reads a .prototxt file."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from bench.core.errors import BenchError, did_you_mean
from bench.core.files import MIB, read_text
from bench.frontends.caffe.layer import Layer, blame, read_layers
from bench.frontends.caffe.rules import RULES
from bench.frontends.caffe.sources import SOURCE_TYPES
from bench.frontends.caffe.text import Block, Field, NetError, parse
from bench.frontends.wrong_files import refuse_wrong_file

MAX_DEFINITION_BYTES = 4 * MIB

_PLACEHOLDER = re.compile(r"\$#(\w+)#\$")
_SOLVER_FIELDS = ("net", "train_net", "test_net", "base_lr", "max_iter", "lr_policy")


@dataclass(frozen=True)
class Definition:
    source: Path
    tree: Block
    layers: list[Layer]


def read_definition(source: Path, parameters: Mapping[str, str]) -> Definition:
    refuse_wrong_file(source, "definition")
    text = read_text(source, "definition", MAX_DEFINITION_BYTES)
    with blame(source):
        tree = parse(_filled(text, parameters, source))
        if tree.has(*_SOLVER_FIELDS):
            net = f' ("{tree.texts("net")[0]}")' if tree.has("net") else ""
            raise BenchError(f"{source}: this is a solver file. Give the net that it trains{net} instead.")
        if not tree.has("layer", "layers"):
            raise BenchError(f"{source}: it has no layers. Give a Caffe definition, such as deploy.prototxt.")
        layers = _header_inputs(tree) + read_layers(tree)
    # V0, V1 and hand-written files spell layer types in different letter case and with underscores.
    known = {kind.lower(): kind for kind in (*RULES, *SOURCE_TYPES)}
    layers = [replace(layer, type=known.get(layer.plain_type, layer.type)) for layer in layers]
    return Definition(source, tree, layers)


def _filled(text: str, parameters: Mapping[str, str], source: Path) -> str:
    """Replaces Collective Knowledge (CK) placeholders, written $#NAME#$, with the parameters' values.

    A batch size placeholder that has no value becomes 1.
    """
    places = Counter(name.lower() for name in _PLACEHOLDER.findall(text))
    if unknown := parameters.keys() - places:
        name = min(unknown)
        raise BenchError(
            f"{source}: it has no $#{name}#$ for the parameter of that name.{did_you_mean(name, places)} "
            "Correct [parameters] in workload.toml."
        )
    if sum(places[name] * len(value) for name, value in parameters.items()) > MAX_DEFINITION_BYTES:
        raise BenchError(f"{source}: its parameters take it past the limit for a definition. Shorten them.")
    values = {name: "1" for name in places if name.endswith("batch_size")} | dict(parameters)
    return _PLACEHOLDER.sub(lambda found: values.get(found[1].lower(), found[0]), text)


def placeholders(source: Path) -> set[str]:
    text = read_text(source, "definition", MAX_DEFINITION_BYTES)
    return {name.lower() for name in _PLACEHOLDER.findall(text)}


def _header_inputs(tree: Block) -> list[Layer]:
    """Converts the top-level `input` fields, with `input_dim` or `input_shape`, to an Input layer."""
    names, dims, shapes = tree.texts("input"), tree.all("input_dim"), tree.blocks("input_shape")
    if not names:
        return []
    line = tree.all("input")[0].line
    if dims and not shapes:
        axes, extra = divmod(len(dims), len(names))
        if extra or axes not in (4, 5):
            raise NetError(
                f"there are {len(dims)} input_dim for {len(names)} input. "
                "Give four for each input (five in a 3-D net), or use input_shape.",
                line,
            )
        shapes = [
            Block(tuple(dim._replace(name="dim") for dim in dims[start : start + axes]), line)
            for start in range(0, len(dims), axes)
        ]
    options = Block(tuple(Field("shape", shape, line) for shape in shapes), line)
    return [Layer("input", "Input", (), tuple(names), Block((), line).plus(input_param=options), line)]
