"""Runs each `bench` command in a fork of a Python that has already imported the program.

Importing takes about a second, which is longer than most commands. Each fork is still a process of its own,
with the test's folder and environment, and it ends as `python -m bench` does.
"""

import atexit
import gc
import json
import os
import runpy
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

_FIRST_ENVIRONMENT = dict(os.environ)
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_")


def can_fork():
    """Returns False if the test has changed a variable that only a new Python would obey."""
    changed = os.environ.items() ^ _FIRST_ENVIRONMENT.items()
    return not any(name.startswith(_READ_AT_START) for name, _ in changed)


def run_forked(arguments):
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        request = {
            "arguments": arguments,
            "folder": os.getcwd(),
            "environment": dict(os.environ),
            "stdout": str(stdout),
            "stderr": str(stderr),
        }
        print(json.dumps(request), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, status, stdout.read_text(), stderr.read_text())


@cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        env=_FIRST_ENVIRONMENT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def _serve():
    import bench.cli
    from tests.support import warm_agents

    warm_agents.install()
    for name in bench.__all__:
        getattr(bench, name)  # each is imported when it is first used
    gc.freeze()  # or every fork would copy the pages that its collector visits

    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            _run_command(**json.loads(line))
            return
        _, status = os.waitpid(child, 0)
        print(os.waitstatus_to_exitcode(status), flush=True)


def _run_command(arguments, folder, environment, stdout, stderr):
    for stream, path in ((sys.stdin, os.devnull), (sys.stdout, stdout), (sys.stderr, stderr)):
        with open(path, "w+b") as file:
            os.dup2(file.fileno(), stream.fileno())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None  # so that TMPDIR is read again
    sys.path[0] = folder
    sys.argv[1:] = arguments
    runpy.run_module("bench", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _serve()
