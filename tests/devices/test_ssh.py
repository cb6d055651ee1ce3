"""A real client, a real server on loopback, and the user's own config."""

import socket
import sys
from pathlib import Path

import pytest

import bench
from bench.devices.config import Device, add_device
from bench.devices.launchers import python_command
from bench.running.observer import Observer
from tests.support.helpers import TINY, cli, write

pytestmark = pytest.mark.slow


def add_far(name="far", ssh="board", python=sys.executable):
    cache = str(Path('the board\'s "cache" $HOME').absolute())
    add_device(name, {"ssh": ssh, "python": str(python), "backend": "onnxruntime", "cache": cache})
    return name


def test_python_3_6_runs_behind_a_chatty_login_and_an_odd_path(sshd, python36):
    sshd.login.write_text("head -c 300000 /dev/urandom; printf 'Welcome'\n")
    python = write(f'#!/bin/sh\nexec {python36} "$@"', 'it\'s "my" $(python) dir/python').absolute()
    python.chmod(0o755)
    (result,) = bench.run("squeezenet1.1", devices=add_far(python=python))
    assert (result.outcome, result.device.details["python"][:3]) == ("pass", "3.6")

    weights, before = 4 * result.workload.parameters, sshd.cable.bytes_out
    (again,) = bench.run("squeezenet1.1", devices="far")
    assert (result.engine.sent_bytes > weights, again.engine.sent_bytes, again.outcome) == (True, 0, "pass")
    assert sshd.cable.bytes_out - before < weights / 5
    assert "squeezenet1.1 fp32 batch 1" in cli("cache", "--device", "far").stdout


def test_a_jump_host_and_a_path_from_home_work(sshd):
    sshd.add_host("inner", "ProxyJump board\nRequestTTY force\nRemoteCommand tmux")
    sshd.login.write_text(f"HOME={Path(sys.executable).parent}\n")
    add_far(ssh="inner", python=f"~/{Path(sys.executable).name}")
    assert bench.run(write(TINY), devices="far")[0].outcome == "pass"


def test_an_unknown_host_key_or_a_missing_key_is_refused_with_its_remedy(sshd):
    sshd.add_host("stranger", "HostKeyAlias stranger")
    with pytest.raises(bench.BenchError, match=r"Host key verification failed.*\n.*check its key"):
        bench.run(write(TINY), devices=add_far(ssh="stranger"))
    (sshd.folder / "user.pub").write_text("")
    done = cli("doctor", "--device", add_far())
    assert done.returncode == 1 and "ssh-copy-id board" in done.stdout


def test_a_tx2_that_is_not_one_is_refused(sshd):
    with pytest.raises(bench.BenchError, match="the machine that it leads to is not a Jetson"):
        bench.run(write(TINY), devices=add_far("tx2"))
    refused, other = bench.run(write(TINY), devices=["tx2", "cpu"])
    assert (refused.status, refused.device.hardware, other.status) == ("failed", "unknown", "ok")


def test_a_host_that_never_answers_does_not_hold_up_the_others(sshd):
    class Order(Observer):
        def __init__(self):
            self.done = []

        def device_done(self, device, problem):
            self.done.append(device)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        sshd.add_host("silent", f"Port {silent.getsockname()[1]}")
        # A start that took 15 s would fail for another reason than the one below.
        add_device(add_far("mute", "silent"), {"start_timeout": 15})
        lost, far = bench.run(write(TINY), devices=["mute", add_far()], observer=(order := Order()))
    assert (lost.status, far.outcome, order.done) == ("failed", "pass", ["far", "mute"])
    assert "timed out" in lost.reason and "ssh silent" in lost.reason


@pytest.mark.parametrize(
    "host", ["-oProxyCommand=>made", "a;>made", "$(>made)", "`>made`", "me@a|>made", "a >made", "a\n>made"]
)
def test_a_host_name_stays_text(sshd, host):
    sshd.add_host("*", "ProxyCommand false %h %r")
    with pytest.raises(bench.BenchError, match="USER@HOST"):
        bench.run(write(TINY), devices=add_far(ssh=host))
    assert not Path("made").exists()
    assert python_command(Device("far", ssh="-V"), "")[-3:-1] == ["--", "-V"]
