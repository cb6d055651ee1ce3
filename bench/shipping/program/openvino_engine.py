"""Runs a shipped engine on OpenVINO."""

import sys
from typing import Any, Dict, List

import numpy as np

from bench.agent.engine_files import openvino_cache_header

from .settings import CHIP, ENCODER, ENGINE, FOLDER, IS_FROM_ELSEWHERE, LOAD_OPTIONS


def open_blob(name: str) -> Any:
    # OpenVINO imports its model converter if it can, and that reports usage over the network.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    import openvino

    blob = (FOLDER / name).read_bytes()
    if IS_FROM_ELSEWHERE:
        blob = blob[openvino_cache_header(blob)[1] :]
    return openvino.Core().import_model(blob, CHIP, LOAD_OPTIONS)


class Engine:
    def __init__(self) -> None:
        self.model = open_blob(ENGINE)
        self.request = self.model.create_infer_request()

    def run(self, inputs: Dict[str, Any]) -> Dict[str, Any]:
        taken = {name for port in self.model.inputs for name in port.get_names()}
        found = self.request.infer({name: inputs[name] for name in taken.intersection(inputs)})
        outputs = {}
        for port in self.model.outputs:  # an output also bears the names of tensors that were merged into it
            own = port.get_node().friendly_name.rpartition("/sink_port_")[0]
            outputs.update(dict.fromkeys({own} & port.get_names() or port.get_names(), found[port]))
        return outputs


class Decoder:
    """The cache is the state of the request."""

    def __init__(self) -> None:
        self.step = open_blob(ENGINE).create_infer_request()
        if ENCODER:
            self.encoder = open_blob(ENCODER).create_infer_request()

    def start(self, capacity: int, encoder_input: Any = None) -> None:
        self.step.reset_state()
        if ENCODER:
            self.encoder.infer({"encoder_input": encoder_input})
            for name in (name for port in self.step.model_inputs for name in port.get_names()):
                if name.startswith("crossed."):
                    self.step.set_tensor(name, self.encoder.get_tensor(name))

    def feed(self, tokens: List[int], position: int) -> Any:
        """Runs tokens that have `position` others before them, and returns the logits of the last."""
        inputs = {"input_ids": np.array([tokens], np.int64), "beam_idx": np.zeros(1, np.int32)}
        return self.step.infer(inputs)["logits"][0]
