"""openvino_app.py NET.onnx THREADS SECONDS: the median latency that OpenVINO's benchmark_app reports."""

import json
import re
import subprocess
import sys

# benchmark_app itself, without the model converter, whose import reports usage over the network.
_APP = """
import sys
sys.modules["openvino.tools.ovc"] = None
from openvino.tools.benchmark.main import main
main()
"""


def main(net: str, threads: str, seconds: str) -> None:
    flags = f"-hint none -api sync -nstreams 1 -infer_precision f32 -nthreads {threads} -t {seconds}".split()
    said = subprocess.check_output([sys.executable, "-c", _APP, "-m", net, *flags], text=True)
    print(json.dumps({"ms": float(re.findall(r"Median: +([\d.]+) ms", said)[-1])}))


if __name__ == "__main__":
    main(*sys.argv[1:])
