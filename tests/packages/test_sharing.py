"""bench new, pack, add and remove."""

import hashlib
import json
import shutil
import stat
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import bench
from bench.packages import archive
from bench.workloads.catalog import added, home
from tests.support.caffemodels import caffemodel
from tests.support.helpers import TINY, cli, load, write
from tests.support.onnx_nets import weights

MODEL = caffemodel({"conv": [weights(4, 3, 3, 3), weights(4)], "fc": [weights(5, 144), weights(5)]})


def package(folder="mine", manifest='name = "mine"\nversion = "2.1"', net=TINY):
    write(net, f"{folder}/deploy.prototxt")
    write(manifest, f"{folder}/workload.toml")
    return folder


def packed(*arguments, **options):
    return bench.pack(package(*arguments, **options), on_warning=lambda _: None)


def move_to_a_clean_machine(monkeypatch):
    for kind in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"XDG_{kind}_HOME", str(Path("clean", kind).absolute()))


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", "-C", "repo", *identity, *arguments], check=True, capture_output=True, text=True
    )
    return done.stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--weights", "w.caffemodel", "--mean", "mean.npy", "--output", "fc"]])
def test_a_clean_machine_with_no_caffe_gets_the_same_graph_and_verdict(caffe_device, monkeypatch, flags):
    write(MODEL, "w.caffemodel")
    np.save("mean.npy", np.ones((3, 8, 8), np.float32))
    assert cli("new", write(TINY), "-o", "mine", "--tags", "small,Ours", *flags).returncode == 0
    (before,) = bench.run("mine", devices="cpu", batches=3)
    assert cli("pack", "mine").stdout == "Wrote mine-1.bench.zip\n"
    shutil.rmtree("mine")
    for name in ("w.caffemodel", "mean.npy", "net.prototxt"):
        Path(name).unlink()

    move_to_a_clean_machine(monkeypatch)
    assert before.workload.package.sha256[:12] in cli("add", "mine-1.bench.zip").stdout
    (after,) = json.loads(cli("run", "--tags", "OURS", "--device", "cpu", "--batch", 3, "--json").stdout)
    assert after["workload"] == before.to_dict()["workload"]
    assert (before.accuracy.reference, after["accuracy"]["reference"]) == ("caffe", "caffe-recorded")
    assert before.accuracy.verdict == after["accuracy"]["verdict"] == "pass"


@pytest.mark.slow
def test_a_recording_of_trained_weights_holds_for_those_alone(caffe_device):
    bench.add(bench.pack(bench.load_workload(write(TINY), write(MODEL, "w.caffemodel"))), name="mine")
    other = caffemodel({"conv": [-weights(4, 3, 3, 3), weights(4)], "fc": [weights(5, 144), weights(5)]})
    (result,) = bench.run("mine", devices="cpu", weights=write(other, "other.caffemodel"))
    assert (result.outcome, result.accuracy.reference) == ("pass", "caffe")


def test_an_onnx_file_travels_with_its_external_data():
    onnx.save(load(TINY).to_onnx(), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    (before,) = bench.run(bench.new("m.onnx"), devices="cpu")
    bench.add(bench.pack("m-package"), name="theirs")
    (after,) = bench.run("theirs", devices="cpu")
    assert (after.outcome, after.workload.package) == ("pass", before.workload.package)
    assert after.workload.graph_sha256 == before.workload.graph_sha256


def test_a_built_in_packs_with_its_recording_and_the_address_of_its_weights():
    first = bench.pack("squeezenet1.1").read_bytes()
    assert bench.pack("squeezenet1.1", "again.zip").read_bytes() == first
    assert bench.add("again.zip")[0].was_there and not added()
    bench.add("again.zip", name="copy")
    (result,) = bench.run("copy", devices="cpu")
    assert (result.accuracy.reference, result.workload.published.top1) == ("caffe-recorded", 58.39)
    assert (
        bench.load_workload("copy").manifest.weights == bench.load_workload("squeezenet1.1").manifest.weights
    )


@pytest.mark.slow
def test_packing_without_caffe_says_what_is_missing():
    assert "no reference outputs" in cli("pack", package()).stderr


def test_a_url_installs_and_its_checksum_is_held_to(web):
    path = packed()
    with pytest.raises(bench.BenchError, match="checksum"):
        bench.add(f"{web}/{path}", checksum="sha256:" + "0" * 64)
    for address, cause in (("gone.zip", "404"), ("", r"git\+URL")):
        with pytest.raises(bench.BenchError, match=cause):
            bench.add(f"{web}/{address}")
    assert not home().exists()
    (one,) = bench.add(f"{web}/{path}", checksum=hashlib.sha256(path.read_bytes()).hexdigest())
    assert (one.name, one.version) == ("mine", "2.1")


def test_a_git_repository_installs_at_any_commit_and_by_tag():
    package("repo/nets/base", 'tags = ["a"]')
    write('extends = "../base"\ntags = ["b"]\nversion = 1', "repo/nets/child/workload.toml")
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    first = git("rev-parse", "HEAD")
    write('extends = "../base"\ntags = ["b"]\nversion = 2', "repo/nets/child/workload.toml")
    git("commit", "-am", "second")
    address = Path("repo").absolute().as_uri()
    assert [(a.name, a.version) for a in bench.add(address, tags="b", ref=first)] == [("child", "1")]
    assert [(a.name, a.version) for a in bench.add(address, replace=True)] == [("base", "1"), ("child", "2")]
    bench.remove("base")
    assert bench.run("child", devices="cpu")[0].outcome == "pass"
    with pytest.raises(bench.BenchError, match="git could not get it"):
        bench.add(address, ref="nowhere")


def test_what_comes_from_elsewhere_cannot_reach_the_user_s_files():
    private = Path(package("private")).absolute()
    write(f'extends = "{private}"', "repo/workload.toml")
    git("init")
    git("add", ".")
    git("commit", "-m", "extends")
    with pytest.raises(bench.BenchError, match="outside its source"):
        bench.add("repo", ref="HEAD")
    write("", "repo/workload.toml")
    Path("repo/deploy.prototxt").symlink_to(private / "deploy.prototxt")
    git("add", ".")
    git("commit", "-m", "link")
    with pytest.raises(bench.BenchError, match=r"repo/deploy\.prototxt"):
        bench.add("repo", ref="HEAD")
    assert not added()


@pytest.mark.slow
def test_a_name_is_taken_over_only_on_request():
    bench.add(package())
    assert bench.add("mine")[0].was_there
    package(net=TINY.replace("num_output: 5", "num_output: 6"))
    assert bench.load_workload("mine").folder == Path("mine")
    assert "--replace" in cli("add", "mine").stderr
    assert "--name" in cli("add", "mine", "--name", "AlexNet", "--replace").stderr
    assert "cannot be used as a name" in cli("add", "mine", "--name", "..").stderr
    assert cli("add", "mine", "--replace").returncode == 0
    shutil.rmtree("mine")
    assert bench.load_workload("MINE").summary().outputs == {"prob": (1, 6)}
    assert cli("remove", "mine").returncode == 0 and not list(home().iterdir())
    assert cli("remove", "alexnet").returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["<script>", "=1+1", "$x_1$", "[bold]", "a/../../b"])
