"""A GELU is found however it is written, and nothing else is taken for one."""

from itertools import permutations

import numpy as np
import pytest

from bench.core.graph import Graph
from bench.frontends.onnx.probe import evaluate
from bench.precision import at_precision
from bench.precision.half import with_kept
from bench.precision.rewrites.gelu import with_gelus_halved_last, with_tanh_gelus
from tests.support.tiny_onnx import parsed

INPUTS = {"x": np.float32([*np.linspace(-8, 8, 1998), -60000, 60000])}
NUMBERS = {"root": 2**0.5, "inverse": 0.5**0.5, "one": 1, "half": 0.5, "two": 2}


def gelu(factors=("x", "gate", "half"), scaling="Div(x, root)", gate="Add(e, one)"):
    first, second, third = factors
    text = f"""g (float[2000] x) => (float[2000] y) {{
        other = Neg(x) d = {scaling} e = Erf(d) gate = {gate}
        inner = Mul({first}, {second}) y = Mul({third}, inner) }}"""
    model = parsed(text, **{name: np.float32(value) for name, value in NUMBERS.items()})
    for node in model.graph.node:
        node.name = node.output[0]
    return Graph.from_model(model)


def answer(graph):
    return evaluate(graph, INPUTS)[0]["y"]


def kinds(graph):
    return {node.op_type for node in graph.skeleton.graph.node}


@pytest.mark.parametrize("factors", list(permutations(("x", "gate", "half"))))
@pytest.mark.parametrize("parts", [{}, {"scaling": "Mul(inverse, x)", "gate": "Add(one, e)"}])
def test_every_order_is_approximated_within_its_stated_error(factors, parts):
    graph = gelu(factors, **parts)
    changed, halved = with_tanh_gelus(graph), with_gelus_halved_last(graph)
    assert "Erf" not in kinds(changed) and 1e-4 < abs(answer(changed) - answer(graph)).max() < 5e-4
    assert "half" in halved.skeleton.graph.node[-1].input
    np.testing.assert_allclose(answer(halved), answer(graph), rtol=1e-6)


def test_the_operator_is_approximated_too():
    model = parsed("g (float[2000] x) => (float[2000] y) { y = Gelu(x) }")
    model.opset_import[0].version = 20
    changed = with_tanh_gelus(Graph.from_model(model))
    assert "Gelu" not in kinds(changed) and abs(answer(changed) - answer(gelu())).max() < 5e-4


@pytest.mark.parametrize(
    "parts",
    [
        {"scaling": "Div(other, root)"},
        {"scaling": "Div(x, two)"},
        {"scaling": "Div(root, x)"},
        {"scaling": "Mul(x, root)"},
        {"gate": "Add(e, two)"},
        {"factors": ("other", "gate", "half")},
        {"factors": ("x", "gate", "two")},
        {"factors": ("gate", "gate", "half")},
    ],
)
def test_a_function_that_only_looks_like_it_is_left(parts):
    assert "Tanh" not in kinds(with_tanh_gelus(gelu(**parts)))


@pytest.mark.parametrize("kept", ["d", "e", "gate", "inner", "y"])
def test_a_gelu_with_a_node_that_is_kept_in_fp32_is_left(kept):
    assert "Tanh" not in kinds(with_tanh_gelus(with_kept(gelu(), {kept})))


def test_it_does_not_overflow_in_fp16():
    rounded = at_precision(gelu(), "fp16", rewrites=["gelu"])
    np.testing.assert_allclose(answer(rounded), answer(gelu()), rtol=2e-3, atol=3e-3)
