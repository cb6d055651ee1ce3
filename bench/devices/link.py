"""Starts one agent process, sends it requests, and explains why it stopped if it does."""

import base64
import inspect
import json
import os
import re
import signal
import subprocess
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench.agent import boot, frames, handover, wire
from bench.agent.backends import PLUGIN_MODULE
from bench.core.graph import Array
from bench.core.progress import Progress
from bench.devices.config import Device, backend_of, plugin_class
from bench.devices.launchers import python_command
from bench.devices.pipe import Overdue, Pipe, Silence

SILENCE_SECONDS = 60.0
# This is also valid Python 2, so that an old interpreter can report that it is too old.
_BOOTSTRAP = (
    "import sys,json;sys.version_info<(3,6) and sys.exit('its Python is older than 3.6');"
    "exec(json.loads(sys.stdin.buffer.readline().decode()));start(%g)"
)
_START_REMEDY = "Check that its entry in devices.toml leads, with no prompt, to a Python 3 that has numpy."
_STARTING = ("probe", "describe")
_GRACE_SECONDS = 2
_PROGRESS = re.compile(frames.PROGRESS + rb"(\d\d?)\s*")
_STAGES = re.compile(frames.STAGES + rb"((?:\d\d? ?)+)\s*")
_SSH_FAILED = 255
_SSH_REMEDIES = {
    "Host key verification failed": "Run `ssh {}` once, and check its key.",
    "Permission denied": "Give it your key: ssh-copy-id {}",
    "": "Check that it is on, and that `ssh {}` works with no prompt.",
}


class AgentError(Exception):
    """The agent could not carry out a request, or has stopped."""


class UnsupportedNetwork(AgentError):
    """The network is valid, but the device's runtime cannot run it."""


class AgentLost(AgentError):
    """The agent has stopped, or the host has abandoned it after a timeout or an invalid reply."""

    stages: Sequence[int] = ()  # the places of an application's stages that were running then


class Unreachable(AgentLost):
    """The SSH connection to the machine failed before any Python ran there."""


@cache
def _agent_files() -> dict[str, str]:
    folder = Path(boot.__file__).parent
    return {"bench/__init__.py": ""} | {
        f"bench/agent/{path.relative_to(folder).as_posix()}": path.read_text(encoding="utf-8")
        for path in folder.rglob("*.py")
    }


def _agent_source(device: Device) -> bytes:
    files = dict(_agent_files())
    if plugin_class(device.backend):
        plugin = Path(inspect.getfile(backend_of(device.backend)))
        files[PLUGIN_MODULE.replace(".", "/") + ".py"] = plugin.read_text(encoding="utf-8-sig")
    packed = base64.b64encode(zlib.compress(json.dumps(files).encode(), 1))
    return b"%b\n%b\n" % (json.dumps(files["bench/agent/boot.py"]).encode(), packed)


