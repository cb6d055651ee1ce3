"""No command loses a user's file, and the gate does not pass what it could not read."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import bench
from bench.core import external
from bench.core.files import replacing, write_atomically
from bench.results.store import save_result
from tests.support.classifiers import colour_net, colour_set
from tests.support.helpers import TINY, cli, write
from tests.support.lossy import MILD, SOUND, lossy, run
from tests.support.made_up import made_up

slow = pytest.mark.slow


def contents(folder="."):
    return {file: file.read_bytes() for file in Path(folder).glob("*") if file.is_file()}


@slow
@pytest.mark.parametrize("is_moved", [False, True])
def test_engine_never_replaces_a_file_that_was_edited(is_moved):
    first, second = run(lossy(SOUND, "a"), "fp32"), run(lossy(MILD, "b"), "fp32")
    bench.engine(first, "ship")
    folder = Path(shutil.move("ship", "moved") if is_moved else "ship")
    for name in ("net.onnx", "engine.json", "result.json"):
        original = (folder / name).read_bytes()
        write(original.replace(b"{", b'{"note": 1,', 1) + b" ", folder / name)
        before = contents(folder)
        with pytest.raises(bench.BenchError, match="would be lost"):
            bench.engine(second, folder)
        assert contents(folder) == before, name
        write(original, folder / name)
    assert bench.engine(second, folder).manifest["workload"] == "b"


@slow
def test_engine_leaves_no_file_of_the_engine_before_and_every_file_of_the_user(fake_gpu):
    options = {"weights": "seeded", "devices": fake_gpu(), "options": "input_layout=hwc8"}
    bench.engine(run(write(TINY), "fp32", **options), "ship")
    write("mine", "ship/notes.txt")
    written = {file.name for file in bench.engine(run(lossy(SOUND), "fp32"), "ship").files}
    assert {file.name for file in contents("ship")} == {*written, "notes.txt"} and "net.engine" not in written


@slow
def test_a_failed_engine_command_leaves_the_earlier_engine_whole():
    first, second = run(lossy(SOUND, "a"), "fp32"), run(lossy(MILD, "b"), "fp32")
    bench.engine(first, "ship")
    before = contents("ship")
    for file in Path(".cache/bench").glob("*.graph"):
        file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(bench.BenchError, match="cache"):
        bench.engine(second, "ship")
    assert contents("ship") == before


@slow
def test_what_a_killed_writer_left_goes_with_the_next_write_but_a_live_writer_s_file_stays():
    code = "import os, pathlib; from bench.core.files import replacing\n"
    code += "with replacing(pathlib.Path('ship/net.onnx')): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert len(list(Path("ship").glob(".*.partial"))) == 1
    bench.engine(run(lossy(SOUND), "fp32"), "ship")
    assert not list(Path("ship").glob(".*"))
    with replacing(Path("ship/slow")) as file:
        write_atomically(Path("ship/quick"), [b"1"])
        file.write(b"2")
    assert Path("ship/slow").read_bytes() == b"2"


@slow
def test_a_dump_replaces_only_its_own_files():
    net = lossy(SOUND)
    for name in ("reference.npz", "diagnosis.json", "minimal.onnx"):
        own = write("mine", name)
        with pytest.raises(bench.BenchError, match="would be lost"):
            bench.diagnose(net, device="cpu", dump=".")
        assert own.read_text() == "mine"
        own.unlink()
    assert [bench.diagnose(net, device="cpu", dump=".").verdict for _ in range(2)] == ["pass"] * 2
    with pytest.raises(bench.BenchError, match="reads this file"):
        bench.diagnose(net, device="cpu", dump=".", inputs="inputs.npz")


@slow
@pytest.mark.parametrize(
    ("command", "name"),
    [("report", "report.html"), ("plot", "latency.svg"), ("pack net.onnx", "own-1.bench.zip")],
)
def test_a_default_name_is_replaced_only_while_the_file_is_unchanged(command, name):
    save_result(made_up("net", 1), Path("results"))
    words = command.replace("net.onnx", lossy(SOUND, "own")).split()
    assert [cli(*words).returncode for _ in range(2)] == [0, 0]
    write("mine", name)
    assert cli(*words).returncode == 2 and Path(name).read_text() == "mine"
    assert [cli(*words, *more).returncode for more in (["-o", name], [])] == [0, 0]


@slow
@pytest.mark.parametrize(
    "command",
    [
        "export net.onnx -o net.onnx",
        "export net.onnx -o weights.bin",
        "export net.onnx --int8 --data net.npz -o net.npz",
        "export net.onnx --int8 --calibration others.npy -o ./others.npy",
        "export net.onnx --input x=row.npy -o row.npy",
        "export colours.prototxt --weights colours.caffemodel --mean mean.npy -o mean.npy",
        "export colours.prototxt --weights colours.caffemodel --mean 9 --int8 --data set -o set/val.txt",
        "calibrate net.onnx --calibration net.scales -o net.scales",
        "report all.json -o all.json",
    ],
)
def test_o_never_replaces_an_input(command):
    onnx.save(onnx.load(lossy(SOUND)), "net.onnx", save_as_external_data=True, location="weights.bin")
    colour_net(8, 8)
    colour_set()
    np.save("row.npy", np.ones((1, 64), "f4"))
    np.save("mean.npy", np.ones((3, 8, 8), "f4"))
    write("{}", "net.scales")
    bench.report([made_up("net", 1)], "all.json")
    before, done = contents() | contents("set"), cli(*command.split())
    assert (
        done.returncode == 2 and "reads this file" in done.stderr and contents() | contents("set") == before
    )


@slow
def test_the_external_data_of_an_export_replaces_only_its_own(monkeypatch):
    monkeypatch.setattr(external, "MAX_WHOLE_BYTES", 100)
    net = lossy(SOUND)
    assert [bench.export(net, "out.onnx").path.name for _ in range(2)] == ["out.onnx"] * 2
    write("mine", "out.onnx.data")
    with pytest.raises(bench.BenchError, match="would be lost"):
        bench.export(net, "out.onnx")


def test_record_replaces_only_a_recording(caffe_device):
    package = bench.new(write(TINY), "mine")
    assert [cli("record", package).returncode for _ in range(2)] == [0, 0]
    np.savez("mine/reference.npz", y=np.ones(3))
    assert cli("record", package).returncode == 2 and "y" in np.load("mine/reference.npz")


@pytest.mark.parametrize("side", ["base", "new"])
@pytest.mark.parametrize("damage", [lambda text: text[:99], lambda text: "", lambda text: "{}"])
def test_a_gate_that_could_not_read_its_input_does_not_pass(side, damage):
    files = {name: [save_result(made_up(net, 1), Path(name)) for net in "ab"] for name in ("base", "new")}
    write('{"notes": "of another program"}', f"{side}/notes.json")
    assert not bench.compare("base", "new", on_skip=lambda message: None).has_regressed
    write(damage(files[side][0].read_text()), files[side][0])
    assert bench.compare("base", "new", on_skip=lambda message: None).has_regressed


@slow
def test_the_gate_s_exit_status_and_summary_say_so():
    files = [save_result(made_up(net, 1), Path(name)) for name in ("base", "new") for net in "ab"]
    write("{", files[-1])
    done = cli("compare", "base", "new", "--fail-on-regression", "--markdown")
    assert done.returncode == 1 and "failed, with 1 unreadable file" in done.stdout
    done = cli("compare", "base", "new", "--json")
    assert done.returncode == 0 and files[-1].name in json.loads(done.stdout)["unread"][0]


@slow
def test_engine_replaces_an_int8_engine_whose_manifest_is_of_the_first_release():
    result = run(lossy(SOUND), data="net.npz")
    manifest = bench.engine(result, "new").manifest
    del manifest["objections"], manifest["scores"], manifest["needs"]["without_vnni"]
    write(json.dumps(manifest, indent=1) + "\n", "new/engine.json")
    assert "without_vnni" in bench.engine(result, shutil.move("new", "old")).manifest["needs"]
