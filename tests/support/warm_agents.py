"""Starts each plain local agent as a fork of a Python that has already imported numpy and ONNX Runtime.

A small cell starts three agents, and starting them takes nine tenths of its time. A fork is still a process
of its own, which runs the code that the host sends. An agent with a launcher or another Python starts as
usual.
"""

import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from tests.support.warm_cli import can_fork

ADDRESS = "BENCH_TEST_AGENTS"  # the variable that holds the server's socket
_ROOT = Path(__file__).parents[2]
_PYTHON = sys.executable  # a test may replace that
_MAX_REQUEST_BYTES = 2**17
_FIRST_SPARE_DESCRIPTOR = 900


class _ForkedAgent:
    """Has the members of `subprocess.Popen` that a link uses."""

    def __init__(self, code, shared):
        pipes = [os.pipe() for _ in range(3)]
        theirs = [pipes[0][0], pipes[1][1], pipes[2][1]]
        self.stdin = os.fdopen(pipes[0][1], "wb")
        self.stdout, self.stderr = (os.fdopen(pipe[0], "rb") for pipe in pipes[1:])
        request = {"code": code, "folder": os.getcwd(), "environment": dict(os.environ), "shared": shared}
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.connect(os.environ[ADDRESS])
        socket.send_fds(self._server, [json.dumps(request).encode()], [*theirs, *shared])
        for descriptor in theirs:
            os.close(descriptor)
        self.pid, self.returncode = int(self._server.recv(32)), None

    def wait(self, timeout):
        if self.returncode is None:
            self._server.settimeout(timeout)
            try:
                self.returncode = int(self._server.recv(32))
            except TimeoutError:
                raise subprocess.TimeoutExpired("agent", timeout) from None
            self._server.close()
        return self.returncode


def _start(command, **options):
    if command[:-1] == [_PYTHON, "-c"] and os.environ.get(ADDRESS) and can_fork():
        return _ForkedAgent(command[2], options["pass_fds"])
    return subprocess.Popen(command, **options)


def install():
    from bench.devices import link

    link.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _start})


@contextmanager
def serving():
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door,
    ):
        os.environ[ADDRESS] = os.path.join(folder, "agents")
        door.bind(os.environ[ADDRESS])
        door.listen()
        command = [sys.executable, "-m", __name__, str(door.fileno())]
        one_thread = os.environ | {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
        with subprocess.Popen(
            command, cwd=_ROOT, env=one_thread, stdin=subprocess.PIPE, pass_fds=[door.fileno()]
        ):
            door.close()  # so that connecting fails if the server has stopped
            yield


def _serve(door):
    import onnxruntime  # noqa: F401

    assert len(os.listdir("/proc/self/task")) == 1, "a fork would lose the other threads"
    compiled = cache(compile)
    for path in (_ROOT / "bench/agent").rglob("*.py"):
        compiled(path.read_text(), path.relative_to(_ROOT).as_posix(), "exec")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nothing need wait for the forks below
    while door in select.select([door, sys.stdin], [], [])[0]:
        host, _ = door.accept()
        if not os.fork():
            door.close()
            _watch_an_agent(host, compiled)
        host.close()


def _watch_an_agent(host, compiled):
    """Tells the host the agent's process number, and later its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, descriptors, _, _ = socket.recv_fds(host, _MAX_REQUEST_BYTES, 8)
    agent = os.fork()
    if not agent:
        host.close()
        _become_an_agent(descriptors, compiled, **json.loads(request))
    os.setpgid(agent, agent)
    for descriptor in descriptors:
        os.close(descriptor)
    try:
        host.send(str(agent).encode())
        host.send(str(os.waitstatus_to_exitcode(os.waitpid(agent, 0)[1])).encode())
    finally:
        os._exit(0)


def _become_an_agent(descriptors, compiled, code, folder, environment, shared):
    # They go out of the way first, since each must end with the number that it has in the host.
    spare = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, _FIRST_SPARE_DESCRIPTOR) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(spare, [0, 1, 2, *shared], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read again
    exec(code, {"__name__": "__main__", "compile": compiled})
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
