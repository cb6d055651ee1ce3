"""torch_timer.py TIMM_NAME THREADS SECONDS: the median of `torch.utils.benchmark` for timm's own module."""

import importlib
import json
import sys

import timm
import torch


def main(name: str, threads: str, seconds: str) -> None:
    module = timm.create_model(name).eval()
    names = {"module": module, "pictures": torch.randn(1, *module.default_cfg["input_size"])}
    timer = importlib.import_module("torch.utils.benchmark").Timer
    with torch.inference_mode():
        found = timer("module(pictures)", globals=names, num_threads=int(threads)).blocked_autorange(
            min_run_time=float(seconds)
        )
    print(json.dumps({"ms": 1000 * found.median}))


if __name__ == "__main__":
    main(*sys.argv[1:])
