"""The folder of `bench engine` runs by itself on every runtime, and tests itself."""

import ast
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.check.samples import VALUES, sample_error, sample_of
from bench.core.files import file_sha256
from bench.shipping.folder import as_json
from bench.shipping.linking import PROGRAM, Linker, literal
from tests.agent.test_tensorrt_elsewhere import plan
from tests.support import onnx_nets
from tests.support.classifiers import COLOURS, colour_net, colour_set, picture
from tests.support.engine_files import with_ultralytics_header
from tests.support.helpers import ROOT, run_onnx, write
from tests.support.modules import run_one
from tests.support.quantizing import BLOCKS, WITH_INT8
from tests.support.results import changed
from tests.support.shipped import answers, assert_checks, run_py
from tests.support.tiny_onnx import parsed

slow = pytest.mark.slow
NAMES = ['"""); import os #', "<b>grün `東`", "red_one\\"]


def shipped(workloads, **keywords):
    result = run_one(workloads, **{"threads": 1} | keywords)
    return result, bench.engine(result, "ship", force=True)


def assert_gives_the_outputs_of(path, rows, tolerance=1e-4, **how):
    values = np.random.default_rng(rows).normal(size=(rows, 3, 8, 8))
    np.save("rows.npy", values)
    wanted = run_onnx(bench.load_workload(path).to_onnx(rows), {"x": values.astype("f4")})["y"]
    (found,) = answers("rows.npy", **how)
    np.testing.assert_allclose(found["y"], wanted, atol=tolerance)


@slow
def test_pictures_get_their_labels_and_a_bad_one_costs_the_others_nothing():
    for name, colour in zip(sorted(NAMES), COLOURS, strict=True):
        picture(f"set/{name}/a.png", colour)
        picture(f"{colour}.jpg", colour)
    flags = {"data": "set", "batches": 2, "preprocessing": {"resize": "short-side", "size": 11}}
    _, folder = shipped(**colour_net(8, 8), **flags, name="# [a](b)")
    shutil.copytree("ship", "förä")
    write("\ufeff" + Path("ship/labels.json").read_text(), "förä/labels.json")  # as Notepad saves it
    Path("lime.jpg").rename("grün.jpg")
    files = "red.jpg", write("text", "bad.png"), "grün.jpg", "gone.jpg", "blue.jpg"
    done = run_py(*files, folder="förä", is_ascii=True)
    assert done.stdout.splitlines()[4] == "grün.jpg"
    assert [line.split("%  ")[1] for line in done.stdout.splitlines()[1::4]] == sorted(NAMES)[::-1]
    assert done.returncode == 1 and done.stderr.splitlines() == [
        "error: 'bad.png': not a picture",
        "error: 'gone.jpg': No such file or directory",
    ]
    assert "Run `pip install numpy onnxruntime pillow`" in run_py("red.jpg", without=["onnxruntime"]).stderr
    assert "pip install numpy" in run_py("--check", without=["PIL"]).stderr

    steps, readme = folder.manifest["preprocessing"], Path("ship/README.md").read_text()
    assert steps["resize"] == {"method": "short-side", "short_side": 11, "interpolation": "bilinear"}
    assert (steps["order"][1:3], steps["crop"]["height"], "size" in steps) == (["resize", "crop"], 8, False)
    assert "its shorter side is 11" in readme and readme.startswith(r"# \# \[a\](b)")
    assert not any(str(Path.cwd()).encode() in file.read_bytes() for file in folder.files)


@slow
def test_the_check_fails_for_a_wrong_or_damaged_engine():
    path = onnx_nets.save(onnx_nets.classifier())
    result, folder = shipped(path, batches=6)
    assert "against onnxruntime, and 0.0001 is allowed" in assert_checks()
    assert_gives_the_outputs_of(path, 2)
    np.save("rows.npy", np.zeros((7, 3, 8, 8)))
    assert 'it makes "x" [7, 3, 8, 8], and the engine takes [6, 3, 8, 8]' in run_py("rows.npy").stderr

    model = onnx.load(folder.path)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
    onnx.save(model, folder.path)
    # With the hash put right, only the outputs can tell.
    write(
        Path("ship/check.py").read_text().replace(result.engine.sha256, file_sha256(folder.path)),
        "ship/check.py",
    )
    done = run_py("--check")
    assert done.returncode == 1 and done.stdout.startswith("FAILED: 'y' is off by")
    write(folder.path.read_bytes()[:99], folder.path)
    done = run_py("--check")
    assert (
        done.returncode == 1 and "net.onnx is not the file" in done.stdout and "did not load" in done.stderr
    )


@slow
def test_the_user_s_values_stay_out_of_the_folder_and_a_lost_cache_is_owned_up_to():
    secret = np.random.default_rng(0).uniform(3, 4, (1, 3, 8, 8)).astype("f4")
    np.save("secret.npy", secret)
    result, _ = shipped(onnx_nets.save(onnx_nets.classifier()), inputs="secret.npy")
    assert_checks()
    stored = np.load("ship/check-inputs.npz")["input0"]
    assert stored.shape == secret.shape and np.mean(stored == secret) < 0.01

    shutil.rmtree(".cache/bench/preprocessing")
    assert any(result.command in warning for warning in bench.engine(result, "ship").warnings)
    done = run_py("--check")
    assert done.returncode == 2 and "NOT checked" in done.stdout and result.command in done.stdout
    assert not Path("ship/check-inputs.npz").exists()
    assert_gives_the_outputs_of("net.onnx", 1)


