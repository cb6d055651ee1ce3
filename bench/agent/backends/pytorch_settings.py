"""Says what the PyTorch backend's settings do to a program, and which of them `bench tune` tries."""

import os
from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Tuple

from .settings import ON

TUNINGS_ON_A_CPU = ("channels_last=on", "compile=on")
TUNINGS_IN_4_BITS = ("compile=on", "scheme=gptq", "scheme=gptq group_size=64")
# A compilation takes about a minute, so all that usually gains is in the first.
LIKELY_ON_A_GPU = (
    "compile=on",
    "channels_last=on",
    "input_type=fp16 output_type=fp16",
    "fused_attention=on cudnn_attention=off",  # for windows such as Swin's, on which cuDNN is slow
)


def tunings_on_a_gpu(can_overlap: bool) -> Tuple[str, ...]:
    """Autotuning takes minutes, so it comes after the changes that take one plain compilation each."""
    overlap = ("overlap=on",) if can_overlap else ()
    return (*LIKELY_ON_A_GPU, "fused_attention=on", *overlap, "autotune=on", "fused_attention=off")


def channels_last(torch: Any, tensor: Any) -> Any:
    """`contiguous` would leave depthwise and 1x1 weights as they are, and so ask for the other layout."""
    return tensor.to(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def compiler_options(chosen: Mapping[str, str]) -> Optional[Dict[str, bool]]:
    """Returns Inductor's options for a network that does not generate, or None if it is not compiled."""
    options: Dict[str, bool] = {}
    if chosen.get("autotune") == ON:  # this is what PyTorch calls max-autotune-no-cudagraphs
        options.update(max_autotune=True, coordinate_descent_tuning=True)
    if chosen.get("overlap") == ON:
        options["triton.enable_pdl"] = True
    return options if options or chosen.get("compile") == ON else None


def share_the_assembler(torch: Any) -> None:
    """Some builds of PyTorch bring their own ptxas, and give it only to the compiler's worker processes.

    The main process then misses their cache, so autotuning compiles every kernel again, one at a time.
    """
    assembler = Path(torch.__file__).parent / "bin" / "ptxas"
    if assembler.is_file():
        os.environ.setdefault("TRITON_PTXAS_PATH", str(assembler))


def accept_fp16_inputs(torch: Any, module: Any) -> None:
    """The program converts its inputs to its own type, but first asserts that they are fp32."""
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.aten._assert_tensor_metadata.default
    ):
        module.graph.erase_node(node)
    module.recompile()


def give_fp16_outputs(torch: Any, module: Any) -> None:
    """Makes the program's last conversions give fp16, so that an fp16 program skips them."""
    for node in module.graph.find_nodes(op="output")[0].all_input_nodes:
        if node.target is torch.ops.aten.to.dtype and len(node.users) == 1 and node.args[1] == torch.float32:
            node.update_arg(1, torch.float16)
    module.recompile()
