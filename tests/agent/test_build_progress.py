import re
from types import SimpleNamespace

import pytest

import bench
from bench.agent.backends import tensorrt_builder as building
from bench.agent.backends.tensorrt_logs import LogFollower, follow_build, make_logger
from bench.running.observer import Observer
from tests.support.helpers import load, write
from tests.support.quantizing import BLOCKS

pytestmark = pytest.mark.slow


def test_the_log_of_tensorrt_8_reaches_the_host_as_progress(fake_gpu):
    class Watcher(Observer):
        def device_progress(self, device, done, total):
            steps.extend([done] * (total == 100))

    steps = []
    bench.run(write(BLOCKS), devices=fake_gpu(), observer=Watcher())
    assert steps == [25, 50, 75]


def test_a_fused_transformer_is_not_taken_for_the_end_of_the_build():
    shares = []
    follow = LogFollower(["stem", "patches", "block", "head.weight"], SimpleNamespace(reach=shares.append))
    follow("--------------- Timing Runner: patches (CaskConvolution[0x80000009])")
    follow("--------------- Timing Runner: {ForeignNode[head.weight...(Unnamed Layer* 9)]} (Myelin)")
    assert shares == [0.25]


def test_a_real_progress_monitor_only_goes_forward(rtx, capfd):
    builder = rtx.Builder(logger := make_logger(rtx))
    network, _parser = building.parse(rtx, logger, builder, b"".join(load(BLOCKS).frontend.graph(1).chunks()))
    config = building.configure(rtx, builder, "fp32", "quick", 2**30)
    config.num_compute_capabilities = 1
    config.set_compute_capability(rtx.ComputeCapability.SM89, 0)
    _follower = follow_build(rtx, logger, config, network)
    building.build_plan(logger, builder, network, config)
    steps = list(map(int, re.findall(r"bench-progress (\d+)", capfd.readouterr().err)))
    assert len(steps) > 2 and steps == sorted(set(steps)) and steps[-1] < 100
