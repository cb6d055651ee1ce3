import hashlib
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import bench
from bench.data.dataset import Dataset
from tests.support.caffemodels import caffemodel
from tests.support.helpers import TINY, cli, data, layer, run_onnx, write
from tests.support.onnx_nets import weights

MODEL = caffemodel({"conv": [weights(4, 3, 3, 3), weights(4)], "fc": [weights(5, 144), weights(5)]})
CHECKSUM = "sha256:" + hashlib.sha256(MODEL).hexdigest()


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        body = {"/page": b"<!DOCTYPE html>", "/other": MODEL[::-1], "/huge": MODEL * 200}.get(
            self.path, MODEL
        )
        self.send_response({"/moved": 302, "/gone": 404}.get(self.path, 200))
        self.send_header("Location", "/w.caffemodel")
        if self.path != "/huge":
            self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:99] if self.path == "/cut" else body)

    def log_message(self, *message):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.requests = 0
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


def package(server, path, checksum=CHECKSUM):
    write(TINY, "mine/deploy.prototxt")
    url = path if ":" in path else f"http://127.0.0.1:{server.server_port}/{path}"
    write(f'[weights]\nurl = "{url}"\nbytes = {len(MODEL)}\nchecksum = "{checksum}"', "mine/workload.toml")
    return "mine"


@pytest.mark.slow
def test_fetched_weights_are_used_checked_and_not_fetched_twice(server):
    with pytest.raises(bench.BenchError, match="Run: bench fetch mine"):
        bench.load_workload(package(server, "moved", CHECKSUM.upper()), "trained")
    assert cli("fetch", "mine").returncode == 0
    results = bench.run(["mine", "mine"], weights="trained", devices="cpu")
    assert [(r.outcome, r.workload.weights) for r in results] == [("pass", "moved")] * 2
    assert "--weights trained" in results[0].command
    path = bench.fetch("mine")
    assert (path.read_bytes(), server.requests) == (MODEL, 2)
    path.write_bytes(MODEL[:-1])
    shown = []
    assert bench.fetch("mine", lambda *progress: shown.append(progress)).read_bytes() == MODEL
    assert shown[-1] == (len(MODEL), len(MODEL))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "checksum", "cause"),
    [
        ("other", CHECKSUM, "nothing was kept.*expected sha256:"),
        ("gone", CHECKSUM, "404"),
        ("cut", "", "failed.*--weights FILE"),
        ("page", "", "/page: this file is an HTML page"),
        ("huge", "", "over 3,"),
        ("w", "crc:12", "Write it as sha256:HEX"),
        ("file:///w.caffemodel", "", "http or https"),
    ],
)
def test_a_bad_download_leaves_nothing(server, path, checksum, cause):
    with pytest.raises(bench.BenchError, match=cause):
        bench.fetch(package(server, path, checksum))
    assert not [file for file in Path(".data").rglob("*") if file.is_file()]


@pytest.mark.slow
def test_a_workload_with_no_address_or_no_checksum_says_so(server):
    assert "gives no address" in cli("fetch", "fpn-seg").stderr
    assert "cannot be verified" in cli("fetch", package(server, "w", "")).stderr


def test_pytorch_s_batch_norm_fills_two_layers():
    state = {"running_mean": 1, "running_var": 4, "weight": 6, "bias": 0.5, "num_batches_tracked": 7}
    save_file({f"a.bn.{kind}": np.float16([value]) for kind, value in state.items()}, "w.safetensors")
    text = data(1, 1, 1, 1) + layer("BatchNorm", name="a.bn")
    text += layer("Scale", "scale_param { bias_term: true }", "out", name="a.bn/scale")
    model = bench.load_workload(write(text), "w.safetensors").to_onnx()
    assert run_onnx(model, {"data": np.float32([[[[3]]]])})["out"].item() == pytest.approx(6.5, abs=1e-4)
    with pytest.raises(bench.BenchError, match="not a whole safetensors file"):
        bench.load_workload("net.prototxt", write(Path("w.safetensors").read_bytes()[:-1], "cut.safetensors"))


@pytest.mark.skipif(not os.environ.get("BENCH_TIMM"), reason="opt-in: set BENCH_TIMM to a Python with timm")
def test_resnet50_s_logits_are_timm_s_own(shared):
    script = """
import sys, numpy, PIL.Image, timm, torch
model = timm.create_model("resnet50.a1_in1k", checkpoint_path=sys.argv[1]).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
inputs = torch.stack([prepare(PIL.Image.open(path).convert("RGB")) for path in sys.argv[2:]])
numpy.savez("timm.npz", inputs=inputs.numpy(), logits=model(inputs).detach().numpy())
"""
    path, folder = bench.fetch("resnet50-timm"), shared / "data/imagenet-500"
    workload = bench.load_workload("resnet50-timm", "trained")
    dataset = Dataset(folder, workload, 1000)
    pictures = [folder / item.name for item in dataset.items[:32]]
    subprocess.run([os.environ["BENCH_TIMM"], "-c", script, path, *pictures], check=True)
    theirs, inputs = np.load("timm.npz"), next(dataset.batches(32, {})).tensor
    logits = run_onnx(workload.to_onnx(32), {"data": inputs})["fc"]
    print("largest differences:", abs(inputs - theirs["inputs"]).max(), abs(logits - theirs["logits"]).max())
    np.testing.assert_allclose(inputs, theirs["inputs"], atol=1e-5)
    np.testing.assert_allclose(logits, theirs["logits"], atol=1e-3)
