"""Follows each piece of advice, and finds a gain that does not depend on this machine's clock."""

import shlex
from dataclasses import replace
from functools import cache

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bench
from bench.explaining.advice import RULES, Case, advice_for
from bench.explaining.commands import Command
from bench.explaining.two_results import Gap
from bench.results.identity import setup_of
from tests.support.classifiers import colour_net, colour_set
from tests.support.encoders import encoder
from tests.support.generators import generated, saved_generator
from tests.support.helpers import ROOT, TINY, cli, data, layer, write
from tests.support.results import changed


@cache
def measured():
    folders = ("results", "language", "pipeline", "choice", "ranges", "followed", "encoders", "best")
    return bench.load_results([ROOT / "benchmarks" / folder for folder in folders])


def stored(ending):
    (found,) = (result for result in measured() if result.file.stem.endswith(ending))
    return found


def advised(result, **keywords):
    return {advice.name: advice.command for advice in bench.explain(result, **keywords).advice}


def followed(command):
    """Runs the command as a shell would, and requires that the device obeys all of it."""
    done = cli(*shlex.split(command)[1:], "--json")
    assert done.returncode == 0, done.stderr
    (result,) = bench.load_results(write(done.stdout, "followed.json"))
    assert result.outcome == "pass" and not [text for text in result.warnings if "changed nothing" in text]
    assert Command.parse(result.command).cell == Command.parse(command).cell
    return result


def per_item(result):
    return result.timing.median_ms / result.batch


def at_best(result):
    return 1 / max([result.timing.throughput, *(found.throughput for found in result.streams or ())])


def copies(result):
    return (result.timing.end_to_end_ms - result.timing.median_ms) / result.batch


def around_the_engine(result):
    return sum(stage.median_ms for stage in result.pipeline.stages if stage.name not in ("decode", "resize"))


# Real results before and after following a rule, with the cost that must fall by 5% or more.
REAL_PAIRS = {
    "fp16": ("1ec90172", "93faea7b", per_item),
    "int8": ("3730309d", "c6f105f6", per_item),
    "effort": ("8c1e3b62", "5d90c061", per_item),
    "threads": ("ca82c450", "e98d59db", per_item),
    "cuda-graph": ("468c2a96", "b8bf4c88", per_item),
    "compile": ("b8bf4c88", "657cecf7", per_item),
    "strides": ("2e74a3b2", "0faf4d96", per_item),
    "gelu": ("c04e0c6f", "55fd09fa", per_item),
    "gelu on PyTorch": ("7fda002a", "caad0f24", per_item),
    "sums": ("7e8e6d0e", "05441810", per_item),
    "batch": ("5d90c061", "8ad6c696", per_item),
    "streams": ("5d90c061", "b21ee051", at_best),
    "fast-resize": ("f6ba3def", "ab0e6944", lambda result: result.pipeline.median_ms),
    "in-engine": ("698b863e", "437c5555", around_the_engine),
    "fewer-bits": ("5d02c40c", "59cc8c14", per_item),
}


def rule_named(name):
    return next(rule for rule in RULES if rule.name == name)


@pytest.mark.parametrize("name", REAL_PAIRS)
def test_the_advised_command_gained_on_a_real_device(name):
    *endings, cost = REAL_PAIRS[name]
    before, after = map(stored, endings)
    if name == "gelu":  # only a run with --profile lists the rewrites that would change its network
        before = replace(before, alternatives=["--rewrite gelu"])
    command = rule_named(name.split()[0]).command(Case(before, Command.parse(before.command), measured()))
    assert command.cell == Command.parse(after.command).cell
    assert command.values("--streams") in ([], Command.parse(after.command).values("--streams"))
    assert setup_of(before) == setup_of(after) and cost(after) < 0.95 * cost(before)


@pytest.mark.slow
def test_no_rule_advises_what_a_stored_result_shows_to_lose():
    by_cell = {(setup_of(one), Command.parse(one.command).cell): one for one in measured()}
    count = 0
    for before in measured():
        case = Case(before, Command.parse(before.command), measured())
        for rule in (rule for rule in RULES if not rule.measures_more):
            is_for_it = (rule.name == "fewer-bits") == bool(before.generation)
            command = is_for_it and rule.command(case)
            if command and (after := by_cell.get((setup_of(before), command.cell))):
                gap = Gap.between(before, after)
                assert gap.faster is after or gap.noise is not None, (rule.name, before.command)
                count += 1
    assert count > 50


