"""The stages of a cell that other code acts on. Any other text may be announced as a stage too."""

from enum import StrEnum


class Stage(StrEnum):
    WAITING = "waiting for another run on this GPU"
    BUILDING = "building"
    CHECKING = "checking"
