"""The settings of the PyTorch backend that change its program, and what `bench tune` tries of them."""

import io
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import bench
from bench.agent.backends.pytorch_programs import PyTorchBackend
from bench.agent.backends.pytorch_settings import (
    LIKELY_ON_A_GPU,
    channels_last,
    compiler_options,
    share_the_assembler,
    tunings_on_a_gpu,
)
from bench.agent.wire import Message
from bench.core.options import BuildOptions
from bench.devices.connection import Connection, Description
from bench.running.plan import load_workloads, plan_study
from bench.study.files import studies_of
from bench.tuning.goals import Aim, Judge
from bench.tuning.search import Search, Space
from tests.support.made_up import made_up
from tests.support.modules import model_file, run_one, saved_bert
from tests.support.shipped import assert_checks

pytestmark = pytest.mark.usefixtures("torch")


def engine_of(program, *settings):
    return PyTorchBackend({}).build(Message({"settings": settings, "threads": 1}, {}, program.content))


def has_fused_attention(torch, program):
    return "scaled_dot_product_attention" in str(torch.export.load(io.BytesIO(program.content)).graph)


@pytest.mark.slow
def test_a_transformer_has_its_library_s_fused_attention_which_obeys_the_mask(torch):
    net = bench.load_workload(saved_bert())
    inputs = net.inputs(2)
    inputs["attention_mask"] = np.ones_like(inputs["attention_mask"])
    inputs["attention_mask"][0, 5:] = 0
    wanted = net.frontend.run_module(inputs)["logits"]
    for settings, is_fused in (({}, True), ({"fused_attention": "off"}, False)):
        program = net.frontend.for_settings(settings).program("pytorch", 2)
        assert has_fused_attention(torch, program) == is_fused
        assert net.frontend.ignores({"fused_attention": "on" if is_fused else "off"}) == is_fused
        np.testing.assert_allclose(engine_of(program).infer(inputs)["logits"], wanted, atol=1e-4)
        # The ONNX graph and the reference still need the plain attention.
        assert net.frontend.network.module.config._attn_implementation == "eager"


@pytest.mark.slow
def test_attention_that_timm_leaves_plain_can_be_fused(torch):
    swin = pytest.importorskip("timm.models.swin_transformer")
    block = swin.WindowAttention(dim=8, num_heads=2, window_size=2)
    frontend = bench.load_workload((block, (torch.zeros(2, 4, 8),))).frontend
    assert has_fused_attention(torch, frontend.for_settings({"fused_attention": "on"}).program("pytorch", 2))
    assert not has_fused_attention(torch, frontend.program("pytorch", 2))
    assert frontend.ignores({"fused_attention": "off"}) and not frontend.ignores({"fused_attention": "on"})


