"""Study files: saving them, running them from anywhere, and what they refuse."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bench
from bench.running.plan import load_workloads, plan_study
from bench.study.files import save_study, studies_of
from tests.support.classifiers import colour_net, colour_set
from tests.support.helpers import TINY, cli, write


def cells_of(workloads, **keywords):
    studies = studies_of(workloads, keywords)
    runs = zip(studies, load_workloads(studies), strict=True)
    return [cell for study, loaded in runs for cell in plan_study(study, loaded)]


def saved(path, workloads, **keywords):
    studies = studies_of(workloads, keywords)
    save_study(path, list(zip(studies, load_workloads(studies), strict=True)))
    return tomllib.loads(Path(path).read_text())


def hashes(cells):
    return [(cell.workload.name, cell.sha256) for cell in cells]


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    """Goes to a folder in which the names of the study's files mean other files."""

    def go():
        for name in (
            "net.prototxt",
            "colours.prototxt",
            "colours.caffemodel",
            "x.npy",
            "mean.npy",
            "set/val.txt",
        ):
            write("not this one", tmp_path / "far/away" / name)
        monkeypatch.chdir(tmp_path / "far/away")

    return go


@pytest.mark.slow
def test_a_saved_study_gives_the_same_results_from_another_folder(elsewhere):
    colour_net(8, 8)
    colour_set()
    flags = "--weights colours.caffemodel --preprocess raw --data set --device cpu --batch 1,2 --json"
    first = cli("run", "colours.prototxt", *flags.split(), "--save-study", "studies/colours.toml")
    assert tomllib.loads(Path("studies/colours.toml").read_text()) == {
        "workloads": ["../colours.prototxt"],
        "devices": ["cpu"],
        "batches": [1, 2],
        "data": "../set",
        "weights": "../colours.caffemodel",
        "preprocess": "raw",
    }
    elsewhere()
    second = cli("run", "../../studies/colours.toml", "--json")
    before, after = (
        [(r["cell_sha256"], r["accuracy"]["top1"]) for r in json.loads(one.stdout)] for one in (first, second)
    )
    assert before == after and [top1 for _, top1 in after] == [100, 100]
    assert len(bench.load_results("results")) == 2


@pytest.mark.parametrize(
    "keywords",
    [
        {"inputs": ["data=x.npy"]},
        {"inputs": {"data": "x.npy"}},
        {"inputs": [Path("x.npz")]},
        {"inputs": "data=-1..2.5"},
        {"input_shapes": {"data": (2, 3, 9, 9)}, "outputs": "fc"},
        {"preprocessing": {"mean": "mean.npy", "scale": "1/255", "size": 8}, "data": "set"},
        {"preprocessing": {"mean": "104, 117, 123", "std": (2, 2, 2)}, "data": "set", "limit": 3},
        {"precisions": ["fp32", "int8"], "calibration": "set", "calibrator": "mse", "preprocess": "raw"},
        {"weights": "seeded", "name": 'a "b" \\ c', "label": "two\nlines", "threads": "1,2"},
        {"options": {"optimization": "basic"}, "rewrite": "none", "rate": 30, "deadline": 5, "profile": True},
    ],
    ids=lambda keywords: "-".join(keywords),
)
@pytest.mark.parametrize("place", ["study.toml", "my studies/2/Study.TOML"])
def test_each_kind_of_option_gives_the_same_cells_from_another_folder(keywords, place, elsewhere, tmp_path):
    write(TINY)
    colour_set()
    np.save("x.npy", np.ones((1, 3, 8, 8)))
    np.savez("x.npz", data=np.ones((1, 3, 8, 8)))
    np.save("mean.npy", np.ones((3, 8, 8)))
    before = hashes(cells_of("net.prototxt", devices="cpu", **keywords))
    saved(place, "net.prototxt", devices="cpu", **keywords)
    assert str(tmp_path) not in Path(place).read_text()
    elsewhere()
    assert hashes(cells_of(tmp_path / place)) == before


def test_a_project_can_be_moved_with_its_study_and_its_devices(elsewhere, tmp_path):
    write(TINY, "project/nets/net.prototxt")
    write('[devices.mine]\nbackend = "onnxruntime"\n', "project/devices.toml")
    os.chdir("project")
    before = hashes(cells_of("nets/net.prototxt", devices="mine"))
    saved("study.toml", Path("nets/net.prototxt").resolve(), devices="mine")
    shutil.move(tmp_path / "project", tmp_path / "moved")
    elsewhere()
    assert hashes(cells_of("../../moved/study.toml")) == before


def test_a_net_at_the_top_of_a_checkout_keeps_its_name(elsewhere, tmp_path):
    subprocess.run(["git", "init", "-q", "checkout"], check=True)
    os.chdir("checkout")
    before = hashes(cells_of([write(TINY, "deploy.prototxt"), write(TINY, "other.prototxt")]))
    saved("study.toml", ["deploy.prototxt", "other.prototxt"])
    os.chdir(tmp_path)
    assert hashes(cells_of("checkout/study.toml")) == before


def test_the_default_set_and_tags_are_saved_as_names_that_no_folder_shadows(elsewhere, tmp_path):
    bench.new(write(TINY), "mine", tags="tiny")
    bench.add("mine")
    shutil.rmtree("mine")
    assert saved("study.toml", (), tags="tiny", resume=True) == {"workloads": ["mine"]}
    before = hashes(cells_of("study.toml"))
    elsewhere()
    bench.new(write(TINY.replace("num_output: 5", "num_output: 6")), "mine")
    assert hashes(cells_of(tmp_path / "study.toml")) == before


