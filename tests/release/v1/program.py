"""A user's program, written against the functions and flags that the first release documents.

Do not adapt it to later changes. It runs in a copy of this folder, with labelled pictures in set/.
"""

import json
import subprocess
import sys
from pathlib import Path

import bench


def command(line, status=0):
    done = subprocess.run([sys.executable, "-m", "bench", *line.split()], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout


net = bench.load_workload(
    "colours/deploy.prototxt",
    weights="colours/colours.caffemodel",
    input_shapes=["1x3x8x8"],
    outputs=["fc"],
    stages=[],
    preprocessing={"size": "8", "mean": "104,117,123"},
)
assert net.to_onnx(batch=8).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 8

plain, quantised = bench.run(
    [net],
    devices=["desk"],
    precisions=["fp32", "int8"],
    batches=[2],
    effort="quick",
    out="new",
    resume=True,
    timeout=600,
    data="set",
    calibrator="max",
    keep_fp16=["fc"],
    keep_fp32=[],
    max_error=0.5,
    builds=1,
    streams=[],
    profile=True,
)
assert plain.timing.median_ms > 0 and plain.accuracy.verdict == quantised.accuracy.verdict == "pass"
assert plain.accuracy.top1 == plain.to_dict()["accuracy"]["data"]["reference"]["top1"] == 100
assert (quantised.effort, quantised.quantization.kept_layers) == ("quick", ["fc"])

assert bench.report(bench.load_results("stored"), "report.html", baseline="colours").exists()
assert not bench.compare("stored", "stored", threshold=3).has_regressed
assert bench.diagnose(net, device="cpu", precision="fp32", batch=1, effort="quick").conclusion
assert not bench.sweep("kernels.toml", device="cpu", precision="fp32", effort="quick", out="new").has_failed
bench.calibrate("colours", "new.scales", calibration="set", calibrator="entropy")
assert bench.fetch("colours").name == "colours.caffemodel"
bench.add(bench.pack(bench.new(net, "mine", tags=["toy"])), name="theirs")
bench.remove("theirs")
try:
    bench.run("no-such-net")
except bench.BenchError as error:
    assert "no-such-net" in str(error)
else:
    raise AssertionError("Bad input must raise BenchError.")

flags = "--device cpu --int8 --batch 1 --calibration colours.scales --keep-fp32 fc --effort QUICK"
(result,) = json.loads(command(f"run colours {flags} --mean 104,117,123 --size 8 --out new --json"))
assert (result["status"], result["keep_fp32"], result["effort"]) == ("ok", ["fc"], "quick")
assert json.loads(command("show colours --batch 3 --output pool --json"))["outputs"] == {"pool": [3, 3, 1, 1]}
assert not json.loads(command("compare stored stored --fail-on-regression --json"))["has_regressed"]
command("export colours -o net.onnx --opset 11")
command("report stored new -o summary.md")
assert Path("net.onnx").exists() and "colours" in Path("summary.md").read_text()
command("run colours --batch 0", status=2)
