"""Saves and loads recordings: Caffe's outputs, kept in a package so that checking it needs no Caffe."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from bench.check.verdict import judge
from bench.core.errors import BenchError
from bench.core.files import replacing
from bench.core.graph import Array
from bench.devices.connection import Connection
from bench.devices.link import AgentError
from bench.frontends.base import ImportOptions, NoProgram
from bench.inputs.seeding import SAMPLE_COUNT, sample_order
from bench.workloads.workload import Workload

FILE_NAME = "reference.npz"
_OUTPUT = "output:"


def _subject(workload: Workload) -> str:
    """Returns a key for everything that a recording depends on.

    With seeded weights, no import options and the default amplitude, that is only the network's definition.
    """
    if workload.is_seeded and workload.options == ImportOptions() and workload.amplitude == 1:
        return workload.frontend.fingerprint()
    return f"{workload.sha256} {workload.amplitude!r}"


def recording_of(workload: Workload) -> Path | None:
    """Returns the recording that matches the workload, from its package or a package that it extends."""
    # A recording is valid only for the default seeded inputs.
    if workload.given or workload.chosen or workload.pixels:
        return None
    folders = workload.package.folders if workload.package else [workload.folder]
    for path in (folder / FILE_NAME for folder in folders if folder):
        if path.exists():
            with _opened(path) as stored:
                if str(stored["definition_sha256"]) == _subject(workload):
                    return path
    return None


def recorded_outputs(workload: Workload, batch: int) -> dict[str, Array] | None:
    if not (path := recording_of(workload)):
        return None
    with _opened(path) as stored:
        rows = sample_order(batch)
        return {key.removeprefix(_OUTPUT): stored[key][rows] for key in stored if key.startswith(_OUTPUT)}


@contextmanager
def _opened(path: Path) -> Iterator[Mapping[str, Array]]:
    try:
        with np.load(path) as stored:
            yield stored
    except (OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile):
        raise BenchError(
            f"{path}: this recording is damaged. Delete it, and run `bench record` again."
        ) from None


def _is_a_recording(path: Path) -> bool:
    """Recordings come with packages from other machines, so they are known by what they hold."""
    with suppress(BenchError), _opened(path) as stored:
        others = {key for key in stored if not key.startswith(_OUTPUT)}
        return others == {"definition_sha256", "caffe_version"}
    return False


def _caffe_outputs(caffe: Connection, workload: Workload, batch: int) -> dict[str, Array]:
    caffe.build_program(workload.frontend.program(caffe.description.graph, batch))
    return caffe.infer(workload.inputs(batch))


def record(caffe: Connection, workload: Workload) -> Path:
    if not workload.folder:
        raise BenchError(f"{workload.name}: only a package can hold a recording. `bench new` makes one.")
    if workload.given:
        raise BenchError(
            f"{workload.name}: a recording is of the seeded inputs, and it has its own. Use live Caffe."
        )
    path = workload.folder / FILE_NAME
    if path.exists() and not _is_a_recording(path):
        raise BenchError(f"{path}: this is not a recording as bench wrote it, and it would be lost. Move it.")
    try:
        outputs, alone = (_caffe_outputs(caffe, workload, batch) for batch in (SAMPLE_COUNT, 1))
    except (NoProgram, AgentError) as error:
        raise BenchError(f"{workload.name}: Caffe cannot run it: {error}") from None
    # Batches of any size are assembled from the recorded rows, so each row must depend only on its own item.
    has_rows = all(values.shape[:1] == (SAMPLE_COUNT,) for values in outputs.values())
    varies = has_rows and any((values != values[0]).any() for values in outputs.values())
    if not varies or judge({name: v[:1] for name, v in outputs.items()}, alone, "fp32").verdict != "pass":
        raise BenchError(
            f"{workload.name}: its outputs are constant, or mix the items of a batch. Use live Caffe."
        )
    arrays: dict[str, Array] = {_OUTPUT + name: values for name, values in outputs.items()}
    arrays["definition_sha256"] = np.array(_subject(workload))
    arrays["caffe_version"] = np.array(caffe.description.version)
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)
    return path