RUNS = """
workloads = "colours.prototxt"
devices = ["cpu"]
data = "set"
preprocess = "raw"
weights = "colours.caffemodel"

[[runs]]
label = "good"

[[runs]]
weights = "weak/colours.caffemodel"
timeout = 60
batches = [1, 2]

[[runs]]
workloads = ["tiny/colours.prototxt"]
weights = ""
data = ""
out = "others"
"""


@pytest.fixture
def runs():
    colour_net(8, 8, gain=0.5)["weights"].rename(write("", "weak/colours.caffemodel"))
    colour_net(8, 8)
    colour_set()
    write(TINY, "tiny/colours.prototxt")
    return write(RUNS, "study.toml")


@pytest.mark.slow
def test_runs_override_the_top_and_every_one_is_compared(runs):
    results = bench.run(runs)
    assert [(r.workload.weights, r.batch, r.label, r.accuracy.top1, r.file.parent.name) for r in results] == [
        ("colours.caffemodel", 1, "good", 100, "results"),
        ("colours.caffemodel", 1, None, 100, "results"),
        ("colours.caffemodel", 2, None, 100, "results"),
        ("seeded", 1, None, None, "others"),
    ]
    assert len({result.workload.name for result in results}) == 3
    assert not any("newer" in one.reason for one in bench.pick("results").rejected)
    assert bench.run(runs, resume=True) == results


def test_flags_override_every_run_and_can_be_saved_as_another_study(runs, elsewhere, tmp_path):
    cells = cells_of(runs, batches="4", precisions=None)
    assert [cell.batch for cell in cells] == [4, 4, 4]
    table = saved("again.toml", runs, batches="4")
    assert table["batches"] == [4] and len(table["runs"]) == 3
    before = hashes(cells)
    elsewhere()
    assert hashes(cells_of(tmp_path / "again.toml")) == before


def test_a_flag_for_one_step_keeps_the_study_s_other_steps():
    (study,) = studies_of(
        write("[preprocessing]\nMean = 3\nsize = 9\n", "s.toml"), {"preprocessing": {"size": 8}}
    )
    assert study.loading.preprocessing == {"mean": 3, "size": 8}


def test_a_bad_later_run_stops_the_study_before_any_cell(runs):
    write(RUNS + '[[runs]]\nworkloads = "gone.onnx"\n', runs)
    with pytest.raises(bench.BenchError, match=r"gone\.onnx: no such file"):
        bench.run(runs, save_study="copy.toml")
    assert not Path("results").exists() and not Path("copy.toml").exists()


@given(
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "# A title\n\n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from(["[1, 8]", '"1,8"', '"1; 8"', '["1", "8", 8]']),
    st.sampled_from(["max_latency = 30", 'max-latency = "30 ms"', "MAX_LATENCY = 30.0"]),
)
def test_a_study_as_users_type_it_is_the_clean_one(ending, start, case, batches, limit):
    lines = [f'{case("precisions")} = "{case("fp16")}"', "", f"{case('batches')} = {batches}", limit]
    (study,) = studies_of(write((start + "\n".join(lines)).replace("\n", ending), "s.toml"), {})
    assert study.keywords == {"precisions": ("fp16",), "batches": (1, 8), "max_latency": 30}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('devises = ["cpu"]', r's.toml: there is no key "devises". Did you mean "devices"'),
        ('output = "fc"', r'Did you mean "outputs"'),
        ("fp16 = true", r'Did you mean precisions = \["fp16"\]'),
        ("mean = 3", r'Did you mean "preprocessing.mean"'),
        ("[[run]]\nbatches = 1", r'Did you mean "runs"'),
        ("[[runs]]\n[[runs]]\nbatch = 2", r's.toml, run 2: there is no key "batch". Did you mean "batches"'),
        ("[[runs]]\n[[runs.runs]]", "run 1: a run cannot hold runs"),
        ("[runs]\nbatches = 1", r"start each run with the line \[\[runs\]\]"),
        ("[[runs]]\n" * 1001, "1 to 1,000"),
        ("batches = [1, 0]", r's.toml, key "batches": --batch is 0. Give whole numbers'),
        ("batches = true", r"--batch is True"),
        ('precisions = "fp61"', r'key "precisions": There is no precision "fp61"'),
        ("limit = 3", "s.toml: --limit takes a sample of --data"),
        ("workloads = 3", '"workloads" takes names or paths'),
        ('workloads = "other.toml"', "a study cannot name another study"),
        ("data = 3", "--data is 3"),
        ("builds = 2\nBuilds = 3", "appears twice"),
        ("format = 2", "Upgrade bench"),
        ("", "this study is empty"),
        ("batches = [1,", "not valid TOML"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named_with_its_place(text, message):
    with pytest.raises(bench.BenchError, match=message):
        bench.run(write(text, "s.toml"))


def test_saving_never_replaces_an_input_or_drops_a_value():
    study = write('# Mine\nworkloads = "net.prototxt"\n', "study.toml")
    write(TINY)
    for path, workloads, keywords, message in [
        ("study.toml", study, {}, "the command reads this file"),
        ("net.prototxt", "net.prototxt", {}, "ends in .toml"),
        ("devices.toml", "net.prototxt", {}, "a name of its own"),
        ("new.toml", "net.prototxt", {"inputs": {"data": np.ones((1, 3, 8, 8))}}, "cannot hold a ndarray"),
        ("new.toml", bench.load_workload("net.prototxt"), {}, "cannot hold a Workload"),
        ("new.toml", [study, "alexnet"], {}, "Give it alone"),
    ]:
        with pytest.raises(bench.BenchError, match=message):
            bench.run(workloads, save_study=path, **keywords)
    assert study.read_text().startswith("# Mine") and sorted(Path().glob("*.*l")) == [study]
