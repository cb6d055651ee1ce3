"""Inputs reach an agent on this machine through shared memory, and any other through the pipe."""

import os
import shlex
import sys
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from bench.agent import handover
from bench.devices.config import Device
from bench.devices.connection import Connection
from bench.devices.pipe import Pipe
from tests.support.helpers import assert_holds, data, layer, load

pytestmark = pytest.mark.skipif(not handover.IS_POSSIBLE, reason="this system has no files in memory")

ARRAYS = arrays.arrays(
    st.sampled_from(["?", "u1", "<i8", "<f2", "<f4", ">f4"]), arrays.array_shapes(min_dims=0, min_side=0)
)
FEEDS = st.dictionaries(st.text(max_size=3), ARRAYS | ARRAYS.map(np.transpose), max_size=3)


def python_launcher(preparation):
    code = f"import os, sys; {preparation}; os.execvp(sys.argv[1], sys.argv[1:])"
    return shlex.join([sys.executable, "-c", code])


@given(st.lists(st.tuples(FEEDS, st.booleans()), max_size=4))
def test_the_agent_reads_what_the_host_wrote_last(steps):
    reader = handover.InputReader()
    with closing(handover.InputWriter()) as writer:
        for feed, is_released in steps:
            read = reader.read(writer.write(feed))
            assert list(read) == list(feed)
            for name, values in feed.items():
                np.testing.assert_array_equal(read[name], values, strict=True)
            if is_released:
                reader.forget()
                writer.empty()
                assert os.fstat(writer.descriptor).st_size == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launch", "is_shared"),
    [
        (None, True),
        ("env A=1", True),
        (python_launcher("os.closerange(3, 1000)"), False),
        (python_launcher("f = os.open(sys.executable, 0); [os.dup2(f, n) for n in range(3, 200)]"), False),
    ],
    ids=["direct", "passed-on", "closed", "another-file"],
)
def test_every_launcher_gets_the_right_inputs(launch, is_shared, monkeypatch):
    net = load(data(1, 3, 64, 64) + layer("ReLU"))
    sent, write = [], Pipe.write
    monkeypatch.setattr(Pipe, "write", lambda pipe, part: (sent.append(len(part)), write(pipe, part)))
    with Connection(Device("it", backend="onnxruntime", launch=launch, python=sys.executable)) as connection:
        for batch, afterwards in ((2, connection.release), (8, connection.renew), (1, connection.release)):
            connection.build(net.frontend.graph(batch))
            for seed in ("a", "b"):
                feed = net.inputs(batch, seed)
                sent.clear()
                assert_holds(connection.infer(feed), {"out": feed["data"].clip(0)})
                assert (sum(sent) < 1000) == is_shared
            afterwards()


@pytest.mark.slow
def test_inputs_that_do_not_fit_in_the_shared_memory_go_through_the_pipe():
    resource = pytest.importorskip("resource")
    net, limits = load(data(1, 3, 64, 64) + layer("ReLU")), resource.getrlimit(resource.RLIMIT_FSIZE)
    feed = net.inputs(8)
    with Connection(Device("it", backend="onnxruntime")) as connection:
        connection.build(net.frontend.graph(8))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            outputs = connection.infer(feed)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_holds(outputs, {"out": feed["data"].clip(0)})
