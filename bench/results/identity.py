"""Tells whether stored results are of one device, of one network, or on one set of data."""

from collections.abc import Sequence
from typing import NamedTuple

from bench.core.errors import spell_shape
from bench.results.schema import DataScores, Result, WorkloadFacts

_REBUILT_FOR_EACH_SIZE = "pytorch"  # such a network may have other weights, and so another hash, at each size


class Setup(NamedTuple):
    """Identifies a device in results. The same name with other hardware or runtime is a different device.

    GPUs sort before CPUs.
    """

    is_cpu: bool
    name: str
    hardware: str
    runtime: str


class Net(NamedTuple):
    """Identifies a network in results. The network with the fewest MACs sorts first."""

    macs: int
    name: str
    item: str  # the inputs' shapes, without the batch axis
    weights: str
    outputs: str
    values: str = ""  # a hash of the input values that the user gave
    content: str = ""  # a hash of the layers and weights, if the result has that hash
    dims: tuple[tuple[str, int], ...] = ()


def setup_of(result: Result) -> Setup:
    device, backend = result.device, result.backend
    return Setup(device.is_cpu, device.name, device.hardware, f"{backend.name} {backend.version}")


def net_of(result: Result) -> Net:
    net = result.workload
    axes = net.batch_axes or {}
    item = ", ".join(
        spell_shape([size for axis, size in enumerate(shape) if axis != axes.get(name, 0)])
        for name, shape in net.inputs.items()
    )
    dims = tuple(sorted((net.dims or {}).items()))
    hashes = net.inputs_sha256 or "", net.net_sha256 or ""
    return Net(net.macs or 0, net.name, item, net.weights or "", ", ".join(net.outputs), *hashes, dims)


def is_one_set(first: DataScores, second: DataScores, is_one_recipe: bool) -> bool:
    if first.items_sha256 and second.items_sha256:
        return first.items_sha256 == second.items_sha256
    # An older result has no hash of the items. The tensors' hash serves instead if the preprocessing is the
    # same.
    has_other_tensors = is_one_recipe and first.tensors_sha256 != second.tensors_sha256
    return (first.name, first.items) == (second.name, second.items) and not has_other_tensors


def is_replaced(net: WorkloadFacts, namesakes: Sequence[WorkloadFacts]) -> bool:
    """Whether the last of the networks that share this one's name and weights is another version of it."""
    is_rebuilt = net.format == _REBUILT_FOR_EACH_SIZE
    newer = next(other for other in reversed(namesakes) if not is_rebuilt or other.dims == net.dims)
    if is_rebuilt and net.is_seeded:  # its hash changes with its library's release
        return net.outputs.keys() == newer.outputs.keys() and net.parameters != newer.parameters
    if net.net_sha256 and newer.net_sha256:
        return net.net_sha256 != newer.net_sha256
    is_alike = (net.inputs, net.outputs) == (newer.inputs, newer.outputs)
    return is_alike and net.parameters != newer.parameters
