"""python -m benchmarks.llama_bench [--model WORKLOAD] [--threads N] [PRECISION...]: beside llama-bench.

It needs the extra llamacpp and `bench install-llamacpp`. Both sides run the same file on the same build, with
the same settings and as many tokens in the cache. They take turns, so that they meet the same noise.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import bench
from bench.agent.hardware import usable_cores
from bench.agent.llamacpp_home import TOOLS, home
from bench.inputs import OWN_TEXT
from bench.results.schema import Result
from bench.workloads.workload import Workload
from benchmarks.peers import row

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, ROUNDS, REPEATS = 128, 48, 3, 6


def ours(workload: Workload, precision: str, threads: int, folder: Path) -> Result:
    (result,) = bench.run(
        workload,
        devices="llamacpp",
        precisions=precision,
        threads=threads,
        prompt_tokens=PROMPT_TOKENS,
        new_tokens=NEW_TOKENS,
        options={"flash_attention": True},
        data=OWN_TEXT,
        limit=1,  # the scores are not compared
        out=folder / "results",
    )
    if result.outcome != "pass":
        sys.exit(f"{result.command}: {result.outcome}: {result.reason}")
    return result


def theirs(file: Path, threads: int, prompt: int, steps: int, depth: int) -> float:
    """Returns llama-bench's median tokens a second, with `depth` tokens in the cache at the start."""
    flags = {"-m": file, "-t": threads, "-p": prompt, "-n": steps, "-d": depth, "-fa": 1, "-ngl": 0}
    words = [str(word) for pair in flags.items() for word in pair]
    command = [str(home() / TOOLS / "llama-bench"), *words, "-r", str(REPEATS), "-o", "json"]
    (test,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(median(test["samples_ts"]))


def compare(workload: Workload, precision: str, threads: int, rounds: int, folder: Path) -> None:
    figures = []
    for _ in range(rounds):
        result = ours(workload, precision, threads, folder)
        file, own = bench.engine(result, folder / precision, force=True).path, result.generation
        assert own and own.prompt_tokens_per_second
        # The prompt gives our first token, so there is one step fewer than there are tokens.
        steps = theirs(file, threads, 0, NEW_TOKENS - 1, PROMPT_TOKENS)
        prompt = theirs(file, threads, PROMPT_TOKENS, 0, 0)
        figures.append((own.tokens_per_second, steps, own.prompt_tokens_per_second, prompt))
    medians = list(map(median, zip(*figures, strict=True)))
    pairs = [
        (f"{own:.1f}", f"{other:.1f}", f"{own / other - 1:+.1%}") for own, other in (medians[:2], medians[2:])
    ]
    row(result.quantization.method if result.quantization else precision, *pairs[0], *pairs[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["fp16", "int8", "int4"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    # Each round is then one process of six generations, as llama-bench's is.
    os.environ |= {"BENCH_TIME_CAP": "1", "BENCH_CPU_PROCESSES": "1"}
    workload = bench.load_workload(options.model, "trained")
    row(
        "File",
        "bench, tokens/s",
        "llama-bench",
        "Difference",
        "bench, prompt tokens/s",
        "llama-bench",
        "Difference",
    )
    with tempfile.TemporaryDirectory() as folder:
        for precision in options.precisions:
            compare(workload, precision, options.threads, options.rounds, Path(folder))


if __name__ == "__main__":
    main()
