"""The backend for PyTorch, which runs a program from `torch.export`, eagerly or compiled."""

import gc
import importlib
import importlib.util
import io
import os
import time
from contextlib import suppress
from typing import Any, ClassVar, Dict, List, Mapping, Optional

from .. import hardware
from ..cuda import choose_gpu
from ..errors import Failure, Unsupported
from ..probes import Probe
from ..wire import Fields, Message
from . import settings
from .base import Abilities, Backend, Engine, file_facts, import_runtime
from .decoding import Decoder, Sizes
from .pytorch_decoder import (
    TorchCudaDecoder,
    TorchDecoder,
    TorchPart,
    multiply_with_onednn,
    pack_4_bit_weights,
)
from .pytorch_engines import TorchCpuEngine, TorchCudaEngine, TorchProgram
from .pytorch_kernels import comment_on_cpu_kernels
from .pytorch_probes import probe_module
from .pytorch_settings import (
    LIKELY_ON_A_GPU,
    TUNINGS_IN_4_BITS,
    TUNINGS_ON_A_CPU,
    accept_fp16_inputs,
    channels_last,
    compiler_options,
    give_fp16_outputs,
    share_the_assembler,
    tunings_on_a_gpu,
)
from .settings import Setting

_INSTALL = "Run `pip install 'archbench[torch]'`, or `pip install torch` for the device's Python."
_WHOLE_MODULE = "PyTorch runs the whole module in one type"
_COPIED_BYTES = 2**30
_COPIES = 20
_NOT_FOR_DECODERS = ("fused_attention", "input_type", "output_type")


