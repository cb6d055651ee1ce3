"""The test behind `run.py --check`."""

import hashlib
import json
from typing import Any, Callable, Dict, List

import numpy as np

from bench.check.samples import sample_error

from .settings import FILES, FOLDER, GENERATES, GRAPHS, WHY_NONE


def damaged_files() -> List[str]:
    problems = []
    for name, sha256 in dict(FILES, **GRAPHS).items():
        if (FOLDER / name).is_file():
            digest = hashlib.sha256()
            with (FOLDER / name).open("rb") as file:
                for _ in range(0, (FOLDER / name).stat().st_size, 2**24):
                    digest.update(file.read(2**24))
            if digest.hexdigest() != sha256:
                problems.append(f"{name} is not the file that was measured. Copy it again.")
        elif name in FILES:
            problems.append(f"{name} is missing. Copy it again.")
    return problems


def stored_inputs() -> Dict[str, Any]:
    """A large batch repeats a few rows, which are stored once."""
    stored, inputs = np.load(str(FOLDER / "check-inputs.npz")), {}
    for place, name in enumerate(stored["names"]):
        values, rows = stored[f"input{place}"], f"rows{place}"
        inputs[str(name)] = values[stored[rows]] if rows in stored.files else values
    return inputs


def forced_logits(decoder: Any, inputs: Dict[str, Any]) -> Dict[str, Any]:
    """Returns the logits after the prompt, and after each of the tokens that follow it."""
    prompt, forced = inputs["input_ids"][0].tolist(), inputs["forced"][0].tolist()
    decoder.start(len(prompt) + len(forced) + 1, inputs.get("encoder_input"))
    logits = [decoder.feed(prompt, 0)]
    logits += [decoder.feed([token], position) for position, token in enumerate(forced, len(prompt))]
    return {"logits": np.stack(logits)}


def wrong_outputs(model: Any) -> List[str]:
    if GENERATES:
        outputs = forced_logits(model.decoder, stored_inputs())
    else:
        outputs = model.engine.run(stored_inputs())
    stored, problems = np.load(str(FOLDER / "check-outputs.npz")), []
    about = json.loads(str(stored["about"]))
    for place, output in enumerate(about["outputs"]):
        name, shape, tolerance = output["name"], tuple(output["shape"]), about["tolerance"]
        if name not in outputs or outputs[name].shape != shape:
            problems.append(f"the engine has no output {name!a} of the shape {shape}.")
            continue
        wanted, columns = stored[f"wanted{place}"], stored[f"columns{place}"]
        error = sample_error(outputs[name], wanted, columns, output["kind"], output["small_below"])
        found = (
            f"{name!a} is off by {error:.2g} against {about['reference']}, and {tolerance:.2g} is allowed."
        )
        if error <= tolerance:
            print(found)
        else:
            problems.append(found)
    return problems


def check(load: Callable[[], Any]) -> int:
    """Prints what it finds, and returns the exit status. `load` returns run.py's model."""
    problems = damaged_files()
    for problem in problems:
        print("FAILED:", problem, flush=True)
    if WHY_NONE:
        load()
        print("The outputs were NOT checked.", WHY_NONE)
        return 1 if problems else 2
    else:  # noqa: RET505
        try:
            wrong = wrong_outputs(load())
        except Exception as error:  # each runtime has its own types
            wrong = [f"the test did not run ({error})."]
        for problem in wrong:
            print("FAILED:", problem)
        if not (problems or wrong):
            print("The check passed.")
        return 1 if problems or wrong else 0
