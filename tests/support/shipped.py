"""Runs a shipped folder's program as its user would, where `bench` and its libraries cannot be imported."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.helpers import ROOT

_HIDDEN = ["bench", "onnx", "pydantic", "timm", "transformers"]
_LAUNCH = """
import runpy, sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
sys.path[:0] = filter(None, sys.argv.pop(1).split(":"))
runpy.run_path(sys.argv.pop(0) and sys.argv[0], run_name="__main__")
"""


def run_py(
    *arguments, folder="ship", python=sys.executable, without=(), fakes=None, path=(), is_ascii=False, **env
):
    """`fakes` is the release of TensorRT to imitate. `is_ascii` gives the C locale as Python 3.6 has it."""
    env |= {"LC_ALL": "C"} if is_ascii else {}
    if fakes:
        path, env = [ROOT / "tests/fakes", *path], env | {"FAKE_TENSORRT": fakes, "FAKE_FAULT": ""} | env
    hidden = [name for name in [*_HIDDEN, *without] if not (fakes and name == "onnx")]
    command = [
        python,
        "-I",
        *(["-X", "utf8=0"] if is_ascii else []),
        "-c",
        _LAUNCH,
        " ".join(hidden),
        ":".join(map(str, path)),
        Path(folder, "run.py"),
    ]
    done = subprocess.run([*command, *arguments], capture_output=True, encoding="utf-8", env=os.environ | env)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def answers(*arguments, **how):
    done = run_py("--json", *arguments, **how)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def assert_checks(**how):
    done = run_py("--check", **how)
    assert done.returncode == 0 and "is off by" in done.stdout, done.stdout + done.stderr
    return done.stdout


def assert_generates(model, tokenizer, text, **how):
    """The program writes the greedy tokens of transformers, and passes its own test."""
    prompt = tokenizer(text, return_tensors="pt").input_ids
    start = 1 if model.config.is_encoder_decoder else prompt.shape[1]
    theirs = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, start:].tolist()
    (found,) = answers(text, "--tokens", "6", **how)
    assert (found["tokens"], found["text"]) == (theirs, tokenizer.decode(theirs, skip_special_tokens=True))
    if "torch" not in Path("ship/run.py").read_text():  # starting PyTorch again would take seconds
        assert_checks(**how)