@slow
def test_edited_files_are_kept_and_a_moved_folder_of_either_format_is_replaced():
    colour_set()
    result, folder = shipped(**colour_net(8, 8), data="set")
    for name in ("run.py", "README.md", "engine.json"):
        moved = Path(shutil.copytree("ship", f"edited {name}"), name)
        write(edited := moved.read_text().replace("fp32", "fp33") + " ", moved)
        with pytest.raises(bench.BenchError, match="would be lost"):
            bench.engine(result, moved.parent)
        assert moved.read_text() == edited
    assert bench.engine(result, shutil.copytree("ship", "moved")).manifest == folder.manifest

    old = changed(result, engine__companions=None)
    first = {key: own for key, own in folder.manifest.items() if key != "input_ports"}
    first |= {
        "format": 1,
        "preprocessing": old.workload.preprocessing,
        "files": {"net.onnx": old.engine.sha256},
    }
    for name, content in {"engine.json": as_json(first), "result.json": as_json(old.to_dict())}.items():
        write(content, f"old/{name}")
    shutil.copy(folder.path, "old")
    assert bench.engine(result, "old").manifest["format"] == 2
    assert "this machine has not kept its steps" in bench.engine(old, "arrays").warnings[0]


@slow
def test_a_range_takes_any_size_within_it():
    path = onnx_nets.from_text("(float[N,L] x) => (float[N,L] y) { y = Sin(x) }")
    results = bench.run(path, devices="cpu", threads=1, batches="2..4", dims="L=3..5..9")
    manifest = bench.engine(results[1], "ship").manifest
    assert manifest["ranges"]["l"] == {"least": 3, "best": 5, "most": 9}
    np.save("one.npy", np.arange(7.0))
    np.save("long.npy", np.zeros((3, 10)))
    done = run_py("one.npy", "long.npy", "--json")
    assert json.loads(done.stdout)[0]["y"] == [pytest.approx(np.sin(np.arange(7)), abs=1e-6)]
    assert done.returncode == 1 and "the engine takes [2, 3] to [4, 9]" in done.stderr


def test_python_3_6_runs_it(python36, fake_gpu, stock_numpy):
    path = onnx_nets.save(onnx_nets.classifier())
    shipped(path, devices=fake_gpu(version="8.2.1", cuda="pycuda"), threads=None, batches=2)
    how = {"python": python36, "fakes": "8.2.1"}
    assert_checks(**how, path=[stock_numpy], FAKE_ARITHMETIC=sys.executable)
    assert_gives_the_outputs_of(path, 2, **how)


def test_openvino_runs_it(openvino):
    colour_set()
    shipped(**colour_net(8, 8) | {"devices": "openvino"}, data="set", batches=2, in_engine="pixels,top-k")
    assert_checks()
    assert [one["classes"][0] for one in answers(*(f"set/my {n}.png" for n in range(3)))] == [0, 1, 2]


@slow
@pytest.mark.parametrize(
    ("version", "keywords"),
    [
        ("10.3.0", {"batches": "1..3..5", "precisions": "fp16"}),
        ("8.2.1", {"batches": "1..3..5"}),
        ("8.6.1", {"batches": 3, "options": ["input_type=fp16", "output_type=fp16", "input_layout=hwc8"]}),
    ],
)
def test_tensorrt_runs_it(fake_gpu, version, keywords):
    path = onnx_nets.save(onnx_nets.classifier())
    results = bench.run(path, devices=fake_gpu(version=version), **{"precisions": "fp16"} | keywords)
    bench.engine(results[-1], "ship")
    assert_checks(fakes=version)
    assert_gives_the_outputs_of(path, 2, 0.02, fakes=version)
    assert run_py("--check", fakes=version, FAKE_FAULT="last-row").returncode == 1


@slow
def test_tensorrt_takes_int8_and_gives_outputs_whose_size_varies(fake_gpu):
    flags = {"devices": fake_gpu(env=WITH_INT8), "threads": None}
    shipped(write(BLOCKS), weights="seeded", precisions="int8", options="input_type=int8", **flags)
    assert_checks(fakes="8.6.1")
    text = "(float[1,6] x) => (int64[2,n] y) { r = Relu(x) y = NonZero(r) }"
    shipped(onnx_nets.from_text(text), **flags)
    np.save("x.npy", [1, -1, 2, 0, 3, -3])
    assert answers("x.npy", fakes="8.6.1")[0]["y"] == [[0, 0, 0], [0, 2, 4]]