def convolution(top, bottom, outputs, size=1, stride=1):
    settings = f"num_output: {outputs} kernel_size: {size} stride: {stride} pad: {size // 2}"
    return layer("Convolution", f"convolution_param {{ {settings} }}", bottom, top)


def rectified(top, *arguments):
    return convolution(top, *arguments) + layer("ReLU", "", top, top, name=f"{top}_relu")


DENSE = data(1, 64, 100, 100) + convolution("conv", "data", 128, 3)
STRIDED = data(1, 64, 56, 56) + rectified("wide", "data", 64, 3) + convolution("thin", "wide", 64, 1, 2)
FIRE = (
    data(1, 3, 8, 8)
    + rectified("left", "data", 4)
    + rectified("right", "data", 4, 3)
    + layer("Concat", "", "left right", "both")
)


def run(text, device, **keywords):
    (result,) = bench.run(write(text, "my net's.prototxt"), devices=device, **keywords)
    return result


def slow_to_copy(gpu):
    """The stand-in's copies take no time, so the result is told that they did."""
    result = run(data(1, 3, 300, 300) + convolution("conv", "data", 1, 1, 8), gpu(), precisions="fp16")
    return changed(result, timing__end_to_end_ms=2 * result.timing.median_ms)


def input_bytes(result):
    """The size of one value of the input, in the graph that the device was sent."""
    shipped = bench.engine(result, result.cell_sha256, force=True)
    (port,) = onnx.load_from_string(
        shipped.path.read_bytes()
    ).graph.input  # the stand-in's engine is its graph
    return onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type).itemsize


def with_slow_stage(name, device):
    colour_set()
    (result,) = bench.run(
        **colour_net() | {"data": "set", "preprocess": "imagenet", "devices": device}, pipeline=True
    )
    stages = [replace(own, median_ms=9) if own.name == name else own for own in result.pipeline.stages]
    return changed(result, pipeline__stages=stages, pipeline__median_ms=sum(own.median_ms for own in stages))


def with_a_gelu(gpu):
    onnx.save(encoder(), "net.onnx")
    return bench.run("net.onnx", devices=gpu(), precisions="fp16", batches=8, profile=True)[0]


def bound_by_bandwidth(gpu):
    return changed(generated(saved_generator()), generation__bandwidth_share=0.8)


# What to run first, and the cost that the advised command must lower. None means that only a clock could
# show the gain, which REAL_PAIRS then does.
RUNS = {
    "fp16": (lambda gpu: run(TINY, gpu()), None),
    "int8": (lambda gpu: run(DENSE, "cpu", threads=1), lambda result: result.engine.bytes),
    "effort": (lambda gpu: run(TINY, gpu(), effort="quick", precisions="fp16"), None),
    "threads": (
        lambda gpu: changed(run(TINY, "cpu", threads=1), timing__median_ms=9, timing__interval_ms=[9, 9]),
        None,
    ),
    "strides": (
        lambda gpu: run(STRIDED, "cpu", threads=1, profile=True),
        lambda result: result.roofline.macs,
    ),
    "branches": (lambda gpu: run(FIRE, gpu(), profile=True), lambda result: len(result.layers)),
    "gelu": (with_a_gelu, None),
    "batch": (lambda gpu: run(TINY, gpu(env="FAKE_ROW_MS=0.1")), per_item),
    "streams": (lambda gpu: run(TINY, gpu(), precisions="fp16", profile=True), None),
    "input-type": (slow_to_copy, input_bytes),
    "fast-resize": (lambda gpu: with_slow_stage("resize", "cpu"), None),
    "in-engine": (lambda gpu: with_slow_stage("normalize", gpu()), input_bytes),
    "fewer-bits": (bound_by_bandwidth, lambda result: result.generation.step_bytes),
}
NEEDS_A_REAL_GPU = {"cuda-graph", "compile", "sums"}


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_advised_command_runs_and_gains(name, fake_gpu, request):
    if name == "fewer-bits":
        request.getfixturevalue("torch")
    start, cost = RUNS[name]
    before = start(fake_gpu)
    if name == "threads" and before.backend.details["threads"] == 1:
        pytest.skip("needs two cores")
    after = followed(advised(before)[name])
    assert not cost or cost(after) < cost(before)
    assert name not in advised(after) or name in ("batch", "fewer-bits")  # these can go further


