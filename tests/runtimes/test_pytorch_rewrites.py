"""`--rewrite` on the PyTorch backend, whose programs are held to the modules that they came from."""

import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.agent.backends.pytorch_programs import PyTorchBackend
from bench.agent.wire import Message
from bench.core.options import REWRITES, REWRITES_BY_FORMAT
from bench.devices.connection import Description
from bench.precision.rewrites import PASSES
from tests.support.modules import run_one, saved_bert
from tests.support.shipped import assert_checks

pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.slow]
ALL = REWRITES_BY_FORMAT["pytorch"]


def mixer(torch):
    """Has a layer for each rewrite, and a view that suits only the strides of a plain convolution."""
    nn = torch.nn

    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8)
            self.squeeze, self.excite = nn.Conv2d(8, 2, 1), nn.Conv2d(2, 8, 1)
            self.hidden, self.drop, self.head = nn.Linear(128, 32), nn.Dropout(), nn.Linear(32, 5)

        def forward(self, x):
            x = self.norm(self.stem(x))
            x = x * self.excite(self.squeeze(x.mean((2, 3), keepdim=True)).relu()).sigmoid()
            return self.head(self.drop(nn.functional.gelu(self.hidden(x.view(x.shape[0], -1)))))

    torch.manual_seed(0)
    return Mixer().eval(), (torch.zeros(2, 3, 16, 16),)


def operators(program):
    return [node.target.__name__ for node in program.graph.nodes if node.op == "call_function"]


def test_every_name_belongs_to_a_format_that_implements_it():
    from bench.frontends.torch.rewrites import _REWRITES

    assert set(REWRITES_BY_FORMAT["onnx"]) == set(PASSES) and set(ALL) == set(_REWRITES)
    assert set(REWRITES) == {*PASSES, *ALL}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    window=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    counts=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    has_bias=st.booleans(),
    flaw=st.sampled_from([None, None, None, "stride", "padding", "dilation", "groups", "rest"]),
)
def test_a_convolution_is_rewritten_only_where_that_is_exact(window, counts, has_bias, flaw):
    import torch

    from bench.frontends.torch.rewrites import effective_rewrites, rewritten

    torch.manual_seed(0)
    changed = {flaw: 1 if flaw in ("stride", "padding") else 2} if flaw not in (None, "rest") else {}
    layer = torch.nn.Conv2d(4, 6, window, bias=has_bias, **{"stride": window} | changed)
    sides = [size * (count + (flaw == "dilation")) for size, count in zip(window, counts, strict=True)]
    values = torch.randn(2, 4, sides[0] + (flaw == "rest"), sides[1])
    program = torch.export.export(layer, (values,))
    if not flaw:
        wanted = ["patches"] if window != (1, 1) else ["sums"] if counts == (1, 1) else []
        assert effective_rewrites(program) == wanted
    torch.testing.assert_close(rewritten(program, ALL).module()(values), layer(values))


def test_a_gelu_is_fused_only_with_a_biased_layer_that_nothing_else_reads(torch):
    from bench.frontends.torch.rewrites import effective_rewrites, rewritten

    class Block(torch.nn.Module):
        def __init__(self, has_bias=True, is_read_twice=False):
            super().__init__()
            self.layer, self.is_read_twice = torch.nn.Linear(4, 6, bias=has_bias), is_read_twice

        def forward(self, x):
            x = self.layer(x)
            return torch.nn.functional.gelu(x) + (x if self.is_read_twice else 0)

    for shape in ((4,), (2, 4), (2, 3, 5, 4)):
        block, values = Block(), torch.randn(shape)
        program = rewritten(torch.export.export(block, (values,)), ["gelu"])
        assert "_addmm_activation.default" in operators(program) and "gelu.default" not in operators(program)
        torch.testing.assert_close(program.module()(values), block(values))
    for block in (Block(has_bias=False), Block(is_read_twice=True)):
        assert effective_rewrites(torch.export.export(block, (values,))) == []


def test_large_products_are_not_made_sums(torch):
    from bench.frontends.torch.rewrites import effective_rewrites

    layer = torch.nn.Conv2d(512, 512, 1)
    for batch, names in ((8, ["sums"]), (9, [])):
        assert effective_rewrites(torch.export.export(layer, (torch.zeros(batch, 512, 1, 1),))) == names