@pytest.mark.slow
def test_fp16_inputs_and_outputs_leave_no_conversion_and_the_same_answers(torch):
    net = bench.load_workload(model_file())
    inputs, program = net.inputs(2), net.frontend.program_in("pytorch", 2, "fp16")
    (wanted,) = engine_of(program).infer(inputs).values()
    engine = engine_of(program, "input_type=fp16", "output_type=fp16")
    engine.set_inputs(inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.enqueue()
    conversions = [event for event in profile.events() if event.name == "aten::to" and not event.cpu_parent]
    assert [event.cpu_children for event in conversions] == [[], []]
    (got,) = engine.outputs().values()
    assert got.dtype == np.float32 and np.array_equal(got, wanted)


def test_tuning_on_a_gpu_ends_at_pytorch_s_own_best_mode_and_more(torch):
    from torch._inductor import list_mode_options, list_options

    tunings = [BuildOptions(settings=tuple(pairs.split())).chosen for pairs in tunings_on_a_gpu(True)]
    options = compiler_options({key: value for tuning in tunings for key, value in tuning.items()})
    assert options == list_mode_options("max-autotune-no-cudagraphs") | {"triton.enable_pdl": True}
    assert set(options) <= set(list_options())
    for tuning in tunings:
        assert all(PyTorchBackend.settings[key].spell(value) == value for key, value in tuning.items())
    assert "overlap" not in " ".join(tunings_on_a_gpu(False))
    assert set(LIKELY_ON_A_GPU) < set(tunings_on_a_gpu(False))


@pytest.mark.parametrize("settings", [{"kernel_size": 1}, {"kernel_size": 3, "groups": 4}])
def test_channels_last_restrides_depthwise_and_1x1_weights_as_a_module_s_own_method_does(torch, settings):
    layer = torch.nn.Conv2d(4, 4, **settings)
    strides = channels_last(torch, layer.weight.data).stride()
    assert layer.weight.stride() != strides == layer.to(memory_format=torch.channels_last).weight.stride()


@pytest.mark.slow
def test_a_shipped_program_obeys_the_settings(monkeypatch):
    # PyTorch emulates fp16 on any CPU.
    monkeypatch.setattr(Description, "precisions", ("fp32", "fp16"))
    options = {"input_type": "fp16", "output_type": "fp16", "channels_last": True}
    result = run_one(model_file(), devices="torch", precisions="fp16", options=options)
    assert result.outcome == "pass", result.reason
    bench.engine(result, "ship", force=True)
    program = Path("ship/run.py").read_text()
    assert all(
        f"{step}(torch, " in program for step in ("accept_fp16_inputs", "give_fp16_outputs", "channels_last")
    )
    assert_checks()


@pytest.mark.slow
def test_a_shipped_program_leaves_out_cudnn_s_attention_only_if_its_result_did(monkeypatch):
    monkeypatch.setattr(Description, "refusals", {})  # a CPU has no cuDNN
    for value, folder in (("off", "without"), ("on", "with")):
        result = run_one(model_file(), devices="torch", options={"cudnn_attention": value})
        bench.engine(result, folder, force=True)
        assert ("enable_cudnn_sdp(False)" in Path(folder, "run.py").read_text()) == (value == "off")


def tried_as_on_a_gpu(monkeypatch, net):
    """Returns the options of each trial of a search in which every setting gains."""
    as_a_gpu = {
        "kind": "gpu",
        "precisions": ("fp32", "fp16"),
        "refusals": {},
        "tunings": tunings_on_a_gpu(can_overlap=True),
        "likely_tunings": LIKELY_ON_A_GPU,
    }
    for name, value in as_a_gpu.items():
        monkeypatch.setattr(Description, name, value)
    (study,) = studies_of(net, {"devices": "torch"})
    (default,), tried = plan_study(study, *load_workloads([study])), []

    def measure(cell, has_a_chance):
        tried.append(cell.options)
        return made_up("net", 1 / (1 + len(cell.options.chosen)))

    with Connection(default.device) as connection:
        space = Space(default, study.but(precisions=()), connection.description, Aim().figure, None)
    Search(space, Judge(Aim()), measure).climb()
    return tried


@pytest.mark.slow
def test_tune_fuses_and_rewrites_a_swin_block_at_once_and_takes_back_an_idle_approximation(
    monkeypatch, torch
):
    swin = pytest.importorskip("timm.models.swin_transformer")
    block = swin.SwinTransformerBlock(dim=8, input_resolution=(4, 4), num_heads=2, window_size=2)
    tried = tried_as_on_a_gpu(monkeypatch, (block, (torch.zeros(1, 4, 4, 8),)))
    assert tried[1].rewrites == ("gelu",)
    assert tried[1].chosen.items() >= {"fused_attention": "on", "cudnn_attention": "off"}.items()
    assert tried[2].chosen == tried[1].chosen and tried[2].rewrites == ()
    assert not any(options.rewrites for options in tried if options.precision == "fp32")


@pytest.mark.slow
def test_tune_s_second_trial_on_a_gpu_has_all_the_likely_settings_and_none_is_idle(monkeypatch):
    tried = [(own.precision, own.chosen) for own in tried_as_on_a_gpu(monkeypatch, model_file())]
    likely = {"compile": "on", "channels_last": "on", "input_type": "fp16", "output_type": "fp16"}
    assert tried[1:4] == [
        ("fp16", likely),
        ("fp16", likely | {"overlap": "on"}),
        ("fp16", likely | {"overlap": "on", "autotune": "on"}),
    ]
    assert not any("fused_attention" in chosen for _, chosen in tried)  # the network has no attention


def test_the_main_process_assembles_with_the_ptxas_of_the_compilers_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    torch, assembler = SimpleNamespace(__file__=str(tmp_path / "__init__.py")), tmp_path / "bin" / "ptxas"
    share_the_assembler(torch)
    assert os.environ == {}  # Triton then uses its own in every process
    assembler.parent.mkdir()
    assembler.touch()
    share_the_assembler(torch)
    assert os.environ == {"TRITON_PTXAS_PATH": str(assembler)}
    os.environ["TRITON_PTXAS_PATH"] = "chosen"
    share_the_assembler(torch)
    assert os.environ == {"TRITON_PTXAS_PATH": "chosen"}