class Link:
    """A link to one agent process.

    Once `cancel` is set, any call that is waiting for the agent stops the agent and raises Cancelled.
    """

    _handover: handover.InputWriter | None = None
    _stages: Sequence[int] = ()
    on_progress: Progress | None = None  # called on another thread

    def __init__(self, device: Device, cancel: threading.Event | None = None) -> None:
        self._device = device
        # Starting takes longer where a job may queue or an image be pulled.
        usual = 3600.0 if device.launch or device.container else 120.0
        self._start_limit = (device.start_timeout or usual, "start_timeout")
        command = python_command(device, _BOOTSTRAP % SILENCE_SECONDS)
        pipe = subprocess.PIPE
        if handover.IS_POSSIBLE and not device.ssh:
            self._handover = handover.InputWriter()
        shared = [self._handover.descriptor] if self._handover else []
        try:
            # Use a new process group, so that Ctrl-C does not reach it and all of it can be killed at once.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, process_group=0, pass_fds=shared
            )
        except (OSError, ValueError) as error:
            self._stop_sharing()
            cause = getattr(error, "strerror", error)
            raise AgentError(f"{command[0]} cannot be started ({cause}). {_START_REMEDY}") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._pipe = Pipe(
            self._replies.fileno(), self._requests.fileno(), SILENCE_SECONDS, cancel or threading.Event()
        )
        self._stderr: deque[bytes] = deque(maxlen=60)
        lines = iter(partial(self._process.stderr.readline, 2000), b"")
        self._listener = threading.Thread(target=self._listen, args=[lines], daemon=True)
        self._listener.start()
        try:
            with self._within(*self._start_limit):
                self._pipe.greet(_agent_source(device))
                wire.receive(self._pipe)
        except AgentLost as error:
            if not self._has_ssh_failed():
                raise AgentLost(f"{error}\n{_START_REMEDY}") from None
            said = self._last_error()
            remedy = next(remedy for sign, remedy in _SSH_REMEDIES.items() if sign in said)
            raise Unreachable(f"SSH cannot reach it: {said}\n{remedy.format(device.ssh)}") from None

    def request(
        self, name: str, arrays: Mapping[str, Array] | None = None, payload: wire.Payload = (), **fields: Any
    ) -> wire.Message:
        """Sends a request and returns the reply, or raises AgentError if the agent reports an error.

        A request with `wait` set has no time limit, because it waits for other users of the GPU.
        """
        seconds = float("inf") if fields.get("wait") else self._device.timeout
        limit = self._start_limit if name in _STARTING else (seconds, "--timeout")
        try:
            with self._within(*limit):
                wire.send(self._pipe, {"request": name, **fields}, arrays, payload)
                reply = wire.receive(self._pipe)
        except AgentLost as error:
            error.stages = self._stages
            raise
        if "error" in reply.fields:
            kind = UnsupportedNetwork if reply.fields.get("is_unsupported") else AgentError
            raise kind(str(reply.fields["error"])[:4000].encode(errors="replace").decode())
        return reply

    def infer(self, inputs: Mapping[str, Array], engine: str) -> wire.Message:
        """Asks for one inference. The main engine's inputs skip the pipe if the agent can share memory.

        An engine may go on reading its last inputs, so the shared memory can serve only one engine.
        """
        if self._handover and engine == wire.MAIN:
            with suppress(OSError):  # a limit on the size of files applies to this memory too
                reply = self.request("infer", engine=engine, shared=self._handover.write(inputs))
                if not reply.fields.get("needs_arrays"):
                    return reply
            self._stop_sharing()
        return self.request("infer", engine=engine, arrays=inputs)

    def release(self) -> None:
        self.request("release")
        if self._handover:
            self._handover.empty()

    def close(self) -> None:
        """Closes the agent's input so that it exits. A launcher that stays gets SIGTERM, then SIGKILL."""
        if self._requests.closed:
            return
        self._pipe.close()
        self._requests.close()
        for ending in (None, signal.SIGTERM, signal.SIGKILL):
            with suppress(subprocess.TimeoutExpired, ProcessLookupError, PermissionError):
                if ending:
                    os.killpg(self._process.pid, ending)
                self._process.wait(_GRACE_SECONDS)
                break
        self._replies.close()
        self._listener.join(1)
        self._stop_sharing()

    def _listen(self, lines: Iterator[bytes]) -> None:
        for line in lines:
            done, report = _PROGRESS.fullmatch(line), self.on_progress
            if stages := _STAGES.fullmatch(line):
                self._stages = list(map(int, stages[1].split()))
            elif not done:
                self._stderr.append(line)
            elif report:
                report(int(done[1]), frames.PERCENT)

    def _stop_sharing(self) -> None:
        shared, self._handover = self._handover, None
        if shared:
            with suppress(OSError):  # closing tries a failed write again
                shared.close()

    @contextmanager
    def _within(self, seconds: float, setting: str) -> Iterator[None]:
        self._pipe.allow(seconds)
        try:
            try:
                yield
            except BaseException:
                self.close()  # the link cannot be reused after a partial message
                raise
        except Overdue:
            raise AgentLost(
                f"it gave no answer in {seconds:g} s, and was stopped. If it needs longer, raise {setting}."
            ) from None
        except Silence:
            raise AgentLost(
                f"the link was silent for {SILENCE_SECONDS:g} s. Check the device's power and network."
            ) from None
        except wire.Garbled as error:
            raise not_understood(str(error)) from None
        except (EOFError, OSError):
            raise AgentLost(self._why_gone()) from None

    def _has_ssh_failed(self) -> bool:
        return bool(self._device.ssh) and self._process.returncode == _SSH_FAILED

    def _last_error(self) -> str:
        lines = [line.decode(errors="replace").strip() for line in list(self._stderr)]
        # Caffe logs the cause as a fatal line and then a stack trace. Other programs print the cause last.
        fatal = re.findall(r"^F\d{4} [^\]\n]*\] (.*)", "\n".join(lines), re.MULTILINE)
        # With a jump host, ssh's last line is about an "UNKNOWN port" and does not give the cause.
        telling = [line for line in lines if line and "UNKNOWN port" not in line]
        return (fatal or telling or ["it gave no reason"])[-1]

    def _why_gone(self) -> str:
        status = self._process.returncode or 0
        if self._has_ssh_failed() or (self._device.ssh and status < 0):
            return f"the SSH link dropped: {self._last_error()}"
        if 128 < status < 160:  # a shell's way to say that a signal ended it
            status = 128 - status
        if status == -signal.SIGKILL:
            return "the agent was killed, most likely for lack of memory. Try a smaller batch."
        how = f"on signal {-status}" if status < 0 else f"with status {status}"
        return f"the agent stopped {how}: {self._last_error()}"


def not_understood(why: str) -> AgentLost:
    return AgentLost(
        f"its reply was not understood ({why}). The launcher must pass bytes through, with no terminal."
    )
