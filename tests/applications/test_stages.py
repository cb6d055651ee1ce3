"""How a Pipeline is written, how its functions are sent, and what each stage is given."""

import collections
import functools
import json
import math
import threading
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy import exp

import bench
from bench.agent.applications.code import Code
from bench.agent.applications.values import Outputs
from bench.agent.applications.wiring import Network, arguments_for, feed_for
from bench.agent.errors import Failure
from bench.check.likeness import are_same, likeness
from bench.core.errors import BenchError
from bench.frontends.functions import CodePacker
from bench.tasks.applications import as_outputs
from bench.workloads.loading import load_shown
from tests.support.applications import crop, networks
from tests.support.onnx_nets import from_text

TABLE = {"gain": np.float32(2), "rows": np.arange(3.0), "limit": math.inf, "names": np.array(["a", "b", "c"])}
TABLE["shift"] = slice(1, None)
LOCK = threading.Lock()
Box = collections.namedtuple("Box", "left top", defaults=[5])
pair = (lambda x: x + 1, lambda x: (lambda y: y * x)(3))


def sent(*functions):
    packer = CodePacker()
    stages = [packer.stage_of("mine", function) | {"name": "mine"} for function in functions]
    stages, objects = json.loads(json.dumps([stages, packer.objects], allow_nan=False))
    code = Code(objects, packer.arrays)
    return [code.function_of(stage) for stage in stages]


def doubled(function):
    @functools.wraps(function)
    def wrapper(*values):
        return 2 * function(*values)

    return wrapper


@doubled
def with_helpers(x: list[int], /, offset=TABLE["rows"], *, power=2) -> np.ndarray:
    return np.minimum(factorial(3) * TABLE["gain"] * exp(x) + offset, TABLE["limit"])[TABLE["shift"]] ** power


@functools.lru_cache
def factorial(number):
    return number * factorial(number - 1) if number else 1


class Base:
    def __call__(self, x):
        return x + self.gain


@dataclass(frozen=True)
class Scaler(Base):
    gain: float
    notes: list = field(default_factory=list)

    def __call__(self, x):
        return super().__call__(x) * Scaler(3).gain + Box(1).top + len(self.notes)


def closure(gain):
    def scale(x, times=2):
        return scale(x * gain, times - 1) if times else x

    return scale


@pytest.mark.parametrize(
    "function",
    [
        *pair,
        with_helpers,
        closure(3),
        Scaler(2),
        Scaler(4).__call__,
        functools.partial(np.clip, a_min=0, a_max=1),
        np.tanh,
        lambda x: TABLE["names"][np.linalg.norm(x[None], axis=0).argmax()],
    ],
)
def test_a_function_that_was_sent_computes_what_it_does_here(function):
    values = np.array([0.5, -1, 2])
    assert np.array_equal(sent(function)[0](values), function(values))


def test_two_stages_share_what_they_share_here():
    seen = []
    first, second = sent(lambda x: seen.append(x), lambda x: len(seen))
    first(1)
    assert (second(1), seen) == (1, [])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: LOCK.locked(), "`LOCK`, which is a lock. Create it inside the function"),
        (lambda x: bench.run(x), "`bench`, which is bench itself"),
        (eval("lambda x: x"), "source cannot be read"),
    ],
)
def test_what_cannot_be_sent_is_named_with_its_stage(function, words):
    with pytest.raises(bench.BenchError, match=f'the stage "mine" cannot be sent.*{words}'):
        sent(function)


def test_stages_may_be_listed_or_named_in_any_of_the_obvious_ways():
    a, b = networks()
    named = {"find": a, "crop": crop, "name": b}
    for pipeline, names in [
        (bench.Pipeline(a, crop, b), "finder crop classifier"),
        (bench.Pipeline([a, lambda x: x, crop, crop]), "finder stage2 crop crop_2"),
        (bench.Pipeline(bench.Pipeline(a), ("cut", crop), last=b), "finder cut last"),
        *(
            (bench.Pipeline(own), "find crop name")
            for own in (named, list(named.items()), tuple(named.items()))
        ),
        (bench.Pipeline(**named), "find crop name"),
        (bench.Pipeline(stages=named), "find crop name"),
    ]:
        assert [layer.name for layer in load_shown(pipeline, {}).summary().layers] == names.split()
    for stages, words in [((), "0 stages"), ((a, 3), "stage 2 is of type int"), ((crop,), "no network")]:
        with pytest.raises(bench.BenchError, match=words):
            load_shown(bench.Pipeline(*stages), {})


