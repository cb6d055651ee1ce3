"""With no values given, each input is run on what the graph shows it to mean."""

import numpy as np
import pytest

import bench
from tests.support.helpers import cli, data, layer, write
from tests.support.onnx_nets import from_text


def run(path, **options):
    (result,) = bench.run(path, **{"devices": "cpu"} | options)
    return result


def values(path, batch=1, **options):
    return bench.load_workload(path, **options).inputs(batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "y = Sqrt(a)",
        "r = Div(a, b) y = Log(r)",
        "y = Acosh(a)",
        "n = Neg(a) y = Log(n)",
        "y = Pow(a, b)",
        "s = Asin(b) y = Add(a, s)",
    ],
)
def test_a_net_that_is_undefined_on_noise_gets_a_valid_input(body):
    result = run(
        from_text(f"(float[batch,9] a, float[batch,9] b) => (float[batch,9] y) {{ {body} }}"), batches=5
    )
    assert result.outcome == "pass" and "NaN" in str(result.workload.input_values)


def test_so_does_a_caffe_net(caffe_device):
    result = run(write(data(1, 9) + layer("Log")))
    assert (result.outcome, result.accuracy.reference) == ("pass", "caffe")


@pytest.mark.slow
def test_where_no_range_is_valid_the_input_and_the_flag_are_named():
    path = from_text(
        "(float[1,9] depth) => (float[1,9] y) { s = Sub(depth, far) y = Sqrt(s) }", far=np.float32(50)
    )
    done = cli("run", path, "--device", "cpu")
    assert done.returncode == 2 and '"y" (Sqrt)' in done.stderr and "--input depth=LOW..HIGH" in done.stderr
    done = cli("run", path, "--device", "cpu", "--input", "depth=60..80")
    assert done.returncode == 0 and 'the input "depth" is 60 to 80' in done.stdout


@pytest.mark.parametrize(
    ("body", "ends"),
    [
        ("y = Gather(table, ids)", (0, 99_999)),
        ("f = Flatten(ids) c = Cast<to = 6>(f) y = Gather(table, c)", (0, 99_999)),
        ("s = Add(ids, two) y = Gather(table, s)", (0, 99_997)),
        ("y = Gather<axis = 1>(table, ids)", (0, 2)),
        ("a = Gather(table, ids) b = Gather(small, ids) y = Add(a, b)", (0, 6)),
        ("y = OneHot(ids, two, pair)", (0, 1)),
    ],
)
def test_indices_span_their_table(body, ends):
    constants = {"table": (100_000, 3), "small": (7, 3), "two": np.int64(2), "pair": np.float32([0, 1])}
    path = from_text(f"(int64[batch,64] ids) => (float[?,?,?] y) {{ {body} }}", **constants)
    ids = values(path)["ids"]
    assert (ids.min(), ids.max()) == ends and len(np.unique(ids)) >= min(60, ends[1])


@pytest.mark.slow
def test_a_lookup_that_is_wrong_past_row_1_fails(fake_gpu):
    text = "(int64[1,32] ids) => (float[1,32,4] y) { i = Identity(ids) y = Gather(table, i) }"
    path = from_text(text, table=(500, 4))
    assert run(path, devices=fake_gpu()).outcome == "pass"
    assert run(path, devices=fake_gpu("short", "8.6.2", fault="two-rows")).outcome == "fail"


@pytest.mark.parametrize(
    ("kind", "name", "body"),
    [
        ("int64", "attention_mask", "c = Cast<to = 1>(attention_mask) y = Add(x, c)"),
        ("bool", "keep", "y = Where(keep, x, one)"),
        ("int32", "m", "c = Cast<to = 1>(m) y = Mul(x, c)"),
        ("float", "m", "i = Sub(one, m) b = Mul(i, low) y = Add(x, b)"),
    ],
)
def test_a_mask_is_ones_with_padding(kind, name, body):
    text = f"(float[batch,16] x, {kind}[batch,16] {name}) => (float[batch,16] y) {{ {body} }}"
    mask = values(from_text(text, one=np.float32(1), low=np.float32(-1e4)), 2)[name]
    assert mask.tolist() == [[1] * 14 + [0] * 2, [1] * 12 + [0] * 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        't = Transpose<perm = [1, 0, 2]>(x) all, y = GRU<hidden_size = 2>(t, w, r, "", n)',
        "c = Cast<to = 7>(n) y = Slice(x, zero, c, one)",
        "c = Cast<to = 7>(n) m = Less(places, c) y = Where(m, x, x)",
        "c = Cast<to = 7>(n) y = ReverseSequence<time_axis = 1, batch_axis = 0>(x, c)",
    ],
)
def test_a_length_is_the_full_length(body):
    constants = {"w": (1, 6, 4), "r": (1, 6, 2), "zero": [0], "one": [1], "places": np.arange(30)[:, None]}
    result = run(from_text(f"(float[1,30,4] x, int32[1] n) => (float[?,?,?] y) {{ {body} }}", **constants))
    assert (result.outcome, result.workload.input_values) == ("pass", {"n": "30, the full length"})


def test_a_count_that_sets_the_work_is_asked_for():
    path = from_text("(float[1,30] x, int64[1] k) => (float[?,?] y) { y, at = TopK(x, k) }")
    with pytest.raises(bench.BenchError, match=r'input "k".*--input k=VALUE'):
        run(path)
    assert run(path, inputs={"k": 7}).workload.outputs == {"y": [1, 7]}


@pytest.mark.slow
def test_a_size_that_was_given_is_kept():
    text = (
        "(float[?,8] query, float[?,8] keys) => (float[?,?] y) { t = Transpose(keys) y = MatMul(query, t) }"
    )
    results = bench.run(from_text(text), devices="cpu", input_shapes="keys=7x8", batches=[1, 3])
    assert [r.workload.inputs for r in results] == [{"query": [batch, 8], "keys": [7, 8]} for batch in (1, 3)]
    changed = run(from_text(text), input_shapes=["query=5x8", "keys=7x8"], batches=2)
    assert "--batch changes the --input-shape 5×8 to 2×8." in changed.warnings


def test_inputs_that_share_the_batch_take_it_from_either():
    path = from_text("(float[n,8] a, float[n,8] b) => (float[n,8] y) { y = Add(a, b) }")
    assert bench.load_workload(path, input_shapes="b=7x8").default_batch() == 7
    with pytest.raises(bench.BenchError, match="share one batch size"):
        run(path, input_shapes=["a=2x8", "b=7x8"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("12,batch_size,4", "y = MatMul(x, w)"),
        ("12,1,4", "all, y = RNN<hidden_size = 3>(x, i, r)"),
    ],
)
def test_the_batch_is_on_the_axis_that_the_file_means(shape, body):
    path = from_text(
        f"(float[{shape}] x) => (float[?,?,?] y) {{ {body} }}", w=(4, 3), i=(1, 3, 4), r=(1, 3, 3)
    )
    one, five = bench.run(path, devices="cpu", batches=[1, 5])
    assert (five.outcome, five.batch, five.workload.inputs) == ("pass", 5, {"x": [12, 5, 4]})
    assert one.workload.macs == five.workload.macs and bench.load_workload(path).default_batch() == 1
    assert "net (12" not in bench.report().read_text()  # both sizes are of one net
