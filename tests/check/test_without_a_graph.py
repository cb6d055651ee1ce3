"""A source that has no ONNX graph is checked and scored, or is told what needs one."""

from dataclasses import replace

import numpy as np
import pytest

import bench
from bench.calibration.planning import plan_calibration
from bench.check.allowances import allowance_for
from bench.check.answers import answer_all
from bench.check.reference import References
from bench.check.validity import with_valid_inputs
from bench.check.verdict import TOLERANCES
from bench.core.options import PRECISIONS, STORED_ONLY, QuantizationOptions
from bench.frontends.base import Frontend
from bench.frontends.onnx.probe import Probe
from bench.tasks.base import Sheet
from bench.tasks.table import plan_task
from tests.support.tiny_onnx import noise, saved

X, W = noise(12, 6), noise(6, 4, seed=1)


class Graphless(Frontend):
    title = "Graphless"
    reference_name = "its own"

    def __init__(self, onnx, has_a_reference):
        self.summary = onnx.summary
        self.infer = Probe(onnx.graph(None)).run if has_a_reference else None

    def reference(self, batch):
        return self.infer


def graphless(output="y", has_a_reference=True):
    text = f"g (float[batch,6] x) => (float[batch,4] {output}) {{ {output} = MatMul(x, w) }}"
    workload = bench.load_workload(saved(text, w=W))
    return replace(workload, frontend=Graphless(workload.frontend, has_a_reference))


def metrics_of(workload, task):
    planned = plan_task(workload, "set.npz", task)
    answers = answer_all(workload.frontend, planned, 1, lambda done, total: None)
    return planned.metrics(Sheet(answers.places, answers.rows, answers.rows))


@pytest.mark.parametrize("precision", [name for name in PRECISIONS if name not in STORED_ONLY])
def test_it_is_checked_against_its_own_reference_at_the_plain_tolerance(precision):
    workload = with_valid_inputs(graphless())
    reference, allowance = References().get(workload, 1), allowance_for(workload, 1, precision)
    assert (reference.source, allowance.tolerance) == ("its own", TOLERANCES[precision])
    right = workload.inputs(1)["x"] @ W
    assert allowance.judge({"y": right}, reference.outputs, precision).verdict == "pass"
    assert allowance.judge({"y": -right}, reference.outputs, precision).verdict == "fail"


def test_without_a_reference_it_is_not_checked():
    reference = References().get(graphless(has_a_reference=False), 1)
    assert reference.source is None and "ONNX Runtime needs a graph" in reference.warning


def test_it_is_scored():
    np.savez("set.npz", x=X)
    assert metrics_of(graphless(), "agreement")["agreement"].value == 100
    np.savez("set.npz", x=X, labels=(X @ W).argmax(axis=1))
    assert metrics_of(graphless(), "classification")["top1"].value == 100


def test_a_threshold_is_not_guessed():
    np.savez("set.npz", x=X, labels=np.int8(X @ W > 0))
    assert metrics_of(graphless("logits"), "multi-label")["f1"].value == 100
    with pytest.raises(bench.BenchError, match='whether "y" holds logits or probabilities'):
        metrics_of(graphless(), "multi-label")


def test_calibration_says_that_it_needs_a_graph():
    with pytest.raises(bench.BenchError, match="calibration needs an ONNX graph"):
        plan_calibration(graphless(), QuantizationOptions())
