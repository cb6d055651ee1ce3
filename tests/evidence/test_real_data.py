"""A trained network in 8 bits earns its pass on real items, prepared as the network wants them."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import bench
from bench.results.store import save_result
from tests.support import onnx_nets
from tests.support.classifiers import colour_net, colour_set
from tests.support.helpers import cli, write
from tests.support.lossy import MILD, RUINED, SOUND, lossy, run
from tests.support.results import changed
from tests.support.tiny_onnx import noise, saved

pytestmark = pytest.mark.slow


def refusal(function, *arguments, **keywords):
    with pytest.raises(bench.BenchError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


@pytest.mark.parametrize("source", ["noise", "inputs", "scales"])
def test_calibration_without_real_data_is_timed_but_never_picked_or_handed_over(source):
    net = lossy(SOUND)
    options = {"inputs": {"x": noise(1, 64)}} if source == "inputs" else {}
    more = {"calibration": "noise.scales"} if source == "scales" else {}
    bench.calibrate(net, "noise.scales")
    wide, narrow = bench.run(net, devices="cpu", precisions=["fp32", "int8"], **options, **more)
    assert (narrow.outcome, narrow.status) == ("unchecked", "ok") and narrow.timing.median_ms
    assert bench.pick(by="throughput").best == wide and not bench.pick().ties
    assert "no real item" in refusal(bench.engine, narrow, "ship")
    loaded = bench.load_workload(net, **options)
    assert "no real item" in refusal(bench.export, loaded, "out.onnx", precision="int8", **more)
    assert not Path("ship").exists() and not Path("out.onnx").exists()
    assert "no real item" in bench.engine(narrow, "ship", force=True).manifest["objections"][0]
    assert bench.export(loaded, "out.onnx", precision="int8", force=True, **more).path.exists()


def test_a_pass_that_an_earlier_release_gave_on_noise_is_not_trusted_or_resumed():
    net = lossy(SOUND)
    old = changed(run(net, out="scratch"), accuracy__verdict="pass", warnings=[])
    file = save_result(old, Path("results"))
    assert "no real data" in bench.pick().rejected[0].reason and bench.pick().best is None
    assert cli("engine", file, "-o", "ship").returncode == 2
    assert json.loads(bench.report(output="a.json").read_text())["best"][0]["latency"] is None
    assert run(net, resume=True).outcome == "unchecked"


def test_tune_recommends_nothing_that_was_calibrated_on_noise():
    assert bench.tune(lossy(SOUND), device="cpu", precisions="int8", budget=1).best is None


@pytest.mark.parametrize(("kind", "outcome"), [(SOUND, "pass"), (RUINED, "fail")])
def test_calibration_alone_holds_items_out_and_the_engine_is_judged_on_them(kind, outcome):
    net = lossy(kind)
    np.save("others.npy", noise(300, 64, seed=5))
    result = run(net, calibration="others.npy")
    held_out = result.accuracy.held_out
    assert (result.outcome, result.quantization.items, held_out.items) == (outcome, 240, 60)
    assert list(held_out.by_name) == ["same_class", "relative_error"] and result.accuracy.data is None
    options = {"precision": "int8", "calibration": "others.npy", "results": []}
    if outcome == "pass":
        assert bench.export(net, "out.onnx", **options).scores.items == 60
    else:
        assert "same_class" in refusal(bench.export, net, "out.onnx", **options)


def test_held_out_items_that_have_labels_show_a_loss():
    result = run(lossy(MILD), calibration="net.npz")
    assert result.outcome == "pass" and result.accuracy.held_out.engine.top1 < 92
    assert "loses" in bench.pick(max_drop=5).nearest_miss.reason


@pytest.mark.parametrize("rows", [noise(1, 64), np.repeat(noise(1, 64), 9, axis=0)])
def test_with_no_item_to_hold_out_it_is_unchecked(rows):
    np.save("few.npy", rows)
    assert run(lossy(SOUND), calibration="few.npy").outcome == "unchecked"


@pytest.mark.parametrize(("kind", "outcome"), [(SOUND, "pass"), (RUINED, "unchecked")])
def test_a_file_of_scales_remembers_that_it_ruins_its_net(kind, outcome):
    _, warning = bench.calibrate(net := lossy(kind), "net.scales", calibration="others.npy")
    assert (run(net, calibration="net.scales").outcome, bool(warning)) == (outcome, outcome != "pass")


@pytest.mark.parametrize(
    ("kind", "items", "said"),
    [(MILD, "net.npz", "worse than the reference"), ((45, 1), "others.npy", "of its answers are")],
)
def test_a_file_of_scales_remembers_a_loss_that_is_short_of_ruin(kind, items, said):
    _, warning = bench.calibrate(net := lossy(kind), "net.scales", calibration=items)
    assert said in warning and run(net, calibration="net.scales").outcome == "unchecked"
    assert said in refusal(bench.export, net, "out.onnx", precision="int8", calibration="net.scales")


def fragile_attention():
    """One channel of the queries is loud and unheard, so 8-bit attention rounds all the others to zero."""
    graph = """g (float[N,6,32] x) => (float[N,6,32] y) {
        plain = MatMul(x, same) q = Add(plain, loud) k = MatMul(x, deaf) v = MatMul(x, other)
        qs = Reshape(q, split) ks = Reshape(k, split) vs = Reshape(v, split)
        heads = Transpose<perm=[0,2,1,3]>(qs) keys = Transpose<perm=[0,2,3,1]>(ks)
        values = Transpose<perm=[0,2,1,3]>(vs) scores = MatMul(heads, keys) shares = Softmax(scores)
        mixed = MatMul(shares, values) turned = Transpose<perm=[0,2,1,3]>(mixed)
        context = Reshape(turned, whole) y = MatMul(context, same) }"""
    np.savez("items.npz", x=noise(40, 6, 32))
    return saved(
        graph,
        same=np.eye(32, dtype=np.float32),
        deaf=np.diag(np.float32([0] + [1] * 31)),
        other=noise(32, 32),
        loud=np.float32([5000] + [0] * 31),
        split=np.int64([0, 6, 1, 32]),
        whole=np.int64([0, 6, 32]),
    )


def test_scales_that_ruin_only_a_gpu_s_form_pass_on_a_cpu_and_are_refused_for_tensorrt():
    scales, warning = bench.calibrate(net := fragile_attention(), "net.scales", calibration="items.npz")
    assert scales.gpu_fault and not scales.fault and "TensorRT" in warning
    asked = {"precision": "int8", "calibration": "net.scales"}
    assert bench.export(net, "cpu.onnx", target="cpu", **asked).path.exists()
    assert scales.gpu_fault in refusal(bench.export, net, "gpu.onnx", target="tensorrt", **asked)
    assert run(net, calibration="net.scales").outcome == "pass"


def test_scales_that_ruin_only_7_bit_weights_are_refused_for_any_cpu():
    """A weight that is never used sets each column's scale, and in 7 bits all the others round to zero."""
    weights, items = np.sign(noise(64, 20)), noise(100, 64)
    weights[0], items[:, 0] = 127, 0
    np.save("items.npy", items)
    net = saved("g (float[n,64] x) => (float[n,20] y) { y = Gemm(x, w) }", w=weights)
    scales, warning = bench.calibrate(net, "net.scales", calibration="items.npy")
    assert scales.fault_in_7_bits and not (scales.fault or scales.gpu_fault) and "7-bit" in warning
    asked = {"precision": "int8", "calibration": "net.scales"}
    assert bench.export(net, "gpu.onnx", target="tensorrt", **asked).path.exists()
    assert scales.fault_in_7_bits in refusal(bench.export, net, "cpu.onnx", target="cpu", **asked)


