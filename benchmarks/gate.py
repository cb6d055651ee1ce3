"""How often `bench compare` raises a false alarm on this machine's CPU, and how often it catches more work.

    python -m benchmarks.gate [RUNS] [--busy]

It runs one net 20 times and compares each run with the next. After every fourth it runs the same net with 13
layers in place of 10, and compares that with the four runs before it. With --busy, other work comes and goes
meanwhile, as it does on a shared machine.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

import bench

_INPUT = 'layer { name: "0" type: "Input" top: "0" input_param { shape { dim: 1 dim: 64 dim: 56 dim: 56 } } }'
_CONVOLUTION = "convolution_param { num_output: 64 kernel_size: 3 pad: 1 }"


def run(layers: int, folder: Path) -> Path:
    wiring = (f'name: "{n + 1}" bottom: "{n}" top: "{n + 1}"' for n in range(layers))
    definition = folder.with_name("stack.prototxt")
    definition.write_text(
        _INPUT + "".join(f'\nlayer {{ type: "Convolution" {names} {_CONVOLUTION} }}' for names in wiring)
    )
    command = [sys.executable, "-m", "bench", "run", str(definition), "--device", "cpu", "--out", str(folder)]
    subprocess.run(command, check=True, capture_output=True)
    (result,) = bench.load_results(folder)
    print(f"{layers} layers: {result.timing.median_ms} ms, of {result.timing.process_medians_ms}", flush=True)
    return folder


def disturb() -> None:
    """Works in bursts of about a millisecond for 5 to 20 s, and then rests for 5 to 25 s, for ever."""
    chance = random.Random(0)
    while True:
        end_of_spell = time.perf_counter() + chance.uniform(5, 20)
        while time.perf_counter() < end_of_spell:
            end_of_burst = time.perf_counter() + chance.uniform(0.0005, 0.002)
            while time.perf_counter() < end_of_burst:
                pass
            time.sleep(chance.expovariate(1 / 0.0012))
        time.sleep(chance.uniform(5, 25))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("runs", nargs="?", type=int, default=20)
    parser.add_argument("--busy", action="store_true")
    arguments = parser.parse_args()
    if arguments.busy:
        threading.Thread(target=disturb, daemon=True).start()
    plain: list[Path] = []
    caught = []
    with tempfile.TemporaryDirectory() as scratch:
        for index in range(arguments.runs):
            plain.append(run(10, Path(scratch, f"plain-{index}")))
            if index % 4 == 3:
                heavier = run(13, Path(scratch, f"heavier-{index}"))
                caught += [bench.compare(base, heavier).has_regressed for base in plain[-4:]]
        verdicts = [bench.compare(base, new).changes[0].verdict for base, new in pairwise(plain)]
    alarms = sum(verdict in ("slower", "faster") for verdict in verdicts)
    print(f"False alarms, either way: {alarms} of {len(verdicts)}. Caught: {sum(caught)} of {len(caught)}.")


if __name__ == "__main__":
    main()