def test_pytorch_on_a_gpu_obeys_its_advice(torch_gpu):
    (eager,) = bench.run("timm:resnet18", devices="torch-cuda", precisions="fp16", options="graph=off")
    replayed = followed(advised(eager)["cuda-graph"])
    compiled = followed(advised(replayed)["compile"])
    print([result.timing.median_ms for result in (eager, replayed, compiled)])
    assert compiled.options == {"channels_last": "on", "compile": "on"}


def test_every_rule_is_followed_and_shown_to_gain():
    names = {rule.name for rule in RULES}
    assert names == RUNS.keys() | NEEDS_A_REAL_GPU
    assert names == {name.split()[0] for name in REAL_PAIRS} | {
        name for name, (_, cost) in RUNS.items() if cost
    }


def test_only_what_the_device_and_the_network_can_obey_is_advised():
    result = stored("5d90c061")
    assert not advised(changed(result, alternatives=[]))
    assert advised(changed(result, alternatives=["--streams"])).keys() == {"streams"}
    stored_in_fp32 = changed(stored("1ec90172"), alternatives=["--fp16"], command="bench run net.onnx")
    assert not advised(stored_in_fp32)


@pytest.mark.parametrize(("ending", "name"), [("7fda002a", "gelu"), ("7e8e6d0e", "sums")])
def test_pytorch_is_advised_to_compile_before_it_is_advised_a_rewrite(ending, name):
    compiled = stored(ending)
    assert name in advised(compiled)
    eager = changed(
        compiled,
        command=compiled.command.replace(" --option compile=on", ""),
        options={"channels_last": "on"},
        alternatives=[*compiled.alternatives, "--option compile=on"],
    )
    assert advised(eager, results=[]).keys() & {"compile", name} == {"compile"}


def test_more_threads_are_not_advised_on_a_busy_machine():
    result = stored("ca82c450")
    assert "threads" in advised(changed(result, alternatives=[]), results=[])
    assert "threads" not in advised(changed(result, timing__interval_ms=[1, 1000]), results=[])


def test_a_tiny_network_is_not_advised_int8():
    assert "int8" not in advised(run(TINY, "cpu", threads=1, profile=True))


def test_a_run_records_what_it_could_have_obeyed():
    found = run(TINY, "cpu", threads=1).alternatives
    assert {"--int8", "--profile"} <= set(found)
    assert not {"--fp16", "--fp32", "--streams", "--effort", "--rewrite strides"} & set(found)


def test_trained_weights_are_not_quantised_without_real_items():
    result = changed(stored("5215c44b"), workload__weights="mine.caffemodel", alternatives=["--int8"])
    found = bench.explain(result)
    assert not found.advice and "--data" in str(found)
    assert "int8" in advised(changed(result, command=f"{result.command} --data set"))


def test_advice_that_was_tried_is_quoted_if_it_gained_and_dropped_if_it_lost():
    before, after = stored("3730309d"), stored("c6f105f6")
    case = Case(before, Command.parse(before.command), [before, after])
    assert "1.70× faster" in advice_for(case)[0].why
    slower = changed(after, timing__median_ms=9)
    assert not advice_for(replace(case, others=[before, slower]))


@settings(max_examples=30)
@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=3, max_size=3))
def test_users_text_stays_one_word_of_the_command(texts):
    path, name, layer_name = texts
    words = ["bench", "run", f"./{path}", f"--name={name}", "--output", layer_name, "--output", "--fp32"]
    result = changed(stored("1ec90172"), command=shlex.join([*words, "--fp32", "--batch", "1"]))
    assert shlex.split(advised(result, results=[])["fp16"]) == [*words, "--fp16", "--batch", "1"]