SEVERAL = Outputs.of(["boxes", "scores"], "BS")


@pytest.mark.parametrize(
    ("parameters", "last", "expected"),
    [
        ("x", "A", ["A"]),
        ("input", "A", ["A"]),
        ("x picture", "A", ["A", "I"]),
        ("image x", "A", ["I", "A"]),
        ("image input", "A", ["A", "I"]),
        ("early x input", "A", ["E", "A", "I"]),
        ("x", SEVERAL, [SEVERAL]),
        ("a b", SEVERAL, ["B", "S"]),
        ("scores input", SEVERAL, ["S", "I"]),
        ("outputs input", SEVERAL, [SEVERAL, "I"]),
        ("a b picture", ("B", "S"), ["B", "S", "I"]),
        ("x", (), [()]),
        ("x", ("B",), [("B",)]),
        ("a b c", "A", None),
    ],
)
def test_parameters_get_the_last_outputs_or_what_they_name(parameters, last, expected):
    stage = {"parameters": parameters.split(), "keywords": [], "takes_more": False, "after": "last"}
    stage |= {"only_output": None, "inputs": ["image"]}
    history = {"input": "I", "early": "E", "last": last}
    if expected:
        assert arguments_for(stage, history) == (expected, {})
    else:
        with pytest.raises(Failure, match='parameters a, b, c, but the stage "last" gives 1'):
            arguments_for(stage, history)


def network(batch=2, axis=0):
    port = {"name": "x", "shape": [3, batch] if axis else [batch, 3], "dtype": "float32", "axis": axis}
    return {"batch": batch, "ports": [port], "outputs": ["y"], "output_axes": {"y": axis}, "after": "crop"}


@given(st.integers(0, 7), st.integers(1, 4), st.integers(0, 1))
def test_any_number_of_rows_runs_in_batches_of_the_engine_s_size(rows, batch, axis):
    def infer(feed):
        assert (feed["x"].shape[axis], feed["x"].dtype) == (batch, np.float32)
        return {"y": -feed["x"]}

    stage, values = network(batch, axis), np.moveaxis(np.arange(rows * 3.0).reshape(rows, 3), 0, axis)
    assert np.array_equal(Network(stage, infer).outputs_for(*feed_for(stage, {"crop": values}))["y"], -values)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.ones((2, 3), np.uint8), "uint8"),
        ([np.ones(3), np.ones(2)], "rows of different shapes"),
        ("cat", "a str"),
        ((np.ones((2, 3)),) * 2, "2"),
    ],
)
def test_a_network_refuses_another_type_or_shape(value, words):
    with pytest.raises(Failure, match=f'the stage "crop" gives {words}'):
        feed_for(network(), {"crop": value})


def test_boxes_are_alike_in_any_order_and_classes_only_if_equal():
    boxes = np.array([[0, 0, 10, 10], [50, 50, 90, 90], [20, 0, 30, 5], [1, 70, 9, 80]], np.float32)
    assert likeness(boxes[::-1] * 1.01, boxes, 0.05) == 1 and not are_same(boxes[::-1], boxes)
    assert likeness(boxes[1:], boxes, 0.05) == 0.75
    assert likeness([{"box": box} for box in boxes[1:]], [{"box": box} for box in boxes], 0.05) == 0.75
    assert likeness(boxes * np.nan, boxes, 0.05) == likeness(boxes[:0], boxes, 0.05) == 0
    assert likeness(np.array([7, 3]), np.array([8, 3]), 0.05) == 0.5


def test_class_numbers_are_scored_as_the_scores_that_rank_them_first():
    outputs, ranked = as_outputs(np.array([[2, 0], [1, 2]]), {"y": (2, 4, 1, 1)})
    assert (np.argsort(-outputs["y"][..., 0, 0])[:, :2].tolist(), ranked) == ([[2, 0], [1, 2]], 2)
    mask = np.array([[[0, 2], [1, 1]]])
    assert np.array_equal(as_outputs(mask, {"y": (1, 3, 2, 2)})[0]["y"].argmax(axis=1), mask)
    with pytest.raises(ValueError):
        as_outputs(np.array([0, 1, 1]), {"y": (1, 4)})  # the classes of three crops


def test_a_later_network_with_unknown_sizes_is_not_sent_to_the_flags_of_the_input():
    finder, _ = networks()
    later = from_text("(float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Relu(x) }")
    with pytest.raises(BenchError, match=r"stage 3: .*bench\.load_workload"):
        bench.run(bench.Pipeline(finder, crop, later), devices="cpu")
