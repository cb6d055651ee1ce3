"""python genai_loop.py MODEL THREADS TASK.json [LOGITS.npy]: times onnxruntime-genai's own greedy loop.

With LOGITS, it also saves the logits for each token of the task's windows.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

folder, threads, task = sys.argv[1], int(sys.argv[2]), json.loads(Path(sys.argv[3]).read_text())
genai.disable_telemetry_events()
config = genai.Config(folder)
config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
model = genai.Model(config)


def generator_for(length: int) -> genai.Generator:
    settings = genai.GeneratorParams(model)
    settings.set_search_options(do_sample=False, min_length=length, max_length=length)
    return genai.Generator(model, settings)


runs = []
for _ in range(task["runs"]):
    generator = generator_for(len(task["prompt"]) + task["new_tokens"])
    times = [time.perf_counter()]
    generator.append_tokens(task["prompt"])
    for _ in range(task["new_tokens"]):
        generator.generate_next_token()
        times.append(time.perf_counter())
    runs.append(times)

if len(sys.argv) > 4:
    logits = []
    for tokens, count in task["windows"]:
        generator = generator_for(len(tokens) + 1)
        generator.append_tokens(tokens)
        logits.append(generator.get_output("logits")[0, -count:])
    np.save(sys.argv[4], np.concatenate(logits))
print(json.dumps(runs))
