"""python -m benchmarks.generation --genai PYTHON [--text FILE] [--out DIR]: tokens a second on ONNX Runtime.

It compares bench with transformers' `generate`, and with onnxruntime-genai, which PYTHON must have along with
the libraries of its builder. The sides take turns, so that they meet the same noise.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from platformdirs import user_cache_path

import bench
from bench.agent.hardware import usable_cores
from bench.data.prose import read_prose
from bench.results.schema import Result
from benchmarks.peers import PROGRAMS, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, SCORED_TOKENS = 128, 64, 512
RUNS = 3  # of a peer in each round, of which the first only warms it up
Speed = tuple[float, float]  # generated tokens a second, and milliseconds to the first token
Quality = tuple[
    float, float
]  # the KL divergence from PyTorch in fp32, and the percentage of same next tokens


def speed_of(runs: list[list[float]]) -> Speed:
    """Each run has the time of its start and then that of each token."""
    rates = [(NEW_TOKENS - 1) / (times[-1] - times[1]) for times in runs[1:]]
    return median(rates), median(1000 * (times[1] - times[0]) for times in runs[1:])


def quality_of(logits: torch.Tensor, reference: torch.Tensor) -> Quality:
    ours, theirs = logits.double().log_softmax(1), reference.double().log_softmax(1)
    divergence = (theirs.exp() * (theirs - ours)).sum(1).mean()
    return divergence.item(), 100 * (ours.argmax(1) == theirs.argmax(1)).double().mean().item()


def windows_of(tokens: list[int]) -> list[tuple[list[int], int]]:
    """Returns the pieces that bench scores: the tokens to feed, and how many of the last positions count."""
    windows = []
    for start in range(1, len(tokens), NEW_TOKENS):
        end = min(start + NEW_TOKENS, len(tokens))
        windows.append((tokens[max(0, start - PROMPT_TOKENS) : end - 1], end - start))
    return windows


def library_speed(model: Any, prompt: list[int]) -> Speed:
    runs, tokens = list[list[float]](), torch.tensor([prompt])
    # A streamer is given the prompt, and then each token.
    streamer = SimpleNamespace(put=lambda _: runs[-1].append(time.perf_counter()), end=lambda: None)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for _ in range(RUNS):
        runs.append([])
        model.generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample=False, streamer=streamer, **lengths
        )
    return speed_of(runs)


def genai_model(python: str, precision: str) -> Path:
    """Builds with the builder's defaults, once."""
    folder = user_cache_path("bench") / "peers" / f"{MODEL.replace('/', '-')}-{precision}"
    if not (folder / "genai_config.json").exists():
        command = [
            python,
            "-m",
            "onnxruntime_genai.models.builder",
            "-m",
            MODEL,
            "-p",
            precision,
            "-e",
            "cpu",
        ]
        with tempfile.TemporaryDirectory() as downloads:
            places = ["-o", str(folder), "-c", downloads, "--extra_options", "hf_token=false"]
            subprocess.run([*command, *places], check=True, stdout=sys.stderr)
    return folder


def compare(options: argparse.Namespace, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text, task, logits = folder / "text.txt", folder / "task.json", folder / "logits.npy"
    text.write_text(tokenizer.decode(tokenizer(read_prose(options.text)).input_ids[: SCORED_TOKENS + 1]))
    tokens = tokenizer(read_prose(text)).input_ids
    prompt, windows = tokens[:PROMPT_TOKENS], windows_of(tokens)
    task.write_text(
        json.dumps({"prompt": prompt, "new_tokens": NEW_TOKENS, "runs": RUNS, "windows": windows})
    )
    reference = torch.cat(
        [model(torch.tensor([fed]), logits_to_keep=count).logits[0] for fed, count in windows]
    )
    peers = {precision: genai_model(options.genai, precision) for precision in ("fp32", "int4")}
    speeds, qualities = defaultdict[str, list[Speed]](list), dict[str, Quality]()
    for is_scored in [True] + [False] * (options.rounds - 1):
        speeds["transformers' generate, fp32"].append(library_speed(model, prompt))
        for precision in options.precisions:
            name, result = f"bench, {precision}", bench_cell(options, precision, text, is_scored)
            assert result.generation and result.accuracy.metrics
            speeds[name].append((result.generation.tokens_per_second, result.generation.first_token_ms))
            if is_scored:
                qualities[name] = (
                    result.accuracy.metrics["kl"].value,
                    result.accuracy.metrics["same_token"].value,
                )
            if precision in peers:
                name = f"onnxruntime-genai, {precision}"
                command = [
                    options.genai,
                    PROGRAMS / "genai_loop.py",
                    peers[precision],
                    str(options.threads),
                    task,
                ]
                said = subprocess.check_output([*command, logits] if is_scored else command, text=True)
                speeds[name].append(speed_of(json.loads(said.splitlines()[-1])))
                if is_scored:
                    qualities[name] = quality_of(torch.from_numpy(np.load(logits)), reference)
    print(f"{MODEL}, {PROMPT_TOKENS} + {NEW_TOKENS} tokens, {options.threads} threads.")
    print(f"Quality is on {len(reference)} tokens of {options.text.name}.\n")
    print_table(speeds, qualities)


def bench_cell(options: argparse.Namespace, precision: str, text: Path, is_scored: bool) -> Result:
    (result,) = bench.run(
        f"hf:{MODEL}",
        weights="trained",
        devices="cpu",
        precisions=precision,
        threads=options.threads,
        prompt_tokens=PROMPT_TOKENS,
        new_tokens=NEW_TOKENS,
        data=text,
        limit=None if is_scored else 1,
        out=options.out,
    )
    if result.outcome != "pass":
        sys.exit(f"{result.command}: {result.outcome}: {result.reason}")
    return result


def print_table(speeds: dict[str, list[Speed]], qualities: dict[str, Quality]) -> None:
    row("Route", "Tokens/s", "Range of the rounds", "First token ms", "KL divergence", "Same next token")
    for name, rounds in speeds.items():
        rates, waits = zip(*rounds, strict=True)
        quality = (
            (f"{qualities[name][0]:.3g}", f"{qualities[name][1]:.1f}%") if name in qualities else ("", "")
        )
        row(
            name,
            f"{median(rates):.1f}",
            f"{min(rates):.1f}–{max(rates):.1f}",
            f"{median(waits):.0f}",
            *quality,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--genai", required=True, metavar="PYTHON")
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    parser.add_argument("--precisions", nargs="+", default=["fp32", "int8", "int4"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--out", type=Path, default=Path("results"))
    options = parser.parse_args()
    os.environ["BENCH_CPU_PROCESSES"] = "1"  # each round is a process, as it is for the peer
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        compare(options, Path(folder))


if __name__ == "__main__":
    main()
