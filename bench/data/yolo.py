"""Reads a detection set in YOLO's format, which is a data.yaml and a text file of boxes for each picture.

It reads the validation split as Ultralytics does, but never runs a file's `download`.
"""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from platformdirs import user_config_path
from pydantic import AliasChoices, Field

from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.files import MIB, read_json, read_text
from bench.core.validation import ONE_OR_MANY, validate
from bench.data.items import Unreadable, children

SUFFIXES = (".yaml", ".yml")
_PICTURES = re.compile(r"(?i)\.(avif|bmp|dng|hei[cf]|jp2|jpe?g|mpo|png|tiff?|webp)")
_LISTS_CLASSES = re.compile(rb"(?m)^(\xef\xbb\xbf)?[\"']?(names|nc)[\"']? *:")
_MAX_YAML_BYTES = 4 * MIB
_MAX_LABEL_BYTES = 16 * MIB
_MAX_LIST_BYTES = 256 * MIB
_MAX_CLASSES = 100_000
_MARGIN = 0.01  # by which a coordinate may lie outside the picture
_REMEDY = 'Give a data.yaml with "val", the place of the pictures, and "names", those of the classes.'
_ROW = "write a class and then x, y, width and height, or the corners of a polygon"

Name = str | bool | int | float  # YAML reads names such as 7 and no as other types
Row = tuple[int, float, float, float, float]  # class, left, top, width and height, as shares of the picture


@dataclass(frozen=True)
class _Settings:
    val: Annotated[
        list[str], ONE_OR_MANY, Field(min_length=1, validation_alias=AliasChoices("val", "validation"))
    ]
    path: str | None = None
    names: list[Name] | dict[int, Name] | None = None
    nc: Annotated[int, Field(gt=0, le=_MAX_CLASSES)] | None = None
    kpt_shape: tuple[int, int] | None = None  # the points of a pose, and the values of each


@dataclass(frozen=True)
class YoloSet:
    names: list[str]
    pictures: list[Path]
    pose_values: int  # how many values follow the box in a row

    def rows_of(self, picture: Path) -> list[Row]:
        """Returns a picture's boxes. One with no label file is a background, and has none."""
        if not (file := _label_file(picture)):
            return []
        try:
            lines = read_text(file, "label file", _MAX_LABEL_BYTES).splitlines()
        except BenchError as error:
            cause = str(error).removeprefix(str(file)).rstrip(".")
            raise Unreadable(f"its labels cannot be read{cause}") from None
        rows: dict[tuple[float, ...], Row] = {}  # a repeated line counts once
        for number, line in enumerate(lines, 1):
            if not (words := line.split()):
                continue
            try:
                values = self._values(words)
                rows[values] = self._row(values)
            except ValueError as error:
                raise Unreadable(f"line {number} of its labels {error}") from None
        if len({len(values) == 5 for values in rows}) > 1:
            raise Unreadable("its labels mix boxes and polygons, so write all of them in one form")
        return list(rows.values())

    def _values(self, words: list[str]) -> tuple[float, ...]:
        try:
            return tuple(map(float, words[:5] if len(words) == 5 + self.pose_values else words))
        except ValueError:
            raise ValueError(f"is not numbers between spaces, so {_ROW}") from None

    def _row(self, values: tuple[float, ...]) -> Row:
        if len(values) < 5 or len(values) % 2 == 0:
            raise ValueError(f"has {len(values)} values, so {_ROW}")
        if not (values[0].is_integer() and 0 <= values[0] < len(self.names)):
            raise ValueError(f"has the class {values[0]:g}, but the classes are 0 to {len(self.names) - 1}")
        points = np.reshape(values[1:], (-1, 2))
        if len(points) == 2:
            centre, size = points
        else:
            centre, size = (points.min(0) + points.max(0)) / 2, np.ptp(points, axis=0)
        if not ((centre >= -_MARGIN) & (centre <= 1 + _MARGIN) & (size >= 0) & (size <= 1 + _MARGIN)).all():
            raise ValueError("lies outside the picture, so give shares of its size from 0 to 1")
        left, top = (centre - size / 2).tolist()
        return int(values[0]), left, top, float(size[0]), float(size[1])


def find_yaml(folder: Path) -> Path | None:
    """Returns the file in a folder that describes a set. A training run leaves other YAML files about."""
    files = [file for file in children(folder) if file.suffix.lower() in SUFFIXES and _is_for_a_set(file)]
    found = [file for file in files if file.stem.lower() in ("data", folder.resolve().name.lower())] or files
    if len(found) > 1:
        raise BenchError(f"{folder}: {found[0].name} and {found[1].name} could each be the set. Give one.")
    return found[0] if found else None


