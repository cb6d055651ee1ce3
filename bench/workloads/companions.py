"""Keeps the files that a network's preprocessing needs, so that `bench engine` can write them out later."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from bench.core.errors import BenchError
from bench.core.files import write_atomically
from bench.data.steps import StepPlan
from bench.data.texts import Padder, takes_texts
from bench.frontends.tokenizing import saved_files
from bench.workloads.workload import Workload

PLAN_FILE = "plan.json"
PORTS_FILE = "inputs.json"  # each input's type, batch axis, and least and most shape
CHECK_INPUTS, CHECK_OUTPUTS = "check-inputs.npz", "check-outputs.npz"


def keep_companions(workload: Workload, steps: StepPlan | None = None) -> dict[str, str]:
    """Copies any tokenizer, configuration, mean image and steps to the host's cache. Returns their hashes."""
    files: dict[str, bytes] = {}
    with suppress(BenchError, OSError):  # a failure only costs `bench engine` these files
        if mean := workload.recipe and workload.recipe.mean_file:
            files[f"mean{Path(mean).suffix.lower()}"] = Path(mean).read_bytes()
        if owner := workload.generator if workload.generates else workload.card.speech:
            files |= _configurations(owner.model)
        # A seeded net is not shipped, and loading its tokenizer might need a download.
        if not workload.is_seeded:
            files |= _readers(workload)
    if steps:
        files |= {**steps.files, PLAN_FILE: json.dumps(steps.to_json(), indent=1).encode()}
    return keep_files(files)


def keep_files(files: Mapping[str, bytes]) -> dict[str, str]:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    for name, sha256 in hashes.items():
        if not kept_companion(sha256):
            with suppress(BenchError, OSError):
                write_atomically(_place_of(sha256), [files[name]])
    return hashes


def _readers(workload: Workload) -> dict[str, bytes]:
    """Returns the files of what turns texts or sounds into the network's inputs, and tokens into text."""
    if speech := workload.card.speech:
        return saved_files(speech.extractor) | saved_files(speech.tokenizer)
    if workload.generates:
        return saved_files(workload.generator.read_tokenizer())
    if tokenizer := workload.card.tokenizer:
        return (Padder(workload).fitted_tokenizer if takes_texts(workload.summary()) else tokenizer()).files
    return {}


def _configurations(model: Any) -> dict[str, bytes]:
    documents = {"config.json": model.config.to_diff_dict()}
    documents["config.json"].pop("_name_or_path", None)
    if model.can_generate():
        documents["generation_config.json"] = json.loads(model.generation_config.to_json_string())
        for document in documents.values():
            document["use_cache"] = True  # bench turns it off when it loads a model
    return {name: json.dumps(own, indent=1, default=str).encode() for name, own in documents.items()}


def kept_companion(sha256: str) -> bytes | None:
    with suppress(OSError):
        if re.fullmatch(r"[0-9a-f]{64}", sha256):
            content = _place_of(sha256).read_bytes()
            return content if hashlib.sha256(content).hexdigest() == sha256 else None
    return None


def _place_of(sha256: str) -> Path:
    return user_cache_path("bench") / "preprocessing" / sha256
