"""The packages that can be asked for by name."""

from pathlib import Path

from bench.files import SHIPPED
from bench.workloads.manifest import MANIFEST

DEFAULT_SET = ("alexnet", "squeezenet1.0", "squeezenet1.1", "vgg16", "resnet50", "c3d")


def packages() -> dict[str, Path]:
    """The default set first."""
    found = {path.parent.name: path.parent for path in sorted(SHIPPED.glob(f"workloads/*/{MANIFEST}"))}
    return {name: found[name] for name in (*DEFAULT_SET, *found)}
