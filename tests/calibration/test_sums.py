import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.calibration.observers import values_that_count
from tests.support.tiny_onnx import noise, saved


@given(st.integers(0, 1000), st.floats(-20, 20), st.floats(0.1, 30))
def test_clipping_both_terms_to_what_counts_leaves_the_rectified_sum_as_it_is(seed, shift, spread):
    terms = {"a": noise(50, seed=seed) * spread + shift, "b": noise(50, seed=seed + 1)}
    limits = {name: abs(values_that_count(terms, name, {"a": "b", "b": "a"})).max() for name in terms}
    clipped = sum(values.clip(-limits[name], limits[name]) for name, values in terms.items())
    np.testing.assert_array_equal(clipped.clip(0), sum(terms.values()).clip(0))


@pytest.mark.parametrize(
    ("ending", "is_narrowed"),
    [
        ("s = Add(a, x) y = Relu(s)", True),
        ("s = Add(a, x) y = Sigmoid(s)", False),
        ("s = Add(a, x) r = Relu(s) y = Mul(r, a)", False),
        ("s = Add(a, x) r = Relu(s) y = Mul(r, s)", False),
    ],
)
def test_a_range_leaves_out_negative_values_only_if_nothing_needs_them(ending, is_narrowed):
    text = f"g (float[N,4,3,3] x) => (float[N,4,3,3] y) {{ a = Conv(x, w, bias) {ending} }}"
    saved(text, w=noise(4, 4, 1, 1) / 4, bias=np.float32([0, 0, 0, -100]))
    np.savez("items.npz", x=noise(16, 4, 3, 3))
    bench.calibrate("net.onnx", "a.scales", calibration="items.npz")
    limit = json.loads(Path("a.scales").read_text())["ranges"]["a"]
    assert limit < 5 if is_narrowed else limit > 99
