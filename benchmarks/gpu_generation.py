"""python -m benchmarks.gpu_generation [--out DIR] [--option KEY=VALUE]: our loop beside a compiled step.

Both have the shape of Llama 3.2 1B, with random weights in fp16. It needs a PyTorch that can use the GPU.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.peers import peer_ms, row
from benchmarks.runtimes import passed

MODEL = Path(__file__).with_name("models") / "llama-1b"
PROMPT_TOKENS = NEW_TOKENS = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--option", action="append", default=[])
    options = parser.parse_args()
    lengths = {"prompt_tokens": PROMPT_TOKENS, "new_tokens": NEW_TOKENS}
    result = passed(
        str(MODEL), options.out, devices="torch-cuda", precisions="fp16", options=options.option, **lengths
    )
    ours = result.generation
    assert ours
    row("Route", "Tokens/s", "Share of the bandwidth", "First token (ms)")
    row("bench", f"{ours.tokens_per_second:.0f}", f"{ours.bandwidth_share:.0%}", f"{ours.first_token_ms:.2f}")
    theirs = 1000 / peer_ms(
        sys.executable, "compiled_step", MODEL / "config.json", PROMPT_TOKENS + NEW_TOKENS
    )
    row(
        "A compiled step",
        f"{theirs:.0f}",
        f"{(ours.bandwidth_share or 0) * theirs / ours.tokens_per_second:.0%}",
        "",
    )


if __name__ == "__main__":
    main()
