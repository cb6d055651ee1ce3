"""One graph or program for ranges of sizes, from PyTorch sources."""

import numpy as np
import pytest

import bench
from bench.agent.backends.pytorch_programs import PyTorchBackend
from bench.agent.wire import Message
from bench.converters.graphs import simulated_pair
from bench.converters.ranges import require_ranges
from bench.core.sizes import Range
from bench.frontends.onnx.probe import Probe
from bench.frontends.ranges import FixedSize
from tests.support.modules import built, model_file, saved_bert
from tests.support.open_graphs import assert_close, converted, model_of, probe_of, variant_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("torch")]
TEXTS = {"batch": (1, 4, 6), "sequence": (1, 12, 40)}


def padded_texts(batch, length):
    ids = np.random.default_rng(0).integers(5, 17, (batch, length))
    mask = np.arange(length) < np.linspace(length, 1, batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}


def test_bert_is_as_plain_as_at_one_size_and_gets_the_same_scales():
    workload = bench.load_workload(saved_bert(), dims={"sequence": 12})
    conversion = converted(variant_of(workload, **TEXTS), lowers_to=13, rewrites=("attention",))
    model, probe = model_of(conversion), probe_of(conversion)
    constants = {tensor.name for tensor in model.graph.initializer}
    assert model.opset_import[0].version == 13
    assert all(node.input[1] in constants for node in model.graph.node if node.op_type == "Reshape")
    assert not {"Range", "GatherND", "Expand", "And"} & {node.op_type for node in model.graph.node}
    for batch, length in ((1, 1), (4, 12), (5, 37)):
        texts = padded_texts(batch, length)
        assert_close(probe.run(texts), workload.frontend.run_module(texts), 1e-4)

    variant, texts = variant_of(workload, "int8", **TEXTS), padded_texts(4, 12)
    conversion = converted(variant, quantized_as="flags", rewrites=("attention",))
    simulated = Probe(simulated_pair(variant, conversion.scheme, 4)[1], is_optimized=False)
    assert_close(probe_of(conversion).run(texts), simulated.run(texts), 1e-4)

    with pytest.raises(FixedSize, match=r'"bert.embeddings" \(BertEmbeddings\) fails at sequence=600'):
        require_ranges(variant.workload, 4, {"sequence": Range(4, 12, 600)})


def test_pytorch_runs_one_program_at_every_size():
    workload = bench.load_workload(model_file())
    source = converted(variant_of(workload, batch=(1, 1, 4), resolution=(3, 12, 20)), graph="pytorch").main
    engine = PyTorchBackend({}).build(Message({"threads": 1, **source.fields}, {}, source.program.content))
    for shape in ((1, 3, 3, 3), (3, 3, 19, 7)):
        inputs = {"pixels": np.random.default_rng(0).standard_normal(shape, np.float32)}
        assert_close(engine.infer(inputs), workload.frontend.run_module(inputs))


@pytest.mark.parametrize(
    ("gate", "target", "guard"),
    [
        ("x * 2 if 20 < x.shape[0] < 23 else x", "onnx", "batch <= 20"),
        ("x * 2 if x.shape[0] == 5 else x", "pytorch", "batch != 5"),
    ],
)
def test_a_path_that_depends_on_a_size_is_refused(gate, target, guard):
    workload = bench.load_workload(model_file(gate))
    with pytest.raises(FixedSize, match=f'"gate" .Gate. is traced only for {guard}.*--batch 1,2,32'):
        converted(variant_of(workload, batch=(1, 2, 32)), graph=target)


def test_a_path_for_squares_alone_is_refused(torch):
    class Squares(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[2] == x.shape[3] else x

    workload = bench.load_workload((Squares(), (torch.ones(1, 3, 6, 6),)))
    with pytest.raises(FixedSize, match="at resolution=4 and width=6"):
        converted(variant_of(workload, resolution=(4, 6, 6)), graph="pytorch")


def test_a_layer_that_is_exported_for_one_size_is_found_by_its_output(torch):
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(5), nn.Flatten(), nn.Linear(50, 3))
    workload = bench.load_workload((module, (torch.ones(1, 3, 12, 12),)))
    with pytest.raises(FixedSize, match=r'the layer "1" \(AdaptiveAvgPool2d\) is traced'):
        converted(variant_of(workload, resolution=(7, 12, 12)))


def test_a_saved_program_with_a_fixed_batch_takes_a_range_of_batches(torch):
    torch.export.save(torch.export.export(built(), (torch.zeros(2, 3, 12, 12),)), "net.pt2")
    workload = bench.load_workload("net.pt2")
    probe = probe_of(converted(variant_of(workload, batch=(1, 2, 6))))
    for batch in (1, 5):
        inputs = workload.inputs(batch)
        assert_close(probe.run(inputs), workload.frontend.run_module(inputs))
