"""A real sshd on loopback with keys of its own, behind a cable that can be counted, held and cut."""

import shlex
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

LOOPBACK = "127.0.0.1"


class Cable:
    """Passes connections on to a port."""

    def __init__(self, far_port: int) -> None:
        self.bytes_out = 0
        self.hold_after = float("inf")  # bytes out, after which nothing passes either way
        self.is_cut = False
        self._far_port = far_port
        self._ends: list[socket.socket] = []
        self._counting = threading.Lock()
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_connections(self) -> None:
        ends, self._ends = self._ends, []
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self.hold_after = float("inf")

    def close(self) -> None:
        self._ends.append(self._listener)
        self.drop_connections()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                if self.is_cut:
                    near.close()
                    continue
                far = socket.create_connection((LOOPBACK, self._far_port))
                self._ends += [near, far]
                for way in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source: socket.socket, sink: socket.socket, is_outward: bool) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(2**18):
                while self.bytes_out >= self.hold_after:
                    time.sleep(0.01)
                with self._counting:
                    self.bytes_out += len(data) * is_outward
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)


class Sshd:
    """With `bin` on the PATH, `ssh board` leads here. Logging in runs `login` first."""

    def __init__(self, folder: Path, program: str = "/usr/sbin/sshd") -> None:
        self.folder, self.bin, self.login = folder, folder / "bin", folder / "login"
        self.bin.mkdir(parents=True)
        self.login.write_text("printf 'Welcome to the board\\nLast login: never'\n")
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        with socket.create_server((LOOPBACK, 0)) as free:
            port = free.getsockname()[1]
        (folder / "sshd_config").write_text(
            f"ListenAddress {LOOPBACK}:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nMaxStartups 100\n"
            f'ForceCommand . {self.login}; eval "$SSH_ORIGINAL_COMMAND"\n'
        )
        command = [program, "-D", "-f", f"{folder}/sshd_config", "-E", f"{folder}/log"]
        self._server = subprocess.Popen(command)
        while not _is_open(port):
            if self._server.poll() is not None:
                raise RuntimeError((folder / "log").read_text())
            time.sleep(0.02)
        self.cable = Cable(port)
        (folder / "known_hosts").write_text("board " + (folder / "host.pub").read_text())
        self._hosts = ""
        self.add_host("board", f"Port {self.cable.port}")
        wrapper = self.bin / "ssh"
        wrapper.write_text(
            f'#!/bin/sh\nexec {shutil.which("ssh")} -F {shlex.quote(str(folder))}/config "$@"\n'
        )
        wrapper.chmod(0o755)

    def add_host(self, name: str, settings: str) -> None:
        """Every name leads to loopback."""
        self._hosts += f"Host {name}\n{settings}\n"
        (self.folder / "config").write_text(
            f"{self._hosts}Host *\nHostName {LOOPBACK}\nPort {self.cable.port}\nHostKeyAlias board\n"
            f"IdentityFile {self.folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {self.folder}/known_hosts\n"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cable.close()
        self._server.terminate()
        self._server.wait()


def _is_open(port: int) -> bool:
    with socket.socket() as caller:
        return caller.connect_ex((LOOPBACK, port)) == 0
