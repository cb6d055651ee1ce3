"""python -m benchmarks.trtexec [OPTIONS] PART[=NET]...: bench beside NVIDIA's trtexec, on this machine's GPU.

trtexec builds from the fp32 file that `bench export` writes, and replays a CUDA graph with no copies, as
bench does. In INT8 it is then uncalibrated, so its answers are wrong, and it may leave any layer in fp16. The
part `defaults` therefore also gives it bench's Q/DQ file. Except in the part `builds`, it starts from bench's
timing cache, to lessen the luck in its choice of kernels. The part `placement` needs NVIDIA's ModelOpt.
"""

import argparse
import importlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import onnxruntime

import bench
from bench.agent.cache import Cache
from bench.results.figures import goals
from bench.results.schema import Result
from benchmarks.peers import gpu_to_itself, row
from benchmarks.runtimes import passed

_PRECISIONS = {"fp16": ["--fp16"], "int8": ["--int8", "--fp16"]}
# timm's name and settings for each network that has an export of its own which suits trtexec.
TRACED: dict[str, tuple[str, dict[str, bool]]] = {
    "convnext-t": ("convnext_tiny", {"conv_mlp": True}),
    "swin-t": ("swin_tiny_patch4_window7_224", {}),
    "vit-s": ("vit_small_patch16_224", {}),
}
_PADDED_BY_SHAPE = ("swin-t",)  # their exports work out each padding from a shape, in hundreds of nodes
TIMING = ["--useCudaGraph", "--noDataTransfers", "--useSpinWait", "--warmUp=400", "--duration=1"]


@dataclass(frozen=True)
class Peer:
    options: argparse.Namespace
    net: str
    batch: int

    def ours(self, precision: str, **keywords: Any) -> Result:
        given = {"devices": self.options.device, "precisions": precision, "batches": self.batch}
        return passed(self.net, self.options.out, **given, **keywords)

    def file(self, ending: str) -> Path:
        return Path(self.options.keep, f"{Path(self.net).name}-{self.batch}{ending}")

    def exported(self, ending: str, **keywords: Any) -> Path:
        if not (path := self.file(ending)).exists():
            bench.export(self.net, path, batch=self.batch, weights="seeded", **keywords)
        return path

    @property
    def graph(self) -> Path:
        return self.exported(".onnx")

    @property
    def traced_graph(self) -> Path:
        """One of timm's networks from PyTorch's older exporter, and in the form that suits trtexec best."""
        if not (path := self.file("-traced.onnx")).exists():
            torch, timm = map(importlib.import_module, ("torch", "timm"))
            name, settings = TRACED[self.net]
            module = timm.create_model(name, **settings).eval()
            pictures = torch.randn(self.batch, *module.pretrained_cfg["input_size"])
            torch.onnx.export(module, (pictures,), path, dynamo=False, opset_version=17)
            if self.net in _PADDED_BY_SHAPE:
                _fold_constants(path)
        return path

    @property
    def best_graph(self) -> Path:
        return self.traced_graph if self.net in TRACED else self.rewritten_graph

    @property
    def rewritten_graph(self) -> Path:
        """The graph that bench gives to TensorRT in fp16, with its default rewrites."""
        return self.exported("-fp16.onnx", precision="fp16", target="tensorrt")

    @property
    def approximate_graph(self) -> Path:
        """The same with the approximate GELU, which `bench tune` may choose too."""
        return self.exported("-gelu.onnx", precision="fp16", target="tensorrt", rewrite="gelu")

    @property
    def quantized_graph(self) -> Path:
        return self.exported("-int8.onnx", precision="int8", target="tensorrt")

    def build(self, graph: Path, *flags: str, is_cold: bool = False) -> Path:
        plan = graph.with_name(graph.name + re.sub(r"\W+", "-", "".join(flags)) + ".engine")
        if is_cold or not plan.exists():
            timings = self.file(".timings")
            timings.write_bytes(b"" if is_cold else our_timings())
            shared = [f"--timingCacheFile={timings}"] if timings.stat().st_size else []
            said = self._call(f"--onnx={graph}", f"--saveEngine={plan}", "--buildOnly", *flags, *shared)
            plan.with_suffix(".log").write_text(said)
        return plan

    def median_ms(self, plan: Path) -> float:
        said = self._call(f"--loadEngine={plan}", *TIMING)
        return float(re.findall(r"GPU Compute Time: .*median = ([\d.]+)", said)[-1])

    def throughput(self, plan: Path, streams: int) -> float:
        said = self._call(f"--loadEngine={plan}", f"--streams={streams}", *TIMING)
        return self.batch * float(re.findall(r"Throughput: ([\d.]+) qps", said)[-1])

    def _call(self, *flags: str) -> str:
        with gpu_to_itself(self.options.device):
            return subprocess.check_output(
                [self.options.trtexec, *flags], text=True, stderr=subprocess.STDOUT
            )


def _fold_constants(path: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options, disabled_optimizers=["MatMulAddFusion"])


def our_timings() -> bytes:
    """Returns bench's largest timing cache, as TensorRT wrote it."""
    cache = Cache()
    return max((cache.get(path.name) or b"" for path in cache.folder.glob("*.timings")), key=len, default=b"")


