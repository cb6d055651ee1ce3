"""Which layers lose most to rounding, for the mixed search and for `diagnose --int8`."""

import json

import numpy as np
import pytest

import bench
from bench.calibration.simulation import LayerCost
from bench.results.store import gather
from bench.running.observer import Observer
from tests.support.helpers import cli
from tests.support.quantizing import WITH_INT8
from tests.support.tiny_onnx import noise, saved

pytestmark = pytest.mark.slow


def with_one_fragile_layer():
    """The layer "fragile" reads one channel that is far louder than the rest."""
    loud = np.array([60] + [1] * 15, np.float32)[:, None, None]
    text = """g (float[N,4,8,8] x) => (float[N,16,8,8] y) {
        sound = Conv(x, first) a = Tanh(sound) b = Mul(a, loud) fragile = Conv(b, second)
        c = Neg(fragile) last = Conv(c, third) y = Neg(last) }"""
    kernels = {
        "first": noise(16, 4, 1, 1),
        "second": noise(16, 16, 1, 1) / loud,
        "third": noise(16, 16, 1, 1),
    }
    return saved(text, loud=loud, **kernels)


def test_diagnose_names_the_layer_that_loses_most():
    done = cli("diagnose", with_one_fragile_layer(), "--device", "cpu", "--int8", "--json", "--out", "found")
    found = json.loads(done.stdout)
    assert (done.returncode, found["verdict"], found["precision"]) == (0, "pass", "int8")
    assert found["losses"][0]["layer"] == "fragile" and found["losses"][0]["error_share"] > 0.9
    assert 'error: "fragile" (' in found["conclusion"]
    assert [blob["error"] > 0.05 for blob in found["blobs"]] == [False, True, True]
    assert gather("found", pytest.fail).diagnoses[0].losses[0].layer == "fragile"
    again = cli(*found["command"].split()[1:], "--keep-fp16", "fragile")
    assert "lose most" in again.stdout and "fragile" not in again.stdout


def test_diagnose_fails_an_engine_that_is_worse_than_its_rounding(fake_gpu):
    device = fake_gpu(fault="last-row", env=WITH_INT8)
    assert (
        bench.diagnose(with_one_fragile_layer(), device=device, precision="int8", batch=2).verdict == "fail"
    )


@pytest.mark.parametrize("flags", [["--int8", "--dump", "d"], ["--calibrator", "max"]])
def test_a_flag_of_the_other_kind_of_diagnosis_is_refused(flags):
    done = cli("diagnose", with_one_fragile_layer(), "--device", "cpu", *flags)
    assert done.returncode == 2 and f"error: {flags[-2]} applies" in done.stderr


def test_a_cheap_layer_is_kept_before_a_costly_one_that_loses_a_little_more():
    assert LayerCost("cheap", 0.04, 0.01).worth_keeping > LayerCost("costly", 0.05, 0.1).worth_keeping


def test_the_search_keeps_that_layer_and_shows_its_progress():
    class Watcher(Observer):
        def device_progress(self, device, done, total):
            steps.append((done, total))

    steps = []
    options = {"devices": "cpu", "precisions": "int8", "max_error": 0.05, "observer": Watcher()}
    assert bench.run(with_one_fragile_layer(), **options)[0].quantization.kept_layers == ["fragile"]
    assert len(steps) > 6 and all(done < total for done, total in steps)