def test_any_name_stays_text_in_the_terminal(name):
    assert name in cli("add", packed(manifest=f'name = "{name}"')).stdout
    assert name in cli("list").stdout
    assert name in cli("run", name, "--device", "cpu").stdout
    assert [folder.parent for folder in added().values()] == [home()]


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"deploy.prototxt": TINY + " "}, '"deploy.prototxt" has the wrong checksum'),
        ({"deploy.prototxt": None}, '"deploy.prototxt" is missing'),
        ({"more": ""}, '"more" has no checksum'),
        ({"../out": ""}, "leaves its folder"),
        ({"a\\..\\..\\out": ""}, "leaves its folder"),
        ({"/out": ""}, "leaves its folder"),
        ({link("out"): ".."}, "is a link"),
        ({"./deploy.prototxt": ""}, "is there twice"),
        ({"a/" * 2000 + "b": ""}, "folders deep"),
        ({f"{n}": "" for n in range(archive.MAX_FILES)}, "limit"),
    ],
)
def test_a_bad_archive_is_refused_with_nothing_written(changes, cause, tmp_path, monkeypatch):
    with zipfile.ZipFile(packed()) as good, zipfile.ZipFile("bad.zip", "w") as bad:
        for name, content in ({name: good.read(name) for name in good.namelist()} | changes).items():
            if content is not None:
                bad.writestr(name, content)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    before = set(tmp_path.rglob("*"))
    done = cli("add", "bad.zip")
    assert done.returncode == 2 and cause in done.stderr
    assert set(tmp_path.rglob("*")) == before


def test_an_archive_past_the_size_limit_is_refused_unread():
    with zipfile.ZipFile("big.zip", "w") as big:
        big.writestr("weights", "")
        big.getinfo("weights").file_size = archive.MAX_BYTES + 1
    with pytest.raises(bench.BenchError, match="limit of 4,096 MiB"):
        bench.add("big.zip")
    assert not home().exists()


@pytest.mark.slow
def test_no_damage_to_an_archive_installs_another_package():
    good = packed().read_bytes()
    wanted = bench.load_workload("mine").package.sha256

    @hypothesis_settings(max_examples=150)
    @given(st.integers(0, len(good) - 1), st.integers(1, 255))
    def check(place, flip):
        write(good[:place] + bytes([good[place] ^ flip]) + good[place + 1 :], "bad.zip")
        try:
            (one,) = bench.add("bad.zip", replace=True, on_warning=lambda _: None)
        except bench.BenchError:
            return
        assert one.sha256 == wanted

    check()


def test_an_archive_zipped_again_on_a_desktop_still_installs():
    with zipfile.ZipFile(packed()) as good, zipfile.ZipFile("again.zip", "w", zipfile.ZIP_DEFLATED) as again:
        for name in good.namelist():
            again.writestr(f"mine/{name}", good.read(name))
        again.writestr("mine/.DS_Store", "")
        again.writestr("__MACOSX/mine/._workload.toml", "")
    assert bench.add("again.zip")[0].sha256 == bench.load_workload("mine").package.sha256


@pytest.mark.slow
def test_new_overwrites_nothing():
    write("notes", "mine/notes.txt")
    assert "already there" in cli("new", write(TINY), "-o", "mine").stderr
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]
