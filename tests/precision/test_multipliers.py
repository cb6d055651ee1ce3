import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.core.graph import Graph
from bench.frontends.onnx.probe import evaluate
from bench.precision.multipliers import factors_to_apply, with_absorbed_factors
from bench.precision.rewrites import rewritten
from bench.precision.smoothing import channel_groups, smoothed
from bench.precision.wiring import Wiring
from tests.support.encoders import encoder
from tests.support.tiny_onnx import noise


@given(st.integers(0, 1000))
def test_absorbed_factors_change_no_output_and_leave_no_multiplication_before_a_product(seed):
    graph, inputs = Graph.from_model(encoder()), {"x": noise(2, 6, 32)}
    measured = {g.name: np.exp(noise(g.width, seed=seed)).tolist() for g in channel_groups(graph)}
    factors = factors_to_apply(graph, measured, is_for_cpu=False)
    assert measured.keys() - factors.keys() == {"context"}
    changed = with_absorbed_factors(rewritten(smoothed(graph, factors), ["attention"]))
    before, after = (evaluate(own, inputs)[0]["y"] for own in (graph, changed))
    np.testing.assert_allclose(after, before, rtol=1e-3, atol=1e-3)
    wiring = Wiring(changed)
    assert wiring.writer("n:smoothed", "LayerNormalization") and wiring.writer("n", "Mul")
    assert "gelu" not in wiring.writers and wiring.writer("gelu:smoothed", "Mul")


def exported(**keywords):
    onnx.save(encoder(), "net.onnx")
    np.savez("items.npz", x=noise(20, 6, 32))
    path = bench.export("net.onnx", "out.onnx", precision="int8", force=True, **keywords).path
    return Graph.from_model(onnx.load(path))


@pytest.mark.slow
@pytest.mark.parametrize("where", [{"target": "tensorrt"}, {"device": "cpu"}])
def test_a_transformer_has_the_same_nodes_with_and_without_real_items(where):
    real, seeded, plain = (
        [(node.op_type, *node.output) for node in exported(**where, **more).skeleton.graph.node]
        for more in ({"calibration": "items.npz"}, {}, {"without": "smoothing"})
    )
    assert real == seeded != plain


@pytest.mark.slow
def test_a_skip_connection_shares_the_8_bit_copy_that_the_products_read():
    wiring = Wiring(exported(target="tensorrt", calibration="items.npz"))
    for skip, product in (("n", "q"), ("m", "up")):
        copy = wiring.writer(product, "MatMul").input[0]
        assert wiring.writer(skip, "Mul").input[0] == copy and wiring.writer(copy, "DequantizeLinear")


@pytest.mark.slow
@pytest.mark.parametrize(("rewrite", "is_smoothed"), [((), False), ("none,attention", True)])
def test_a_gelu_is_either_approximated_and_fusable_or_exact_and_smoothed(rewrite, is_smoothed):
    wiring = Wiring(exported(target="tensorrt", calibration="items.npz", rewrite=rewrite))
    kinds = {node.op_type for node in wiring.nodes}
    assert ("gelu:smoothed" in wiring.writers) == ("Erf" in kinds) == ("Tanh" not in kinds) == is_smoothed


@pytest.mark.slow
def test_saved_scales_keep_their_smoothed_gelus_unless_data_judges_the_engine():
    exported(target="tensorrt")
    bench.calibrate("net.onnx", "net.scales", calibration="items.npz")
    np.savez("others.npz", x=noise(20, 6, 32, seed=7))
    for more, is_smoothed in (({}, True), ({"data": "others.npz"}, False)):
        wiring = Wiring(exported(target="tensorrt", calibration="net.scales", **more))
        assert ("gelu:smoothed" in wiring.writers) == is_smoothed
