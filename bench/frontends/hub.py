"""Downloads a model's files from the Hugging Face hub, and reads their layout. It asks for no code."""

import os
from pathlib import Path
from typing import Any

from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.files import MIB, leaves_its_folder, read_json

PREFIX = "hf:"
SETTINGS = ("*.json", "*.txt", "*.model")
# The files that a saved model's weights start from, in the order in which transformers looks for them.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
STAGES = "modules.json"  # lists the stages of a model of sentence-transformers
STAGE_FOLDERS = "[0-9]_*/"
_OTHER_RUNTIMES = ("onnx/*", "openvino/*", "coreml/*")
# The commit that each NAME or NAME@REVISION first led to. A branch may move between two downloads.
_COMMITS: dict[str, str] = {}


def split_revision(source: str) -> tuple[str, str | None]:
    """Splits NAME@REVISION. The @ of an existing path is a part of its name."""
    if "@" not in source or os.path.exists(source):
        return source, None
    name, _, revision = source.rpartition("@")
    return name, revision or None


def pinned(source: str, revision: str | None) -> str:
    """Returns a WORKLOAD argument, hf:REPO or a repository with this revision in place of any earlier one."""
    if revision is None:
        return source
    return f"{split_revision(source)[0]}@{revision}"


def repository_in(source: str) -> str | None:
    """Returns what follows hf:, or None if the source does not start with that."""
    return source[len(PREFIX) :] if source.lower().startswith(PREFIX) else None


def revision_of(source: str) -> str | None:
    """Returns the full commit that the files of hf:REPO come from, or None if it is not on the hub."""
    repository = repository_in(source)
    if repository is None:
        return None
    if repository not in _COMMITS:
        folder_of(repository, *SETTINGS)
    return commit_used(repository)


def commit_used(repository: str) -> str | None:
    """Returns the full commit that `folder_of` took the files from, or None if they are a local folder's."""
    return _COMMITS.get(repository)


def folder_of(repository: str, *patterns: str) -> Path:
    """Returns a folder that has the files of NAME or NAME@REVISION, or a local folder of that name."""
    if os.path.isdir(repository):
        return Path(repository)
    require_extra("tasks", f"{PREFIX}{repository}", "huggingface_hub")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import RevisionNotFoundError

    name, revision = split_revision(repository)
    try:
        folder = snapshot_download(
            name,
            revision=_COMMITS.get(repository, revision),
            allow_patterns=list(patterns),
            ignore_patterns=list(_OTHER_RUNTIMES),
        )
    except RevisionNotFoundError:
        raise BenchError(
            f'{PREFIX}{name} has no revision "{revision or "main"}". '
            "Give one of its commits, tags or branches after the @."
        ) from None
    except Exception as error:  # its errors come from several HTTP libraries
        cause = " ".join(str(error).split())[:200]
        suspects = "the name, the revision" if revision else "the name"
        raise BenchError(
            f"{PREFIX}{repository}: it cannot be downloaded ({cause}). Check {suspects} and your connection, "
            "log in with `hf auth login` if it is private, or give a saved folder."
        ) from None
    _COMMITS[repository] = Path(folder).name  # the hub's cache names each snapshot after its commit
    return Path(folder)


def folder_with_weights(repository: str, *patterns: str) -> Path:
    """Returns `folder_of` with the weights too. A .bin file is fetched only where safetensors are lacking."""
    folder = folder_of(repository, *patterns, "model.safetensors*", "model-*.safetensors")
    if not _has_safetensors(folder):
        folder = folder_of(repository, *patterns, "pytorch_model.bin*", "pytorch_model-*.bin")
    return folder


def folder_of_model(repository: str, with_weights: bool) -> Path:
    """Returns a folder that has all that is needed to build a model."""
    fetch = folder_with_weights if with_weights else folder_of
    folder = fetch(repository, *SETTINGS)
    if (folder / STAGES).is_file():  # its library cannot build the later stages without their weights
        folder_of(repository, STAGES, f"{STAGE_FOLDERS}model.safetensors")
        lacking = [stage for stage in folder.glob(STAGE_FOLDERS) if not _has_safetensors(stage)]
        folder_of(repository, STAGES, *(f"{stage.name}/pytorch_model.bin" for stage in lacking))
    return folder


def _has_safetensors(folder: Path) -> bool:
    return any((folder / name).is_file() for name in WEIGHTS[:2])


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)


def shards_of(path: Path) -> list[str]:
    """Returns the names of the files that a sharded model's index lists. Any other file has none."""
    if not path.name.lower().endswith(".index.json"):
        return []
    remedy = "Save or download the model again."
    index = read_json(path, "index of shards", 64 * MIB, remedy)
    places = index.get("weight_map") if isinstance(index, dict) else None
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and not leaves_its_folder(name) for name in names):
        raise BenchError(f'{path}: its "weight_map" does not name files in its folder. {remedy}')
    return sorted(set(names))


def file_and_key(weights: Path) -> tuple[Path, str]:
    """Splits FILE:KEY, which names one of several sets of weights in a checkpoint. The key may be empty."""
    name, _, key = weights.name.rpartition(":")
    is_split = name and not os.path.exists(weights) and os.path.isfile(weights.with_name(name))
    return (weights.with_name(name), key) if is_split else (weights, "")


def read_config(path: Path) -> dict[str, Any]:
    config = read_json(path, "configuration file", 64 * MIB, "Download or save it again.")
    if not isinstance(config, dict):
        raise BenchError(f"{path}: this is not a configuration of timm or Hugging Face. Check the path.")
    return config


def optional_config(path: Path) -> dict[str, Any]:
    return read_config(path) if path.is_file() else {}
