"""Faults at each stage, through a real sshd. The first cell ends; the second is struck."""

import hashlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bench
from bench.devices import link
from bench.running import storing
from bench.running.observer import Observer
from tests.support.helpers import TINY, cli, data, layer, write

pytestmark = pytest.mark.slow

WIDE = data(1, 2500) + layer("InnerProduct", "inner_product_param { num_output: 2000 }")  # 20 MB
NETS = ["tiny.prototxt", "wide.prototxt"]
STAGES = {"upload": "sending the graph", "build": "building", "timing": "timing"}


@pytest.fixture(autouse=True)
def nets():
    write(TINY, NETS[0])
    write(WIDE, NETS[1])


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def agents():
    """Each one's worker and keeper."""
    return [tuple(map(int, line.split()[:2])) for line in Path("agents.log").read_text().splitlines()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def no_agent_is_left():
    return not any(is_running(pid) for pair in agents() for pid in pair)


def stall(stage, sshd):
    """Gives a function that tells when the second cell has stuck there."""
    if stage == "upload":
        sshd.cable.hold_after = 18e6  # in the second piece
        return lambda: sshd.cable.bytes_out >= 18e6
    Path(f"hang-in-{stage}").touch()
    return Path("hanging").exists


def assert_that_resume_completes():
    for trap in Path().glob("hang-in-*"):
        trap.unlink()
    for graph in Path("far cache").glob("*.graph"):
        assert hashlib.sha256(graph.read_bytes()).hexdigest() == graph.stem
    (finished,) = [r for r in bench.load_results(on_skip=pytest.fail) if r.status == "ok"]
    tiny, wide = bench.run(NETS, devices="gpu", resume=True)
    assert (tiny, wide.outcome) == (finished, "pass")
    assert [r.workload.name for r in bench.load_results() if r.status == "ok"] == ["tiny", "wide"]
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("agent", 1, "while {}, the agent was killed"),
        ("link", 1, "while {}, the SSH link dropped"),
        ("SIGINT", 130, "Interrupted. Finished results are in results; add --resume"),
        ("SIGKILL", -9, ""),
    ],
    ids=["agent", "link", "interrupt", "host"],
)
def test_nothing_finished_is_lost(fake_gpu, sshd, stage, fault, status, reason):
    has_stuck = stall(stage, sshd)
    host = subprocess.Popen(
        [sys.executable, "-m", "bench", "run", *NETS, "--device", fake_gpu(ssh="board")],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "process_group": 0},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(has_stuck)
    if fault == "agent":
        os.kill(agents()[-1][0], signal.SIGKILL)
    elif fault == "link":
        sshd.cable.drop_connections()
    else:
        os.killpg(host.pid, getattr(signal, fault))
    sshd.cable.hold_after = float("inf")
    said = host.communicate(timeout=60)[0]
    assert host.returncode == status and reason.format(STAGES[stage]) in said and "Traceback" not in said
    if status == 1:
        assert bench.load_results()[-1].reason.startswith(reason.format(STAGES[stage]))
    wait_until(no_agent_is_left)
    assert_that_resume_completes()


def test_a_pulled_cable_is_noticed_at_both_ends(fake_gpu, sshd, monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 3)
    has_stuck = stall("build", sshd)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(bench.run, [*NETS, NETS[1], NETS[1]], devices=fake_gpu(ssh="board"))
        wait_until(has_stuck)
        time.sleep(4)
        assert not no_agent_is_left()  # a slow build is no silence
        sshd.cable.hold_after, sshd.cable.is_cut = 0, True
        _, struck, *rest = run.result()
    assert struck.reason.startswith("while building, the link was silent for 3 s")
    assert [result.reason.partition(":")[0] for result in rest] == ["the device did not come back"] * 2
    wait_until(no_agent_is_left)
    sshd.cable.drop_connections()
    sshd.cable.is_cut = False
    assert_that_resume_completes()


def test_a_hung_build_is_stopped_and_the_next_cell_runs(fake_gpu):
    stall("build", None)
    done = cli("run", *NETS[::-1], "--device", fake_gpu(), "--timeout", 4)
    assert done.returncode == 1 and "while building, it gave no answer in 4 s" in done.stdout
    assert no_agent_is_left()
    assert_that_resume_completes()


def test_a_worker_does_not_outlive_its_keeper(fake_gpu):
    has_stuck = stall("build", None)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(bench.run, NETS, devices=fake_gpu())
        wait_until(has_stuck)
        os.kill(agents()[0][1], signal.SIGKILL)
        assert "was killed" in run.result()[1].reason
    wait_until(no_agent_is_left)


def test_a_device_whose_disk_fills_builds_from_memory(fake_gpu):
    results = bench.run(NETS, devices=fake_gpu(env="prlimit --fsize=1000000"))
    assert [result.outcome for result in results] == ["pass", "pass"]
    assert "cache cannot be written (File too large)" in str(results[1].warnings)
    assert not list(Path().rglob("*.partial"))


def test_a_host_whose_disk_fills_stops_with_the_cause(fake_gpu, monkeypatch):
    def refuse(descriptor):
        raise OSError(28, "No space left on device")

    def save_then_fill(*arguments):
        save(*arguments)
        patch.setattr(os, "fsync", refuse)

    save = storing.save_result
    with monkeypatch.context() as patch, pytest.raises(bench.BenchError, match="No space left on device"):
        patch.setattr(storing, "save_result", save_then_fill)
        bench.run(NETS, devices=fake_gpu())
    assert no_agent_is_left()
    assert_that_resume_completes()


def test_runs_that_share_a_gpu_take_turns_and_others_do_not_wait(fake_gpu):
    class Stages(Observer):
        def __init__(self):
            self.seen = []

        def stage(self, title, stage):
            self.seen.append(stage)

    has_stuck, second = stall("timing", None), Stages()
    fake_gpu("same", env="FAKE_NVML=shared")
    fake_gpu("other", gpu=1)
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(bench.run, NETS[1], devices=fake_gpu(env="FAKE_NVML=shared"))]
        try:
            wait_until(has_stuck)
            runs.append(pool.submit(bench.run, NETS[0], devices="same", observer=second))
            wait_until(lambda: "waiting for another run on this GPU" in second.seen)
            assert bench.run(NETS[0], devices="other")[0].status == "ok"
            assert "loading" not in second.seen
        finally:
            Path("hang-in-timing").unlink()
    (first,), (waiter,) = (run.result() for run in runs)
    assert (first.status, waiter.status) == ("ok", "ok")
    assert first.telemetry.other_processes == 0  # the one that waits is no intruder