def test_only_the_named_rewrites_are_applied_and_they_add_no_copy_or_conversion(torch):
    net = bench.load_workload(mixer(torch))
    assert net.frontend.program_rewrites("pytorch", 2) == list(ALL)
    assert net.frontend.program_rewrites("caffe", 2) == []
    program = net.frontend.for_settings({}, ["gelu"]).program_in("pytorch", 2, "fp16")
    used = operators(torch.export.load(io.BytesIO(program.content)))
    assert used.count("conv2d.default") == 3 and "clone.default" not in used
    spec = {"settings": ["input_type=fp16", "output_type=fp16"], "threads": 1}
    engine = PyTorchBackend({}).build(Message(spec, {}, program.content))
    engine.set_inputs(net.inputs(2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.enqueue()
    assert "aten::_to_copy" not in [event.name for event in profile.events() if not event.cpu_parent]
    conversions = [event for event in profile.events() if event.name == "aten::to" and not event.cpu_parent]
    assert [event.cpu_children for event in conversions] == [[], []]
    plain = net.frontend.program_in("pytorch", 2, "fp32")
    assert "gelu.default" in operators(torch.export.load(io.BytesIO(plain.content)))


@pytest.mark.parametrize("options", [{}, {"compile": True, "channels_last": True}])
def test_a_rewritten_engine_passes_and_its_profile_names_the_source_s_layers(torch, options):
    result = run_one(mixer(torch), devices="torch", batches=2, rewrite=ALL, options=options, profile=True)
    assert result.outcome == "pass" and result.accuracy.error < 1e-5, result.reason
    assert result.options["rewrite"] == "gelu,patches,sums"
    assert not any("convolution" in layer.name or "conv2d" in layer.name for layer in result.layers)
    (fused,) = [layer for layer in result.layers if "addmm_activation" in layer.name]
    assert "hidden" in fused.sources and fused.macs == 2 * 128 * 32
    assert any("stem" in layer.sources and layer.macs == 2 * 16 * 8 * 48 for layer in result.layers)


@pytest.mark.parametrize(("is_accelerator", "offered"), [(False, []), (True, ["gelu", "sums"])])
def test_a_profile_lists_the_other_rewrites_only_on_a_gpu(torch, monkeypatch, is_accelerator, offered):
    monkeypatch.setattr(Description, "is_accelerator", is_accelerator)
    result = run_one(mixer(torch), devices="torch", batches=2, rewrite="patches", profile=True)
    assert [flag.split()[1] for flag in result.alternatives if flag.startswith("--rewrite")] == offered


def test_a_rewritten_engine_for_a_range_is_right_at_each_size_and_ships():
    results = bench.run(
        saved_bert(), devices="torch", batches="1..4", dims={"sequence": "4..12"}, rewrite="gelu"
    )
    assert {result.outcome for result in results} == {"pass"} and len(results) > 1
    bench.engine(results[0], "ship", force=True)
    assert_checks()


def test_a_rewrite_for_another_format_is_left_out_with_a_warning(torch):
    for device, rewrite, kept, left in (
        ("torch", "attention,sums", "sums", "attention"),
        ("cpu", "sums", None, "sums"),
    ):
        result = run_one(mixer(torch), devices=device, batches=2, rewrite=rewrite)
        assert result.outcome == "pass" and (result.options or {}).get("rewrite") == kept
        assert any(f"--rewrite {left}" in str(warning) for warning in result.warnings)
    with pytest.raises(bench.BenchError, match="--rewrite sums is for PyTorch's programs"):
        bench.export("squeezenet1.1", "net.onnx", rewrite="sums")


def test_devices_of_both_formats_share_a_run_and_each_ships_its_own_rewrites(torch):
    results = bench.run(mixer(torch), devices=["cpu", "torch"], batches=2, rewrite="attention,patches,sums")
    found = {result.device.name: result for result in results}
    assert {name: (own.outcome, own.options["rewrite"]) for name, own in found.items()} == {
        "cpu": ("pass", "attention"),
        "torch": ("pass", "patches,sums"),
    }
    bench.engine(found["torch"], "ship", force=True)
    (file,) = Path("ship").glob("*.pt2")
    assert "conv2d.default" not in operators(torch.export.load(file))
    assert_checks()