@pytest.mark.parametrize(("kind", "on_data"), [(SOUND, "pass"), (RUINED, "fail")])
def test_a_file_of_scales_that_was_never_tried_vouches_for_nothing(kind, on_data):
    bench.calibrate(net := lossy(kind), "net.scales", calibration="others.npy")
    content = json.loads(Path("net.scales").read_text())
    Path("net.scales").write_text(json.dumps(content | {"fault": None, "was_tried": False}))
    result = run(net, calibration="net.scales")
    assert result.outcome == "unchecked" and result.timing.median_ms and bench.pick().best is None
    for target in ("cpu", "tensorrt"):
        asked = {"precision": "int8", "calibration": "net.scales", "target": target}
        assert "never tried" in refusal(bench.export, net, "out.onnx", **asked)
    assert run(net, calibration="net.scales", data="net.npz").outcome == on_data


@pytest.mark.parametrize("calibration", ["others.npy", "net.scales"])
def test_a_stored_pass_that_no_real_item_supports_is_measured_again_before_it_is_trusted(calibration):
    bench.calibrate(net := lossy(SOUND), "net.scales", calibration="others.npy")
    result = run(net, calibration=calibration, out="scratch")
    old = changed(result, accuracy__held_out=None, quantization__was_tried=None)
    file = save_result(old, Path("results"))
    assert bench.pick().best is None and "no real data" in refusal(bench.engine, file, "ship")
    again = run(net, calibration=calibration, resume=True)
    assert again.created > old.created and bench.pick().best == again
    assert run(net, calibration=calibration, resume=True) == again


@pytest.mark.parametrize("untried", [{"precision": "fp8"}, {"precision": "int8", "without": "smoothing"}])
def test_scales_vouch_only_for_the_forms_that_they_were_tried_in(untried):
    bench.calibrate(net := lossy(SOUND), "net.scales", calibration="others.npy")
    asked = {"target": "tensorrt", "calibration": "net.scales"}
    assert bench.export(net, "tried.onnx", precision="int8", **asked).path.exists()
    assert "tried only in INT8" in refusal(bench.export, net, "other.onnx", **asked, **untried)


