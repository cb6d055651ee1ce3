import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import pytest

import bench
from bench.devices.config import add_device
from bench.running.host import Activity, Machines
from bench.running.observer import Observer
from tests.support.helpers import TINY, cli, write

pytestmark = pytest.mark.slow


def test_devices_start_side_by_side_and_results_keep_the_matrix_s_order():
    class Threads(Observer):
        def finished(self, result):
            assert threading.current_thread() is threading.main_thread()

    for name, other in ("ab", "ba"):  # neither starts until the other has
        launch = f"sh -c 'touch {name}; until [ -e {other} ]; do sleep 0.05; done; exec \"$@\"' --"
        add_device(name, {"launch": launch, "python": sys.executable, "backend": "onnxruntime"})
        add_device(name, {"start_timeout": 30})
    results = bench.run(write(TINY), devices=["a", "b"], batches=[1, 2], observer=Threads())
    assert [(r.batch, r.device.name, r.outcome) for r in results] == [
        (batch, name, "pass") for batch in (1, 2) for name in "ab"
    ]


def test_timing_has_its_machine_to_itself():
    machines, spans = Machines(threading.Event()), []

    def act(machine, activity):
        with machines.doing(machine, activity):
            start = time.monotonic()
            time.sleep(0.01)
            spans.append((machine, activity, start, time.monotonic()))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(act, "aaaabbbb" * 6, list(Activity) * 12))
    overlaps = [(a, b) for a, b in combinations(spans, 2) if a[2] < b[3] and b[2] < a[3]]
    together = [{a[1], b[1]} for a, b in overlaps if a[0] == b[0]]
    assert len(spans) == 48 and len(overlaps) > len(together)
    assert not any(Activity.CPU_TIMING in pair for pair in together)
    assert {Activity.GPU_TIMING, Activity.HEAVY} not in together


def test_resume_runs_what_is_missing_changed_or_damaged():
    def newly_run(**options):
        before = bench.load_results(on_skip=len) if Path("results").exists() else []
        results = bench.run(
            "net.prototxt", devices="cpu", precisions=["fp32", "fp16"], resume=True, **options
        )
        return [(result.precision, result.batch) for result in results if result not in before]

    write(TINY)
    assert newly_run() == [("fp32", 1), ("fp16", 1)]
    write("# only a comment\n" + TINY)
    assert newly_run() == []
    assert newly_run(batches=[1, 2]) == [("fp32", 2), ("fp16", 2)]
    next(Path("results").glob("*fp32-b1*")).write_text("{")
    assert newly_run(batches=[1, 2]) == [("fp32", 1)]
    assert len(newly_run(effort="quick")) == len(newly_run(outputs="fc")) == 2
    write(TINY.replace("ReLU", "TanH"))
    assert len(newly_run()) == 2


def test_resume_leaves_a_finished_device_alone(fake_gpu):
    bench.run(write(TINY), devices=fake_gpu())
    add_device("gpu", {"launch": "false"})
    done = cli("run", "net.prototxt", "--device", "gpu", "--resume")
    assert done.returncode == 0 and "1 finished earlier" in done.stderr and "pass" in done.stdout
    assert len(bench.load_results()) == 1
