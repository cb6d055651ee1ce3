"""A network, straight from its library, through torch.compile.

On a GPU it is in fp16, inputs included, and is replayed as a CUDA graph. On a CPU it is in fp32. It always
has channels last, frozen weights and cuDNN's own search.
"""

import argparse
import importlib
import json
import os
import statistics
import sys
import time
import tomllib
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench.agent.backends.pytorch_settings import share_the_assembler

MODERN = Path(__file__).parents[2] / "workloads" / "modern"
TOKENS = 128
SECONDS = 1
BURST = 20
# Inductor's options for each part of a mode. `fused` gives timm's models the attention that it calls
# experimental, by another kernel than cuDNN's, and `plain` takes the fused attention from any model. `tanh`
# approximates each GELU, as bench's rewrite `gelu` does.
PARTS: dict[str, dict[str, bool]] = {
    "default": {},
    "autotune": {"max_autotune": True, "coordinate_descent_tuning": True},
    "pdl": {"triton.enable_pdl": True},
    "fused": {},
    "plain": {},
    "tanh": {},
}


def mode(text: str) -> str:
    if unknown := set(text.split("+")) - PARTS.keys():
        raise argparse.ArgumentTypeError(
            f"a mode has no part {min(unknown)}. Join some of {', '.join(PARTS)} by +"
        )
    return text


def from_timm(name: str, batch: int) -> tuple[Any, dict[str, Any]]:
    torch, timm = map(importlib.import_module, ("torch", "timm"))
    module = timm.create_model(name)
    return module, {"x": torch.randn(batch, *module.pretrained_cfg["input_size"])}


def from_transformers(folder: Path, batch: int, parts: list[str]) -> tuple[Any, dict[str, Any]]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    config = transformers.AutoConfig.from_pretrained(folder)
    attention = "eager" if "plain" in parts else "sdpa"
    module = transformers.AutoModel.from_config(config, attn_implementation=attention)
    if module.main_input_name == "pixel_values":
        pictures = [torch.randint(256, (3, 224, 224), dtype=torch.uint8)] * batch
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        return module, {"pixel_values": processor(pictures, return_tensors="pt").pixel_values}
    ids = torch.randint(5, config.vocab_size, (batch, TOKENS))
    masks = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    return module, {"input_ids": ids, **masks}


def network(torch: Any, name: str, batch: int, parts: list[str], chip: str) -> tuple[Any, dict[str, Any]]:
    """Returns the module and its inputs, on the CPU. `name` is in the set, timm:NAME or a model's folder."""
    folder, dtype = Path(name), torch.float16 if chip == "cuda" else torch.float32
    if (MODERN / name).is_dir():
        folder = MODERN / name
    for file in folder.glob("workload.toml"):
        name = tomllib.loads(file.read_text())["definition"]
    if name.startswith("timm:"):
        os.environ["TIMM_FUSED_ATTN"] = "0" if "plain" in parts else "2" if "fused" in parts else "1"
        module, inputs = from_timm(name.removeprefix("timm:"), batch)
    else:
        module, inputs = from_transformers(folder, batch, parts)
    for key, tensor in inputs.items():
        if tensor.is_floating_point():
            inputs[key] = tensor.to(dtype, memory_format=torch.channels_last)
    for path, layer in list(module.named_modules()) if "tanh" in parts else ():
        if type(layer).__name__ in ("GELU", "GELUActivation"):  # each library has its own class
            module.set_submodule(path, torch.nn.GELU("tanh"))
    return module.eval().to(dtype, memory_format=torch.channels_last), inputs


def cpu_ms(torch: Any, infer: Callable[[], None]) -> float:
    timer = importlib.import_module("torch.utils.benchmark").Timer
    timed = timer("infer()", globals={"infer": infer}, num_threads=torch.get_num_threads())
    return 1000 * float(timed.blocked_autorange(min_run_time=SECONDS).median)


def gpu_ms(torch: Any, infer: Callable[[], None], prints_kernels: bool) -> float:
    """Times each replay with CUDA events, in bursts that keep the GPU's queue full."""
    with torch.no_grad():
        for _ in range(3):
            infer()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            infer()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(BURST + 1)]
    times, began = list[float](), time.perf_counter()
    while time.perf_counter() - began < SECONDS:
        for mark in marks:
            graph.replay()
            mark.record()
        torch.cuda.synchronize()
        times += map(torch.cuda.Event.elapsed_time, marks, marks[1:])
    if prints_kernels:
        try:
            print_slowest_kernels(torch, graph.replay)
        except RuntimeError as error:  # the time still stands
            print(f"The profiler failed: {error}", file=sys.stderr)
    return statistics.median(times[len(times) // 4 :])  # the first quarter warms up


def print_slowest_kernels(torch: Any, replay: Callable[[], None]) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(BURST):
            replay()
        torch.cuda.synchronize()
    times = defaultdict(list)
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.time_range.elapsed_us() / 1000)
    for name in sorted(times, key=lambda name: -sum(times[name]))[:10]:
        print(
            f"{sum(times[name]) / BURST:.4f} ms in {len(times[name]) / BURST:3.0f} launches of {name[:150]}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("batch", type=int)
    parser.add_argument(
        "mode", nargs="?", default="default", type=mode, help=f"{', '.join(PARTS)}, joined by +"
    )
    parser.add_argument("--chip", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--kernels", action="store_true", help="Also print the GPU's ten slowest kernels.")
    parser.add_argument(
        "--wait",
        action="store_true",
        help="Once it is loaded, print a line, and go on only if one is typed.",
    )
    asked = parser.parse_args()
    parts, torch = asked.mode.split("+"), importlib.import_module("torch")

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    share_the_assembler(torch)
    importlib.import_module("torch._inductor.config").freezing = True  # type: ignore[attr-defined]
    module, inputs = network(torch, asked.name, asked.batch, parts, asked.chip)
    options = {key: value for part in parts for key, value in PARTS[part].items()}
    if asked.wait:
        print("loaded", flush=True)
        if not sys.stdin.readline():
            return
    torch.backends.cuda.enable_cudnn_sdp("fused" not in parts)
    module, inputs = module.to(asked.chip), {key: tensor.to(asked.chip) for key, tensor in inputs.items()}
    infer, began = (
        partial(torch.compile(module, options=options, dynamic=False), **inputs),
        time.perf_counter(),
    )
    infer()
    figures = {
        "mode": asked.mode,
        "compile_seconds": time.perf_counter() - began,
        "version": torch.__version__,
        "ms": cpu_ms(torch, infer) if asked.chip == "cpu" else gpu_ms(torch, infer, asked.kernels),
    }
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
