"""Reads a detection set in COCO's JSON format, or one in YOLO's format as if it were that."""

import hashlib
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from PIL import ExifTags, Image
from pydantic import Field

from bench.core.errors import BenchError
from bench.core.files import MIB, read_json
from bench.core.validation import validate
from bench.data import yolo
from bench.data.items import Item, Unreadable, children
from bench.data.pictures import Size
from bench.data.scenes import WholePictures
from bench.data.sets import WorkloadLike

MAX_BYTES = 512 * MIB
_REMEDY = 'Give a COCO file, which has "images", "annotations" and "categories", or YOLO\'s data.yaml.'
Id = int | str
Length = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Position = Annotated[float, Field(allow_inf_nan=False)]


@dataclass(frozen=True)
class Picture:
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None

    @property
    def name(self) -> str:
        return self.file_name.replace("\\", "/")


@dataclass(frozen=True)
class YoloPicture(Picture):
    """A picture of a YOLO set, in which a fault leaves out only that picture."""

    problem: str | None = None  # why it cannot be scored


@dataclass(frozen=True)
class Box:
    image_id: Id
    category_id: int
    bbox: tuple[Position, Position, Length, Length]  # left, top, width and height
    iscrowd: int = 0


@dataclass(frozen=True)
class Category:
    id: int
    name: str = ""
    supercategory: Any = None


@dataclass(frozen=True)
class Coco:
    images: Annotated[list[Picture], Field(min_length=1)]
    annotations: list[Box]
    categories: Annotated[list[Category], Field(min_length=1)]


def find_annotations(path: Path) -> Path | None:
    """Returns the COCO file or the data.yaml that a path names or, for a folder, holds."""
    if not path.is_dir():
        return path if path.suffix.lower() in (".json", *yolo.SUFFIXES) else None
    folders = [path, *(folder for folder in children(path) if folder.name.lower() == "annotations")]
    files = [file for folder in folders if folder.is_dir() for file in children(folder)]
    found = [file for file in files if file.suffix.lower() == ".json"]
    settings = None if any(map(_has_annotations, found)) else yolo.find_yaml(path)
    if settings:
        return settings
    for word in ("instances", "val"):
        found = [file for file in found if word in file.name.lower()] or found
    if len(found) > 1:
        raise BenchError(
            f"{path}: {found[0].name} and {found[1].name} could each be the boxes. Give one of them."
        )
    return found[0] if found else None


def _has_annotations(file: Path) -> bool:
    """Tells a COCO file from the notes that labelling tools write beside YOLO's labels."""
    with (
        suppress(OSError, ValueError),
        file.open("rb") as content,
        mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        return text.find(b'"annotations"') >= 0
    return False


def read_coco(path: Path) -> tuple[Coco, Path]:
    """Returns the annotations, and the folder that the pictures' names start from."""
    if not (file := find_annotations(path)):
        raise BenchError(f"{path}: no file of boxes was found. {_REMEDY}")
    if file.suffix.lower() in yolo.SUFFIXES:
        return _as_coco(yolo.read_yolo(file))
    coco = validate(Coco, read_json(file, "COCO file", MAX_BYTES, _REMEDY), str(file), _REMEDY)
    pictures, categories = ({one.id for one in part} for part in (coco.images, coco.categories))
    if len(pictures) < len(coco.images):
        raise BenchError(f'{file}: two of its "images" have one id. Give each its own.')
    for index, box in enumerate(coco.annotations):
        for key, known in (("image_id", pictures), ("category_id", categories)):
            if (value := getattr(box, key)) not in known:
                raise BenchError(
                    f"{file}: annotation {index} has the {key} {value!r}, which is not listed. List it."
                )
    split = file.stem.rpartition("_")[2]  # instances_val2017.json goes with val2017/
    homes = (file.parent, file.absolute().parent.parent)
    folders = [home / part for home in homes for part in ("", "images", split, f"images/{split}", "data")]
    names = [picture.name for picture in coco.images[:50]]
    return coco, max(folders, key=lambda folder: sum((folder / name).is_file() for name in names))


def _as_coco(labelled: yolo.YoloSet) -> tuple[Coco, Path]:
    folder = Path(os.path.commonpath([path.parent for path in labelled.pictures]))
    pictures: list[YoloPicture] = []
    boxes: list[Box] = []
    for number, path in enumerate(labelled.pictures):
        name = path.relative_to(folder).as_posix()
        try:
            (width, height), rows = _size_of(path), labelled.rows_of(path)
        except Unreadable as error:
            pictures.append(YoloPicture(number, name, problem=str(error)))
            continue
        pictures.append(YoloPicture(number, name, width, height))
        boxes += (
            Box(number, kind, (left * width, top * height, across * width, down * height))
            for kind, left, top, across, down in rows
        )
    if all(picture.problem for picture in pictures):
        raise BenchError(f"{labelled.pictures[0]}: {pictures[0].problem}. No picture of the set can be used.")
    return Coco(list(pictures), boxes, [Category(*pair) for pair in enumerate(labelled.names)]), folder


def _size_of(path: Path) -> Size:
    """Returns the size that a picture has once it is upright."""
    try:
        with Image.open(path) as picture:
            size, orientation = picture.size, picture.getexif().get(ExifTags.Base.Orientation)
    except Exception as error:  # each decoder raises different exception types
        raise Unreadable(getattr(error, "strerror", None) or "not a picture") from None
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


class DetectionSet(WholePictures):
    def __init__(self, path: Path, workload: WorkloadLike) -> None:
        self.coco, folder = read_coco(path)
        self.boxes: list[list[Box]] = [[] for _ in self.coco.images]  # the true boxes of each item
        places = {picture.id: place for place, picture in enumerate(self.coco.images)}
        for box in self.coco.annotations:
            self.boxes[places[box.image_id]].append(box)
        problems = {one.id: one.problem for one in self.coco.images if isinstance(one, YoloPicture)}
        items = [Item(one.name, problem=problems.get(one.id)) for one in self.coco.images]
        # YOLO's boxes are for the picture as EXIF turns it.
        self.is_upright = any(isinstance(one, YoloPicture) for one in self.coco.images)
        super().__init__(path, workload, folder, items)
        self.require_a_readable_item()

    def picture_of(self, place: int) -> Image.Image:
        picture, listed = super().picture_of(place), self.coco.images[place]
        width, height = picture.size
        if (listed.width or width, listed.height or height) != picture.size:
            raise Unreadable(f"it is {width}×{height}, but its boxes are for {listed.width}×{listed.height}")
        return picture

    def truth_of(self, place: int) -> str:
        boxes = sorted((box.category_id, box.bbox, box.iscrowd) for box in self.boxes[place])
        return hashlib.sha256(repr(boxes).encode()).hexdigest()[:16]