def _is_for_a_set(file: Path) -> bool:
    if file.stem.lower() == "data":
        return True
    with suppress(OSError), file.open("rb") as content:
        return bool(_LISTS_CLASSES.search(content.read(_MAX_YAML_BYTES)))
    return False


def read_yolo(file: Path) -> YoloSet:
    settings = _read_settings(file)
    names, root = _names_in(settings, file), _root_of(settings, file)
    found = (picture for part in settings.val for picture in _pictures_in(_place_of(part, root), root))
    pictures = sorted({picture for picture in found if _PICTURES.fullmatch(picture.suffix)})
    if not pictures:
        raise BenchError(f'{file}: "val" is {", ".join(settings.val)}, which has no pictures. Check it.')
    points, values = settings.kpt_shape or (0, 0)
    return YoloSet(names, pictures, points * values)


def _read_settings(file: Path) -> _Settings:
    require_extra("tasks", "Reading a data.yaml", "yaml")
    import yaml

    try:
        content = yaml.safe_load(read_text(file, "YAML file", _MAX_YAML_BYTES))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).replace(' in "<unicode string>",', " at").split())[:300]
        raise BenchError(f"{file}: not valid YAML ({cause}). Correct that line.") from None
    return validate(_Settings, content, str(file), _REMEDY)


def _names_in(settings: _Settings, file: Path) -> list[str]:
    if not settings.names:
        if not settings.nc:
            raise BenchError(f"{file}: it lists no classes. {_REMEDY}")
        return [""] * settings.nc
    names = settings.names if isinstance(settings.names, dict) else dict(enumerate(settings.names))
    if sorted(names) != list(range(len(names))):
        raise BenchError(f'{file}: "names" has gaps. Number the classes from 0 to {len(names) - 1}.')
    if settings.nc not in (None, len(names)):
        raise BenchError(f'{file}: "nc" is {settings.nc}, but "names" has {len(names)}. Correct one of them.')
    return [str(names[number]) for number in range(len(names))]


def _root_of(settings: _Settings, file: Path) -> Path:
    """Returns the folder that "val" starts from."""
    home = file.absolute().parent
    path = Path((settings.path or "").replace("\\", "/"))

    def having_val(roots: list[Path]) -> list[Path]:
        whole = [root for root in roots if all(os.path.exists(_place_of(v, root)) for v in settings.val)]
        return list(dict.fromkeys(root.resolve() for root in whole))

    near = having_val([path, home / path]) if settings.path else having_val([home])
    if len({_place_of(settings.val[0], root) for root in near}) > 1:
        raise BenchError(f'{file}: its "path" could be {near[0]} or {near[1]}. Write the whole path there.')
    # A set that was moved from another machine still has the path that it had there.
    found = near or (having_val([_downloads() / path, home]) if settings.path else [])
    if not found:
        places = (_place_of(part, home / path) for part in settings.val)
        missing = next(place for place in places if not os.path.exists(place))
        raise BenchError(f'{file}: its pictures are not at {missing}. Correct "path" or "val".')
    return found[0]


def _downloads() -> Path:
    """Returns the folder in which Ultralytics keeps the sets that it downloads."""
    with suppress(BenchError, KeyError, TypeError):
        return Path(read_json(user_config_path("Ultralytics") / "settings.json", "", MIB, "")["datasets_dir"])
    return Path("datasets")


def _place_of(part: str, root: Path) -> Path:
    part = part.replace("\\", "/")
    place = Path(os.path.abspath(os.path.realpath(root) / Path(part)))
    # Roboflow writes ../valid/images for a folder that is beside the file.
    return place if os.path.exists(place) else Path(os.path.abspath(root / part.removeprefix("../")))


def _pictures_in(place: Path, root: Path) -> Iterator[Path]:
    if place.is_dir():
        yield from (place / name for name in glob.iglob("**/*.*", root_dir=place, recursive=True))
        return
    for line in read_text(place, "list of pictures", _MAX_LIST_BYTES).splitlines():
        name = line.strip().replace("\\", "/")
        homes = [place.parent] if name.startswith("./") else [Path(), place.parent, root]
        home = next((home for home in homes if os.path.isfile(home / name)), place.parent)
        yield Path(os.path.abspath(home / name))


def _label_file(picture: Path) -> Path | None:
    """The labels are in labels/ in place of the last images/ or, where there is none, beside the picture."""
    for path in (picture, picture.parent.resolve() / picture.name):  # "val" may be a link to the real set
        parts = list(path.parent.parts)
        if depths := [depth for depth, part in enumerate(parts) if part.lower() == "images"]:
            parts[depths[-1]] = "Labels" if parts[depths[-1]] == "Images" else "labels"
        for folder in (Path(*parts), path.parent):
            for suffix in (".txt", ".TXT"):
                file = folder / (picture.stem + suffix)
                if os.path.isfile(file):
                    return file
    return None