class PyTorchBackend(Backend):
    package = "torch"
    settings: ClassVar[Mapping[str, Setting]] = {
        "chip": settings.one_of("cpu", "cuda")._replace(is_device_key=True),
        "compile": settings.switch(),
        "autotune": settings.switch(),
        "channels_last": settings.switch(),
        "graph": settings.switch(),
        "overlap": settings.switch(),
        "fused_attention": settings.switch(),  # the host's export obeys it
        "cudnn_attention": settings.switch(),
        "input_type": settings.one_of("fp32", "fp16"),
        "output_type": settings.one_of("fp32", "fp16"),
        **settings.weight_settings(),
    }

    @classmethod
    def wants_nvidia_gpus(cls, options: Fields) -> bool:
        return bool(options.get("chip") == "cuda")

    def __init__(self, options: Fields) -> None:
        self._on_gpu = self.wants_nvidia_gpus(options)
        if self._on_gpu and options.get("gpu") is not None:
            choose_gpu(str(options["gpu"]))
        self._torch = torch = import_runtime("torch", "PyTorch", _INSTALL)
        # Imported now, so that seconds of imports and their memory are not counted as the engine's.
        self._passes = import_runtime("torch.export.passes", "PyTorch's torch.export", "Upgrade PyTorch.")
        for module in ("torch._dynamo", "torch._export.serde.serialize", "torch.export._unlift"):
            with suppress(Exception):  # they are private, and may differ between releases
                importlib.import_module(module)
        torch.set_grad_enabled(False)
        if self._on_gpu:
            self._open_gpu()

    def _open_gpu(self) -> None:
        torch = self._torch
        if not torch.cuda.is_available():
            cause = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            raise Failure(
                f"PyTorch {torch.__version__} {cause}. Check `nvidia-smi -L` and PyTorch's build, or use "
                "--device torch for the CPU."
            )
        self._gpu = gpu = torch.cuda.get_device_properties(0)
        self.gpu_address = "integrated"
        if not hardware.describe()["board"]:
            self.gpu_address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        torch.backends.cudnn.benchmark = True
        share_the_assembler(torch)
        # Creates the context, which is no part of an engine's load time.
        torch.cuda.set_stream(torch.cuda.Stream())

    def abilities(self) -> Abilities:
        version = str(self._torch.__version__)
        shared = Abilities("pytorch", version, graph="pytorch", opset=None, title="PyTorch")
        shared = shared._replace(
            generates="pytorch", takes_ranges=True, has_profiler=True, builds_probes=True
        )
        if not self._on_gpu:
            precisions = ("fp32", *self._halves_on_the_cpu())
            return shared._replace(
                precisions=precisions,
                tunings=TUNINGS_ON_A_CPU,
                likely_tunings=TUNINGS_ON_A_CPU,
                generation_precisions=(*precisions, "int8", "int4"),
                generation_tunings={
                    **dict.fromkeys((*precisions, "int8"), ("compile=on",)),
                    "int4": TUNINGS_IN_4_BITS,
                },
                refusals={
                    "keep_fp32": _WHOLE_MODULE,
                    "graph": "a CPU has no CUDA graphs",
                    "overlap": "a CPU launches no kernels",
                    "cudnn_attention": "a CPU has no cuDNN",
                },
                options=("threads",),
                details={"threads": hardware.usable_cores()},
            )
        gpu = self._gpu
        precisions = ("fp32", "tf32", "fp16", "bf16") if gpu.major >= 8 else ("fp32", "fp16")
        refusals = {"keep_fp32": _WHOLE_MODULE}
        if gpu.major < 9:
            refusals["overlap"] = "kernels overlap only from compute capability 9.0"
        return shared._replace(
            kind="gpu",
            precisions=precisions,
            tunings=tunings_on_a_gpu(can_overlap=gpu.major >= 9),
            likely_tunings=LIKELY_ON_A_GPU,
            generation_precisions=precisions,
            generation_tunings=dict.fromkeys(precisions, ("overlap=off",) if gpu.major >= 9 else ()),
            refusals=refusals,
            telemetry="gpu",
            gpu={
                "gpu": gpu.name,
                "compute_capability": f"{gpu.major}.{gpu.minor}",
                "gpu_memory_bytes": gpu.total_memory,
            },
            details={"cuda": self._torch.version.cuda, "cudnn": self._torch.backends.cudnn.version()},
        )

    def _halves_on_the_cpu(self) -> List[str]:
        """Returns the 16-bit types that this CPU has instructions for. PyTorch would emulate the others."""
        flags = hardware.cpu_flags()
        needs = {"fp16": ("avx512_fp16", "amx_fp16", "asimdhp"), "bf16": ("avx512_bf16", "amx_bf16", "bf16")}
        return [name for name, any_of in needs.items() if flags.intersection(any_of)]

    def build(self, request: Message) -> Engine:
        torch, spec = self._torch, request.fields
        chosen, is_on = settings.chosen(spec), _switches(spec)
        for key in _NOT_FOR_DECODERS:
            if key in chosen and "cache_shapes" in spec:
                raise Unsupported(f"{key} cannot apply to a model that generates. Leave it out")
        self._configure(spec)
        if self._on_gpu:
            # An earlier engine's tensors must be gone before they could be counted as others'.
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
        others_bytes = torch.cuda.memory_allocated() if self._on_gpu else 0
        path, start = spec.get("path"), time.perf_counter()
        facts = dict(
            file_facts(request, "pt2"), bytes=os.path.getsize(path) if path else len(request.payload)
        )
        with open(path, "rb") if path else io.BytesIO(request.payload) as file:
            module = self._module(file, is_on)
        facts["build_seconds"] = facts["load_seconds"] = time.perf_counter() - start
        if "cache_shapes" in spec:
            pack_4_bit_weights(torch, module)
            compiled = self._compiled_step(module, is_on)
            is_plain = compiled is module and not self._on_gpu and spec["precision"] == "fp32"
            if is_plain and "avx2" in hardware.cpu_flags() and torch.backends.mkldnn.is_available():
                multiply_with_onednn(torch, module)
            return TorchPart(module, compiled, facts, others_bytes)
        takes_fp16 = chosen.get("input_type") == "fp16"
        if takes_fp16:
            accept_fp16_inputs(torch, module)
        if chosen.get("output_type") == "fp16":
            give_fp16_outputs(torch, module)
        compiled = self._compiled(module, compiler_options(chosen), is_dynamic="ranges" in spec)
        source = None if compiled is module else module
        program = TorchProgram(torch, compiled, is_on.get("channels_last", False), takes_fp16, source)
        if self._on_gpu:
            return TorchCudaEngine(program, facts, is_on.get("graph", True), others_bytes)
        return TorchCpuEngine(program, facts)

    def probe(self, probe: Probe, spec: Fields) -> Engine:
        self._configure(spec)
        module = probe_module(self._torch, probe, "cuda:0" if self._on_gpu else "cpu")
        program = TorchProgram(self._torch, module, is_channels_last=False)
        engine = TorchCudaEngine(program, {}, True, 0) if self._on_gpu else TorchCpuEngine(program, {})
        engine.set_inputs({})
        return engine

    def _configure(self, spec: Fields) -> None:
        torch = self._torch
        if self._on_gpu:
            is_tf32 = spec.get("precision") == "tf32"
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_tf32
            torch.backends.cuda.enable_cudnn_sdp(_switches(spec).get("cudnn_attention", True))
        else:
            torch.set_num_threads(spec.get("threads") or hardware.usable_cores())

    def decoder(self, engines: Mapping[str, Engine], sizes: Sizes, spec: Fields) -> Decoder:
        if self._on_gpu:
            return TorchCudaDecoder(self._torch, engines, sizes, spec, _switches(spec).get("graph", True))
        return TorchDecoder(self._torch, "cpu", engines, sizes, spec)

    def bandwidth(self) -> Optional[float]:
        if not self._on_gpu:
            return super().bandwidth()
        torch = self._torch
        size = min(_COPIED_BYTES, torch.cuda.mem_get_info()[0] // 4)
        source, target = torch.randint(256, (2, size), dtype=torch.uint8, device="cuda:0")
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        target.copy_(source)
        start.record()
        for _ in range(_COPIES):
            target.copy_(source)
        end.record()
        end.synchronize()
        return float(2 * size * _COPIES * 1000 / start.elapsed_time(end))  # a copy reads and writes

    def _module(self, file: Any, is_on: Mapping[str, bool]) -> Any:
        torch = self._torch
        try:
            program = torch.export.load(file)
        except Exception as error:  # its errors share no other base class
            raise Failure(
                f"PyTorch {torch.__version__} could not load the program ({str(error)[:300]}). Give the "
                "device the host's release of PyTorch."
            ) from None
        if self._on_gpu:
            # The program asserts its tensors' device, and to the compiler "cuda" is not "cuda:0".
            program = self._passes.move_to_device_pass(program, "cuda:0")
        # A view that suited the strides of the export may not suit those of another chip or layout.
        for node in program.graph.nodes:
            if node.target is torch.ops.aten.view.default:
                node.target = torch.ops.aten.reshape.default
        module = program.module(check_guards=False)
        module.validate_inputs = False
        if is_on.get("channels_last"):
            for parameter in module.parameters():
                parameter.data = channels_last(torch, parameter.data)
        return module

    def _compiled(self, module: Any, options: Optional[Dict[str, bool]], is_dynamic: bool) -> Any:
        torch = self._torch
        if options is None:
            return module
        torch.compiler.reset()
        if not self._on_gpu:
            comment_on_cpu_kernels(torch)
        # Freezing folds the weights, as an engine's builder does.
        importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
        return torch.compile(module, options=options, dynamic=is_dynamic)

    def _compiled_step(self, module: Any, is_on: Mapping[str, bool]) -> Any:
        """A step is hundreds of small kernels, which halve a GPU's speed unless they are fused."""
        is_usual = self._on_gpu and importlib.util.find_spec("triton") is not None
        if not is_on.get("compile", is_usual or is_on.get("autotune")):
            return module
        # Tuning also makes a product with one row a plain sum, which fuses with the operators around it.
        is_tuned = is_on.get("autotune", self._on_gpu)
        options = {"max_autotune": is_tuned, "coordinate_descent_tuning": is_tuned}
        if self._on_gpu:
            # These join the writes to the cache into one kernel, and keep attention's sum in one.
            options.update(combo_kernels=True, split_reductions=False)
            options["triton.enable_pdl"] = is_on.get("overlap", self._gpu.major >= 9)
        self._torch.compiler.reset()
        return self._torch.compile(module, options=options, dynamic=False)


def _switches(spec: Fields) -> Dict[str, bool]:
    return {key: value == settings.ON for key, value in settings.chosen(spec).items()}
