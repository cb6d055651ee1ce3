"""Slurm's own daemons as one node on loopback. They need root."""

import socket
import subprocess
import time
from contextlib import contextmanager


def _ask(*command):
    return subprocess.run([*command, "--noheader"], capture_output=True, text=True).stdout.strip()


@contextmanager
def one_node(folder):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = one.getsockname()[1], other.getsockname()[1]
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(
        f"ClusterName=test\nSlurmctldHost={host}(127.0.0.1)\nSlurmctldPort={ports[0]}\nSlurmdPort={ports[1]}\n"
        "CommunicationParameters=NoInAddrAny,NoCtldInAddrAny\nAuthType=auth/none\nCredType=cred/none\n"
        "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\nSlurmUser=root\n"
        f"StateSaveLocation={folder}\nSlurmdSpoolDir={folder}\nSlurmctldPidFile={folder}/ctld.pid\n"
        f"SlurmdPidFile={folder}/d.pid\nSlurmdParameters=config_overrides\n"
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=1\nPartitionName=all Nodes=ALL Default=YES\n"
    )
    daemons = [subprocess.Popen([f"/usr/sbin/{name}", "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        deadline = time.monotonic() + 60
        while _ask("sinfo", "--format=%T") != "idle":
            assert time.monotonic() < deadline and all(daemon.poll() is None for daemon in daemons)
            time.sleep(0.5)
        yield _ask
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
