import subprocess
from pathlib import Path

import numpy as np


class LiveCaffe:
    """Real Caffe reading the very files that bench reads."""

    def __init__(self, python):
        command = [python, Path(__file__).with_name("caffe_worker.py")]
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, folder, inputs):
        """The outputs of folder/net.prototxt, or None if Caffe refuses it."""
        np.savez(folder / "inputs.npz", **inputs)
        print(folder, file=self._worker.stdin, flush=True)
        return None if int(self._worker.stdout.readline()) else dict(np.load(folder / "expected.npz"))

    def close(self):
        self._worker.communicate()
