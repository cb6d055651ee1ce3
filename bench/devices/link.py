"""The pipe to one agent process."""

import json
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.agent import boot, wire
from bench.devices.config import Device
from bench.devices.launchers import python_command
from bench.graph import Array

_FIRST_WORDS = "import sys,json;exec(json.loads(sys.stdin.buffer.readline().decode()));start()"
_START_REMEDY = "Check that its entry in devices.toml leads, with no prompt, to a Python 3 that has numpy."
_GRACE_SECONDS = 5


class AgentError(Exception):
    """The agent could not do what was asked, or has gone."""


def _agent_source() -> bytes:
    folder = Path(boot.__file__).parent
    files = {
        f"{boot.PACKAGE}/{path.relative_to(folder).as_posix()}": path.read_text(encoding="utf-8")
        for path in folder.rglob("*.py")
    }
    return f"{json.dumps(files[f'{boot.PACKAGE}/boot.py'])}\n{json.dumps(files)}\n".encode()


class Link:
    def __init__(self, device: Device) -> None:
        command = python_command(device, _FIRST_WORDS)
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            raise AgentError(f"{command[0]} cannot be started ({error.strerror}). {_START_REMEDY}") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._last_words: deque[bytes] = deque(maxlen=60)
        self._listener = threading.Thread(
            target=self._last_words.extend, args=[self._process.stderr], daemon=True
        )
        self._listener.start()
        with suppress(BrokenPipeError):
            self._requests.write(_agent_source())
            self._requests.flush()
        if not any(line.endswith(wire.GREETING) for line in self._replies):
            raise AgentError(f"{self._gone()}\n{_START_REMEDY}")

    def request(
        self, name: str, arrays: Mapping[str, Array] | None = None, payload: wire.Payload = (), **fields: Any
    ) -> wire.Message:
        try:
            wire.send(self._requests, {"request": name, **fields}, arrays, payload)
            reply = wire.receive(self._replies)
        except (EOFError, OSError):
            raise self._gone() from None
        if "error" in reply.fields:
            raise AgentError(reply.fields["error"])
        return reply

    def close(self) -> None:
        with suppress(OSError):
            self._requests.close()
        try:
            self._process.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._replies.close()
        self._listener.join(1)

    def _gone(self) -> AgentError:
        self.close()
        status = self._process.returncode
        lines = [line.decode(errors="replace").strip() for line in list(self._last_words)]
        # Caffe logs its reason as a fatal line, then a stack. Others give theirs last.
        fatal = [found[1] for line in lines if (found := re.match(r"F\d{4} [^\]]*\] (.*)", line))]
        said = (fatal or [line for line in lines if line] or ["it gave no reason"])[-1]
        if status == -signal.SIGKILL:
            return AgentError("the agent was killed, most likely for lack of memory. Try a smaller batch.")
        how = f"on signal {-status}" if status < 0 else f"with status {status}"
        return AgentError(f"the agent stopped {how}: {said}")
