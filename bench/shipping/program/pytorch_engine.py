"""Runs a shipped engine on PyTorch."""

from typing import Any, Dict, List

import numpy as np
import torch

from bench.agent.backends.pytorch_decoder import pack_4_bit_weights
from bench.agent.backends.pytorch_settings import (
    accept_fp16_inputs,
    channels_last,
    give_fp16_outputs,
    share_the_assembler,
)

from .settings import (
    ALLOWS_TF32,
    CACHE_SHAPES,
    CACHE_TYPE,
    CHIP,
    COMPILER_OPTIONS,
    ENCODER,
    ENGINE,
    FOLDER,
    GIVES_FP16,
    IS_4_BIT,
    IS_CHANNELS_LAST,
    IS_COMPILED,
    IS_ON_NVIDIA,
    SKIPS_CUDNN_ATTENTION,
    TAKES_FP16,
    THREADS,
)


def open_program(name: str) -> Any:
    torch.set_grad_enabled(False)
    if THREADS:
        torch.set_num_threads(THREADS)
    with (FOLDER / name).open("rb") as file:
        program = torch.export.load(file)
    if IS_ON_NVIDIA:
        from torch.export.passes import move_to_device_pass

        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = ALLOWS_TF32
        torch.backends.cudnn.benchmark = True
        share_the_assembler(torch)
        program = move_to_device_pass(program, CHIP)
    if SKIPS_CUDNN_ATTENTION:
        torch.backends.cuda.enable_cudnn_sdp(False)
    for node in program.graph.nodes:  # a view that suited the export may not suit this chip's strides
        if node.target is torch.ops.aten.view.default:
            node.target = torch.ops.aten.reshape.default
    module: Any = program.module(check_guards=False)
    module.validate_inputs = False
    if IS_4_BIT:
        pack_4_bit_weights(torch, module)
    return module


class Engine:
    """The program itself converts its inputs and outputs to and from the precision that it computes in."""

    def __init__(self) -> None:
        self.module = open_program(ENGINE)
        if IS_CHANNELS_LAST:
            for parameter in self.module.parameters():
                parameter.data = channels_last(torch, parameter.data)
        if TAKES_FP16:
            accept_fp16_inputs(torch, self.module)
        if GIVES_FP16:
            give_fp16_outputs(torch, self.module)
        if IS_COMPILED:
            torch._inductor.config.freezing = True  # folds the weights
            self.module = torch.compile(self.module, options=COMPILER_OPTIONS)

    def run(self, inputs: Dict[str, Any]) -> Dict[str, Any]:
        tensors = {name: torch.from_numpy(np.array(own, order="C")).to(CHIP) for name, own in inputs.items()}
        if TAKES_FP16:
            tensors = {
                name: own.half() if own.dtype == torch.float32 else own for name, own in tensors.items()
            }
        if IS_CHANNELS_LAST:
            tensors = {name: channels_last(torch, tensor) for name, tensor in tensors.items()}
        outputs = self.module(**tensors)
        if GIVES_FP16:
            outputs = {
                name: own.float() if own.dtype == torch.float16 else own for name, own in outputs.items()
            }
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}


class Decoder:
    def __init__(self) -> None:
        self.step = open_program(ENGINE)
        if ENCODER:
            self.encoder = open_program(ENCODER)

    def start(self, capacity: int, encoder_input: Any = None) -> None:
        """Makes an empty cache, which each step writes in place."""
        dtype = getattr(torch, CACHE_TYPE)
        self.cache = [
            torch.zeros(1, heads, capacity, width, dtype=dtype, device=CHIP) for heads, width in CACHE_SHAPES
        ]
        self.crossed: List[Any] = []
        if ENCODER:
            self.crossed = [own.contiguous() for own in self.encoder(torch.tensor(encoder_input).to(CHIP))]

    def feed(self, tokens: List[int], position: int) -> Any:
        """Runs tokens that have `position` others before them, and returns the logits of the last."""
        ids, place = torch.tensor([tokens], device=CHIP), torch.tensor(position, device=CHIP)
        return self.step(ids, place, self.cache, self.crossed)[0].float().cpu().numpy()
