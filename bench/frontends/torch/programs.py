"""Saves a module as a `torch.export` program, which a device can run without the module's own code."""

import copy
import io
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from bench.core.graph import Shape
from bench.frontends.torch.network import Network, evaluating, explained
from bench.frontends.torch.tapping import Tapped

_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class _ByName(nn.Module):
    """Takes fp32 inputs as keywords and returns fp32 outputs by name, whatever type the module works in."""

    def __init__(self, network: Network, dtype: torch.dtype | None, outputs: Collection[str]) -> None:
        super().__init__()
        self.whole, self.training = Tapped(network, copies_outputs=False), False
        self._names, self._dtype, self._outputs = list(network.ports), dtype, outputs
        self.overwritten: Collection[str] = ()  # inputs that the module changes in place

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        given = (inputs[name].clone() if name in self.overwritten else inputs[name] for name in self._names)
        found = self.whole(*(_cast(tensor, torch.float32, self._dtype) for tensor in given))
        return {name: _cast(found[name], self._dtype, torch.float32) for name in self._outputs}


def _cast(tensor: Tensor, old: torch.dtype | None, new: torch.dtype | None) -> Tensor:
    return tensor.to(new) if new and tensor.dtype == old else tensor


def saved_program(
    network: Network, shapes: Mapping[str, Shape], outputs: Collection[str], precision: str, place: str
) -> bytes:
    examples, content = network.examples(shapes), io.BytesIO()
    remedy = "Use fp32 there, or another --device."
    with explained(f"{place}: PyTorch cannot export it in {precision}", remedy), evaluating(network.module):
        trial = {name: tensor.clone() for name, tensor in examples.items()}
        Tapped(network)(*trial.values())
        if dtype := _TYPES.get(precision):
            network = replace(network, module=copy.deepcopy(network.module).to(dtype))
        module = _ByName(network, dtype, outputs)
        module.overwritten = [name for name, tensor in trial.items() if tensor._version]
        program = torch.export.export(module, (), examples, strict=False)
        program.example_inputs = None
        for node in program.graph.nodes:  # these hold the host's paths, and numbers that differ in each run
            node.meta = {key: value for key, value in node.meta.items() if key == "val"}
        torch.export.save(program, content)
    return content.getvalue()
