import json
from pathlib import Path

import pytest

import bench
from bench.sweeps.suite import suites
from tests.support.helpers import ROOT, cli, data, layer, write

pytestmark = pytest.mark.slow

NET = data(1, 2, 6, 6) + layer(
    "Pooling", "pooling_param { pool: $Method kernel_size: ${kernel} }", top="pool"
)
MINE = f"net = '''{NET}'''\n[grid]\nmethod = {{ max = 'MAX', mean = 'AVE' }}\nkernel = [2, 9]\n"


@pytest.mark.parametrize(
    ("name", "count"),
    [("global-pooling", 18), ("deconvolution", 36), ("3d", 18), ("lrn", 16)],
)
def test_the_shipped_suites_hold_against_caffe(caffe_device, name, count):
    found = bench.sweep(name, device="cpu")
    assert [(outcome.verdict, outcome.reference) for outcome in found.outcomes] == [("pass", "caffe")] * count
    assert suites()[name].parent == ROOT / "suites"


def test_the_pooling_suite_holds_against_caffe(caffe_device):
    """Every stride divides 60 as it does 300, so the windows meet the edges of a smaller picture alike."""
    text = suites()["pooling"].read_text()
    assert suites()["pooling"].parent == ROOT / "suites" and "300, 300" in text
    found = bench.sweep(write(text.replace("300, 300", "60, 60"), "small.toml"), device="cpu")
    assert [(outcome.verdict, outcome.reference) for outcome in found.outcomes] == [("pass", "caffe")] * 32


def test_a_user_s_suite_is_found_by_name_shown_as_a_grid_and_saved():
    write("\ufeff" + MINE.replace("\n", "\r\n").replace("[grid]", "[Grid]"), "suites/Mine.toml")
    assert "mine" in cli("sweep").stdout
    done = cli("sweep", "MINE", "--device", "cpu")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and {"method kernel 2 kernel 9", "max pass 0.0e+00 invalid"} <= set(lines)
    assert 'invalid: method max, kernel 9: Mine.toml, line 2 of its net: layer "pool"' in done.stdout
    (saved,) = Path("results").iterdir()
    assert (
        len(json.loads(saved.read_text())["outcomes"]) == 4 and bench.load_results(on_skip=pytest.fail) == []
    )


def test_an_all_zero_output_is_called_that_and_a_crash_costs_one_point(fake_gpu):
    done = cli("sweep", write(MINE, "mine.toml"), "--device", fake_gpu(fault="node:pool::0"))
    assert done.returncode == 1 and "fail all zeros" in done.stdout and '"pool" is all zeros' in done.stdout
    found = bench.sweep("mine.toml", device=fake_gpu(fault="crash-in-fp16"), precision="fp16")
    assert [outcome.verdict for outcome in found.outcomes] == ["error", "invalid"] * 2 and found.has_failed


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MINE.replace("kernel =", "kernal ="), r'\$kernel has no values. Did you mean "kernal"'),
        (MINE + "stride = 2", r"the net has no \$stride"),
        (MINE.replace("[2, 9]", "[]"), "0 points"),
        (MINE.replace("[2, 9]", str(list(range(600)))), "1,200 points"),
        (MINE.replace("Pooling", "Poling"), "line 2 of its net|Poling"),
        ("[grid]\nnet = 'x'", "Move it above"),
        ("format = 2\n" + MINE, "Upgrade bench"),
    ],
    ids=range(7),
)
def test_a_wrong_suite_gives_its_cause(text, cause):
    with pytest.raises(bench.BenchError, match=cause):
        bench.sweep(write(text, "mine.toml"))
    assert not Path("results").exists()
