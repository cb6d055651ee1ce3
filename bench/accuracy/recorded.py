"""Outputs recorded from real Caffe, which a package ships so that checking it needs no Caffe."""

import io
import zipfile
from pathlib import Path

import numpy as np

from bench.accuracy.verdict import judge
from bench.devices.connection import Connection
from bench.devices.link import AgentError
from bench.errors import BenchError
from bench.files import write_atomically
from bench.frontends.base import ImportOptions, NotInCaffe
from bench.graph import Array
from bench.seeding import SAMPLE_COUNT, sample_order
from bench.workloads.workload import Workload

FILE_NAME = "reference.npz"
_OUTPUT = "output:"


def _recording_of(workload: Workload) -> Path | None:
    """A recording holds for a package as it stands, with seeded weights."""
    is_plain = workload.is_seeded and workload.options == ImportOptions()
    return workload.folder / FILE_NAME if workload.folder and is_plain else None


def recorded_outputs(workload: Workload, batch: int) -> dict[str, Array] | None:
    path = _recording_of(workload)
    if not path or not path.exists():
        return None
    try:
        with np.load(path) as stored:
            if str(stored["definition_sha256"]) != workload.frontend.fingerprint():
                return None
            rows = sample_order(batch)
            return {key.removeprefix(_OUTPUT): stored[key][rows] for key in stored if key.startswith(_OUTPUT)}
    except (OSError, EOFError, ValueError, LookupError, zipfile.BadZipFile):
        raise BenchError(
            f"{path}: this recording is damaged. Delete it, or run `bench record` again."
        ) from None


def _caffe_outputs(caffe: Connection, workload: Workload, batch: int) -> dict[str, Array]:
    caffe.build_caffe(workload.frontend.caffe_program(batch))
    return caffe.infer(workload.inputs(batch))


def record(caffe: Connection, workload: Workload) -> Path:
    path = _recording_of(workload)
    if not path:
        raise BenchError(f"{workload.name}: only a package folder with seeded weights can hold a recording.")
    try:
        outputs, alone = (_caffe_outputs(caffe, workload, batch) for batch in (SAMPLE_COUNT, 1))
    except (NotInCaffe, AgentError) as error:
        raise BenchError(f"{workload.name}: Caffe cannot run it: {error}") from None
    # Batches of any size are put together from these rows.
    has_rows = all(values.shape[:1] == (SAMPLE_COUNT,) for values in outputs.values())
    if not has_rows or judge({name: v[:1] for name, v in outputs.items()}, alone, "fp32").verdict != "pass":
        raise BenchError(
            f"{workload.name}: a recording needs rows that vary and stand alone. Use live Caffe."
        )
    arrays: dict[str, Array] = {_OUTPUT + name: values for name, values in outputs.items()}
    arrays["definition_sha256"] = np.array(workload.frontend.fingerprint())
    arrays["caffe_version"] = np.array(caffe.description.version)
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays)
    write_atomically(path, [file.getvalue()])
    return path
