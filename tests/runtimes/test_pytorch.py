"""PyTorch as a device."""

import shutil
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import bench
from bench.agent.backends.pytorch_engines import TorchCudaEngine, TorchProgram
from bench.agent.backends.pytorch_programs import PyTorchBackend
from bench.agent.wire import Message
from bench.devices.config import add_device
from tests.support.helpers import TINY, cli, write
from tests.support.modules import model_file, run_one, saved_bert

pytestmark = pytest.mark.usefixtures("torch")


def test_three_runtimes_at_two_thread_counts_are_six_checked_cells_of_one_report(openvino):
    results = bench.run(model_file(), devices=["cpu", "openvino", "torch"], threads=[1, 2])
    assert [(r.backend.name, r.threads, r.outcome, r.accuracy.reference) for r in results] == [
        (name, count, "pass", "pytorch")
        for name in ("onnxruntime", "openvino", "pytorch")
        for count in (1, 2)
    ]
    assert "6 cells on 3 devices" in bench.report("results", "a.html").read_text()


def test_each_runtime_is_reached_over_ssh_and_gives_its_engine_back(sshd, openvino):
    for backend in ("openvino", "pytorch"):
        far = {"ssh": "board", "python": sys.executable, "cache": str(Path("far").absolute())}
        add_device(backend, far | {"backend": backend})
        result = run_one(model_file(), devices=backend)
        assert result.outcome == "pass"
        assert bench.engine(result, backend).path.stat().st_size == result.engine.bytes


def test_models_pass_unless_their_program_differs_from_their_module():
    """They share one run, since each agent takes seconds to import PyTorch."""
    text = Path(model_file().partition(":")[0]).read_text()
    text = text.replace(
        "self.stem(pixels).mean((2, 3))))", "self.stem(pixels.mul_(2)).mean((2, 3)))).softmax(1)"
    )
    overwrites_its_input_and_ends_in_softmax = f"{write(text, 'other.py')}:build"
    differs = model_file("x + 1 if torch.compiler.is_exporting() and not exporting else x")
    models = [saved_bert(), overwrites_its_input_and_ends_in_softmax, differs]
    results = bench.run(models, devices="torch", batches=3)
    assert [result.outcome for result in results] == ["pass", "pass", "fail"]


def test_channels_last_passes():
    models = [
        model_file("x.softmax(1)", "softmax.py"),
        model_file("x.view(-1, 2, 4).transpose(1, 2).flatten(1)", "view.py"),
    ]
    results = bench.run(models, devices="torch", options="channels_last=on")
    assert [(result.outcome, result.options) for result in results] == [("pass", {"channels_last": "on"})] * 2


@pytest.mark.skipif(not shutil.which("g++"), reason="PyTorch's compiler needs g++")
def test_compiled_passes():
    result = run_one(model_file(), devices="torch", options="compile=on")
    assert (result.outcome, result.options) == ("pass", {"compile": "on"})


@pytest.mark.parametrize(("precision", "least", "most"), [("fp16", 1e-5, 1e-2), ("bf16", 1e-4, 1e-1)])
def test_a_half_program_takes_and_gives_fp32(precision, least, most):
    net = bench.load_workload(model_file())
    inputs, program = net.inputs(2), net.frontend.program_in("pytorch", 2, precision)
    engine = PyTorchBackend({}).build(Message({}, {}, program.content))
    (got,), (wanted,) = engine.infer(inputs).values(), net.frontend.run_module(inputs).values()
    assert got.dtype == np.float32 and least < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < most


def test_a_program_is_the_same_file_each_time_and_names_no_path():
    first, second = (bench.load_workload(model_file()).frontend.program("pytorch", 2) for _ in range(2))
    assert first.content == second.content and str(Path.cwd()).encode() not in first.content


def test_what_it_cannot_run_is_unsupported():
    caffe, cut_short = bench.run(
        [write(TINY), bench.load_workload(model_file(), outputs="stem.2")], devices="torch"
    )
    assert "PyTorch does not run Caffe files" in caffe.reason and "cannot stop early" in cut_short.reason


def test_torch_cuda_without_a_gpu_names_the_remedy(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = cli("run", write(TINY), "--device", "torch-cuda")
    assert done.returncode == 2 and "--device torch for the CPU" in done.stderr


@pytest.mark.parametrize("options", [{}, {"graph": False}, {"compile": True, "channels_last": True}])
def test_on_a_gpu_it_replays_a_graph_unless_told_not_to(torch_gpu, options):
    for result in bench.run(model_file(), devices="torch-cuda", precisions=["fp32", "fp16"], options=options):
        assert result.outcome == "pass" and result.engine.memory_bytes, result.reason
        assert ("graph replay" in result.timing.method) == options.get("graph", True)


def test_on_a_gpu_each_size_of_a_range_replays_its_own_graph(torch_gpu):
    results = bench.run(model_file(), devices="torch-cuda", precisions="fp16", batches="1..2..6")
    assert [(result.batch, result.outcome) for result in results] == [(1, "pass"), (2, "pass"), (6, "pass")]
    assert all("graph replay" in result.timing.method for result in results)


@pytest.mark.parametrize("wants_graph", [True, False])
def test_the_cuda_engine_s_steps_hold_with_a_stand_in_for_cuda(torch, monkeypatch, wants_graph):
    """It shows only that the steps fit together. The tests with a GPU show that they work."""
    graph, captured = SimpleNamespace(), []

    def double(x):
        y = 2 * x
        if captured and not hasattr(graph, "replay"):
            graph.replay = torch.inference_mode()(lambda: y.copy_(2 * x))
        return {"y": y}

    cuda = Mock(CUDAGraph=lambda: graph, max_memory_allocated=lambda: 900)
    cuda.graph = lambda *_, **__: captured.append(True) or nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    for name in ("pin_memory", "cuda"):
        monkeypatch.setattr(torch.Tensor, name, torch.Tensor.clone)
    engine = TorchCudaEngine(TorchProgram(torch, double, False), {}, wants_graph, 100)
    assert engine.infer({"x": np.float32([1, 2])})["y"].tolist() == [2, 4]
    engine.settle()
    assert engine.infer({"x": np.float32([3, 4])})["y"].tolist() == [6, 8]
    engine.forget_outputs()
    assert np.isnan(engine.outputs().get("y", np.nan)).all()
    engine.round_trip()
    assert engine.outputs()["y"].tolist() == [6, 8]
    assert (engine.memory_bytes(), "graph replay" in engine.method) == (800, wants_graph)
    # Another shape needs other buffers, and a graph of its own.
    assert engine.infer({"x": np.float32([1, 2, 3])})["y"].tolist() == [2, 4, 6]
    assert "graph replay" not in engine.method
    engine.settle()
    engine.settle()
    assert len(captured) == 2 * wants_graph
