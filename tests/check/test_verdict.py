import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.check.verdict import judge

LOWEST = np.finfo(np.float32).min
ROWS = np.random.default_rng(0).normal(size=(64, 10)).astype(np.float32)


def verdict(got, wanted, precision="fp32"):
    return judge({"y": np.float32(got)}, {"y": np.float32(wanted)}, precision)


@given(row=st.integers(0, 63), size=st.sampled_from([1e-20, 1.0, 1e20]))
def test_one_wrong_row_fails_at_any_scale(row, size):
    wanted = ROWS * np.float32(size)
    got = wanted.copy()
    got[row] *= 1.001
    assert f"row {row} of" in verdict(got, wanted).reason
    assert verdict(got, wanted, "fp16").verdict == "pass"
    assert verdict(got, wanted).error == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("got", "wanted", "expected"),
    [
        ([[1, np.nan]], [[1, 2]], "fail"),
        ([[1, np.inf]], [[1, 2]], "fail"),
        ([[1, np.nan]], [[1, np.nan]], "fail"),
        ([1, 2], [[1, 2]], "fail"),
        ([[0, 0]], [[0, 0]], "vacuous"),
        ([[0.5, 0.5]], [[0.5, 0.5]], "vacuous"),
        ([[0, 1]], [[0, 0]], "fail"),
        ([[1, 2, LOWEST]], [[1, 2, LOWEST]], "pass"),
        ([[1, 2, -65504]], [[1, 2, LOWEST]], "pass"),
        ([[1, 3, LOWEST]], [[1, 2, LOWEST]], "fail"),
        ([[1, 2, 0]], [[1, 2, LOWEST]], "fail"),
    ],
)
def test_edge_cases(got, wanted, expected):
    assert verdict(got, wanted).verdict == expected


def test_a_missing_output_fails():
    assert judge({}, {"y": ROWS}, "fp32").verdict == "fail"


def test_indices_are_judged_by_the_share_that_differs():
    wanted = np.arange(1000).reshape(1, -1) % 3
    one_flip, many_flips = wanted.copy(), np.maximum(wanted, 1)
    one_flip[0, 0] = 2
    assert judge({"y": one_flip}, {"y": wanted}, "fp16").error == 0.001
    assert judge({"y": many_flips}, {"y": wanted}, "fp16").verdict == "fail"
    near_miss = {"y": np.float32([[901], [5]])}, {"y": np.float32([[900], [5]])}
    assert judge(*near_miss, "fp16", index_outputs=["y"]).verdict == "fail"
