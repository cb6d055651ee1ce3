"""The packages that can be asked for by name."""

import os
from pathlib import Path
from urllib.parse import quote, unquote

from platformdirs import user_data_path

from bench.core.files import SHIPPED
from bench.workloads.manifest import MANIFEST

DEFAULT_SET = ("alexnet", "squeezenet1.0", "squeezenet1.1", "vgg16", "resnet50", "c3d")
CK_META = ".cm/meta.json"


def packages() -> dict[str, Path]:
    """Returns every package's folder by name: the default set, other shipped ones, and then added ones."""
    shipped = built_ins()
    return shipped | modern() | {name: folder for name, folder in added().items() if name not in shipped}


def modern() -> dict[str, Path]:
    """Returns the shipped PyTorch packages. Users may already have these names, so theirs come first."""
    return _in_folder(SHIPPED / "workloads" / "modern")


def built_ins() -> dict[str, Path]:
    found = _in_folder(SHIPPED / "workloads")
    return {name: found[name] for name in (*DEFAULT_SET, *found)}


def added() -> dict[str, Path]:
    return _in_folder(home())


def home() -> Path:
    return user_data_path("bench") / "workloads"


def place_for(name: str) -> Path:
    return home() / quote(name.lower(), safe="")


def find_package(name: str, beside: Path = Path()) -> Path | None:
    """Returns the folder of the built-in or added package with this name, if there is such a package.

    A package or file of that name in `beside` takes priority over an added package, but not over a built-in.
    """
    place = beside / name
    is_here = is_package(place) or os.path.isfile(place) or os.path.isfile(place / "config.json")
    return (built_ins() if is_here else packages()).get(name.lower())


def is_package(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST) or os.path.isfile(folder / CK_META)


def _in_folder(folder: Path) -> dict[str, Path]:
    return {unquote(path.parent.name): path.parent for path in sorted(folder.glob(f"[!.]*/{MANIFEST}"))}