def _beside(peer: Peer, title: str, ours: float | None, theirs: float) -> None:
    row(peer.net, peer.batch, title, f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / (ours or 0):.3f}×")
    figures = {"net": peer.net, "batch": peer.batch, "case": title, "bench": ours, "trtexec": theirs}
    with (peer.options.out / "trtexec.jsonl").open("a") as file:
        print(json.dumps(figures), file=file)


def defaults(peer: Peer) -> None:
    """Median milliseconds of bench's default engine and of trtexec's, and bench's speed against trtexec's."""
    ours = {precision: peer.ours(precision).timing.median_ms for precision in _PRECISIONS}
    for precision, title, graph in (
        ("fp16", "fp16", peer.graph),
        ("int8", "int8, uncalibrated", peer.graph),
        ("int8", "int8, from bench's Q/DQ file", peer.quantized_graph),
    ):
        _beside(peer, title, ours[precision], peer.median_ms(peer.build(graph, *_PRECISIONS[precision])))


def routes(peer: Peer) -> None:
    """Median milliseconds in fp16 of bench's default engine, and of trtexec's from two files."""
    graphs = {"from its own best file": peer.best_graph, "from bench's graph": peer.rewritten_graph}
    ours = peer.ours("fp16").timing.median_ms
    for title, graph in graphs.items():
        _beside(peer, title, ours, peer.median_ms(peer.build(graph, "--fp16")))


def latency(peer: Peer) -> None:
    """Median milliseconds in fp16 of what `bench tune` finds and of trtexec's default."""
    given = {"device": peer.options.device, "budget": peer.options.budget, "out": peer.options.out}
    if not (best := bench.tune(peer.net, precisions="fp16", batches=peer.batch, **given).best):
        sys.exit(f"{peer.net}: no engine passed")
    _beside(peer, best.command, best.timing.median_ms, peer.median_ms(peer.build(peer.graph, "--fp16")))


def throughput(peer: Peer) -> None:
    """Items a second in INT8 with INT8 inputs, on the best of one to three streams: bench, then trtexec."""
    result = peer.ours(
        "int8", options={"input_type": "int8"}, rewrite="shortcuts,strides", streams=(2, 3), profile=True
    )
    plan = peer.build(peer.graph, *_PRECISIONS["int8"], "--inputIOFormats=int8:chw")
    ours = goals()["throughput"].tuned_value(result) or 0
    theirs = max(peer.throughput(plan, streams) for streams in (1, 2, 3))
    row(peer.net, peer.batch, f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.3f}×")


def placed_by_modelopt(peer: Peer) -> Path:
    if not (graph := peer.file("-modelopt.onnx")).exists():
        importlib.import_module("modelopt.onnx.quantization").quantize(
            str(peer.graph),
            calibration_data=bench.load_workload(peer.net).inputs(peer.batch),
            calibration_method="max",
            calibration_eps=["cpu"],
            high_precision_dtype="fp32",  # TensorRT 8 reads no fp16 scales
            output_path=str(graph),
            log_level="ERROR",
        )
    return graph


def placement(peer: Peer) -> None:
    """Median milliseconds of bench's engines, beside that of the Q/DQ nodes which ModelOpt places."""
    theirs = peer.median_ms(peer.build(placed_by_modelopt(peer), *_PRECISIONS["int8"]))
    for precision in _PRECISIONS:
        _beside(peer, precision, peer.ours(precision).timing.median_ms, theirs)


def build_seconds(log: str) -> float:
    """The seconds that trtexec prints include the start of its builder, so this reads its log's times."""
    stamps = re.findall(r"^\[(.*?)\] \[I\] (?:Start parsing|Engine built)", log, re.MULTILINE)
    start, end = (datetime.strptime(stamp, "%m/%d/%Y-%H:%M:%S") for stamp in stamps)
    return (end - start).total_seconds()


def builds(peer: Peer) -> None:
    """Seconds for a build in fp16 with no timing cache: bench, then trtexec. Clear bench's cache first.

    Both figures leave out the start of the builder, which takes about ten seconds.
    """
    theirs = build_seconds(peer.build(peer.graph, "--fp16", is_cold=True).with_suffix(".log").read_text())
    _beside(peer, "fp16", peer.ours("fp16").engine.build_seconds, theirs)


PARTS: dict[Callable[[Peer], None], dict[str, int]] = {
    defaults: {"resnet50": 8, "mobilenet": 8, "vit-s": 8},
    routes: dict.fromkeys(TRACED, 8),
    latency: {"resnet50": 32, "vit-s": 8},
    throughput: {"resnet50": 256},
    placement: {"vit-s": 64, "bert-base": 64},
    builds: {"mobilenetv3": 8},
}


def main() -> None:
    by_name = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", metavar="PART[=NET]", help=f"Of {', '.join(by_name)}.")
    parser.add_argument("--device", default="local")
    parser.add_argument("--trtexec", default="trtexec")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--keep", type=Path, help="A folder that keeps trtexec's engines for another run.")
    parser.add_argument("--budget", type=float, default=300, help="Seconds for tuning each net.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.keep = options.keep or folder
        for name, _, only in (asked.partition("=") for asked in options.parts):
            if name not in by_name or only not in ("", *PARTS[by_name[name]]):
                parser.error(f"there is no part {name}, or it has no such net")
            print(f"\n{by_name[name].__doc__}\n")
            for net, batch in PARTS[by_name[name]].items():
                if only in ("", net):
                    by_name[name](Peer(options, net, batch))


if __name__ == "__main__":
    main()