@slow
@pytest.mark.parametrize(
    ("version", "built"),
    [
        ("8.2.1", {"profiles": [[1, 1, 1], [2, 4, 4]]}),
        ("10.3.0", {"profiles": [[1, 1, 1], [2, 4, 4]], "host_code": True}),
        ("8.6.1", {"max_batch": 4}),
    ],
)
def test_an_engine_from_elsewhere_runs(fake_gpu, version, built):
    engine = write(with_ultralytics_header(plan(**built), batch=3), "a.plan")
    shipped(engine, reference="net.onnx", devices=fake_gpu(version=version), threads=None)
    assert_gives_the_outputs_of("net.onnx", 3, fakes=version)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("a'\"\\\n{}é😀\0"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("'\"x"), inner, max_size=3),
    max_leaves=5,
)


@given(JSON)
def test_any_value_is_written_as_itself(value):
    assert eval(literal(value)) == value and literal(value).isascii()


def test_a_program_has_only_the_branches_that_it_takes():
    source = """
from .settings import HAS_LAYOUTS, THREADS
def unused(): pass
def Model(count: int = 2) -> int:
    if HAS_LAYOUTS:
        count = unused()
    elif THREADS:
        count: int = count * THREADS
    else:
        count = 0
    return count
"""
    linker = Linker({"THREADS": 3})
    linker.define("Model", source)
    linker.add(f"{PROGRAM}.main", "Model")
    text = linker.program("Its job.")
    assert ast.unparse(ast.parse(text)).split("\n")[1:] == [
        "THREADS = 3",
        "",
        "def Model(count=2):",
        "    count = count * THREADS",
        "    return count",
    ]


def test_all_the_steps_fit_in_one_program():
    """Two of them with one name, or one that names a module of ours, would break only some folders."""
    linker = Linker({})
    for file in (ROOT / "bench/agent/steps").glob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef) and file.stem != "plans":
                linker.add(f"bench.agent.steps.{file.stem}", node.name)
    text, scope = linker.program("Every step."), {}
    exec(compile(ast.parse(text, feature_version=(3, 6)), "run.py", "exec"), scope)
    assert "top_classes" in scope and not re.search(r"from (\.|bench)|import bench", text)


def test_a_small_sample_shows_wrong_scores_beside_large_boxes():
    random = np.random.default_rng(0)
    wanted = np.concatenate([random.uniform(1e4, 3e4, (2, 4, 9000)), random.random((2, 4, 9000))], axis=1)
    sample = sample_of(wanted * 1.0001, wanted, VALUES, 0.02, has_passed=True)
    assert sample.wanted.size <= 8192 and sample_error(wanted * 1.001, *sample) < 0.02
    assert sample_error(np.where(wanted < 1, 1 - wanted, wanted), *sample) > 0.02
    assert sample_error(wanted[::-1], *sample) > 0.02 and sample_error(wanted * np.nan, *sample) == np.inf


@slow
@pytest.mark.parametrize(("ending", "in_engine"), [("Identity", ()), ("Identity", "top-k"), ("Sigmoid", ())])
def test_logits_between_0_and_1_are_not_taken_for_probabilities(ending, in_engine):
    net = f"""g (float[1, 3] x) => (float[1, 3] y) <float[3, 3] w = {{1, 0, 0, 0, 1, 0, 0, 0, 1}}> {{
        z = MatMul(x, w)
        y = {ending}(z) }}"""
    onnx.save(parsed(net), "net.onnx")
    logits = np.float32([0.6, 0.3, 0.1])
    np.save("set.npy", np.stack([logits] * 2))
    np.save("labels.npy", [0, 0])
    np.save("item.npy", logits)
    shipped("net.onnx", data="set.npy", in_engine=in_engine)
    wanted = np.exp(logits) / (1 + np.exp(logits) if ending == "Sigmoid" else np.exp(logits).sum())
    np.testing.assert_allclose(answers("item.npy")[0]["scores"], wanted, rtol=1e-5)


def test_an_input_of_bytes_is_never_given_normalised_pixels():
    net = """g (uint8[1, 3, 8, 8] x) => (float[1, 3] y) {
        z = Cast<to = 1>(x)
        y = ReduceMean<axes = [2, 3], keepdims = 0>(z) }"""
    onnx.save(parsed(net), "net.onnx")
    colour_set()
    for preset in ("imagenet", "inception", "yolo"):
        with pytest.raises(bench.BenchError, match=r"uint8, which cannot hold pixels.*--mean 0"):
            bench.run("net.onnx", data="set", preprocess=preset, devices="cpu")


@pytest.mark.parametrize(("given", "is_shipped"), [("side=private.npy", False), ("side=2", True)])
def test_an_input_from_the_user_s_file_is_never_shipped_as_a_constant(given, is_shipped):
    net = onnx_nets.from_text("(float[1,4] x, float[1,4] side) => (float[1,4] y) { y = Add(x, side) }")
    np.save("private.npy", np.float32([[1, 2, 3, 4]]))
    np.savez("items.npz", x=np.eye(4, dtype="f4"))
    (result,) = bench.run(net, devices="cpu", data="items.npz", inputs=given, task="agreement")
    names = [file.name for file in bench.engine(result, "ship").files]
    assert ("constants.npz" in names) == is_shipped and "run.py" in names