def language_model():
    """A large direction that all the tokens share leaves their differences few of INT8's levels."""
    graph = """g (int64[batch,16] input_ids) => (float[batch,16,50] logits) {
        rows = Gather(table, input_ids) logits = MatMul(rows, head) }"""
    np.savez("tokens.npz", input_ids=np.random.default_rng(0).integers(50, size=(60, 16)))
    return saved(graph, table=noise(50, 32), head=noise(32, 50, seed=1) + 150 * noise(32, 1, seed=2))


def test_a_language_model_whose_next_tokens_change_fails_although_its_outputs_are_close():
    wide, narrow = bench.run(language_model(), devices="cpu", precisions=["fp32", "int8"], data="tokens.npz")
    assert (wide.outcome, wide.metrics["same_token"].value) == ("pass", 100)
    assert narrow.metrics["relative_error"].value < 0.05 and narrow.metrics["same_token"].value < 60
    assert narrow.outcome == "fail" and "same_token" in narrow.reason


@pytest.mark.parametrize("flags", [{"data": "set"}, {"calibration": "set", "precisions": "int8"}])
@pytest.mark.parametrize("kind", ["onnx", "caffe"])
def test_pictures_are_refused_until_their_preprocessing_is_stated(kind, flags):
    colour_set()
    net = colour_net(8, 8) | {"preprocess": None}
    if kind == "onnx":
        net = {"workloads": onnx_nets.save(onnx_nets.classifier()), "devices": "cpu"}
    assert "imagenet, inception, clip, caffe, detr, yolo, raw" in refusal(bench.run, **net, **flags)
    assert not Path("results").exists()
    (raw,) = bench.run(**net | {"preprocess": "RAW"}, **flags)
    (flagged,) = bench.run(**net, **flags, preprocessing={"channels": "BGR"})
    assert raw.status == "ok" and raw.workload.preprocessing == flagged.workload.preprocessing
    assert raw.workload.preprocessing.items() >= {"size": [256, 256], "mean": [], "scale": 1}.items()


@pytest.mark.parametrize(
    "command",
    [
        "calibrate -o a.scales --calibration",
        "diagnose --data",
        "export -o a.onnx --int8 --data",
        "tune --data",
    ],
)
def test_every_command_refuses_such_pictures(command):
    colour_set()
    word, *flags = command.split()
    done = cli(word, onnx_nets.save(onnx_nets.classifier()), *flags, "set")
    assert done.returncode == 2 and "--preprocess" in done.stderr


def test_a_module_of_one_s_own_is_not_assumed_to_want_imagenet_s_preprocessing(torch):
    colour_set()
    module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    assert "--preprocess" in refusal(bench.run, (module, torch.zeros(1, 3, 8, 8)), data="set", devices="cpu")


def test_an_input_that_the_data_lacks_is_never_filled_with_noise():
    graph = "g (float[n,4] a, float[n,4] b) => (float[n,4] y) { m = MatMul(a, w) y = Add(m, b) }"
    net = saved(graph, w=noise(4, 4))
    np.savez("set.npz", a=noise(9, 4))
    assert 'no array for the input "b"' in refusal(run, net, "fp32", data="set.npz")
    assert run(net, "fp32", data="set.npz", inputs={"b": 0}).accuracy.data.items == 9


def test_the_shipped_file_scores_in_plain_onnx_runtime_as_its_result_says(shared):
    net, pictures = shared / "data/squeezenet-trained", shared / "data/imagenet-500"
    lines = (pictures / "val.txt").read_text().splitlines()[::5]
    write("\n".join(f"{pictures / line}" for line in lines), "val.txt")
    flags = {"weights": net / "weights.caffemodel", "preprocessing": {"mean": "104,117,123"}}
    np.save("calibration.npy", [tensor_of(file) for file in sorted(pictures.rglob("*.JPEG"))[1::20]])
    result = run(net / "deploy.prototxt", data="val.txt", calibration="calibration.npy", **flags)
    session = onnxruntime.InferenceSession(bench.engine(bench.pick().best, "ship").path)
    hits = [
        session.run(["pool_final"], {"data": tensor_of(pictures / name)[None]})[0].argmax() == int(label)
        for name, label in (line.rsplit(maxsplit=1) for line in lines)
    ]
    assert sum(hits) == result.accuracy.top1 > 55


def tensor_of(file):
    picture = np.float32(Image.open(file).convert("RGB").resize((256, 256), Image.BILINEAR))
    return (picture[14:241, 14:241, ::-1] - np.float32([104, 117, 123])).transpose(2, 0, 1)
