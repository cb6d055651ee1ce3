"""Defines what a source says about its network: the task, and how data becomes its inputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bench.frontends.processors import Processor
    from bench.frontends.tokenizing import Tokenizer


@dataclass(frozen=True)
class Card:
    task: str | None = None  # a name in the table of tasks
    labels: Sequence[Sequence[str]] = ()  # the names of each class, in the order of the network's scores
    preprocessing: Mapping[str, Any] | None = None  # the fields of `Preprocessing`
    post_processor: "Processor | None" = None  # its library reads the outputs, whatever prepares the pictures
    preset: str | None = None  # the name for --preprocess, if the source says only that
    usual_preprocessing: Mapping[str, Any] | None = None  # for the steps that the user's flags leave out
    tokenizer: "Callable[[], Tokenizer] | None" = None  # loaded only when there are texts to read
    tokenizer_file: Path | None = None  # set if the user gave it
    skips_label_zero: bool = False  # whether 0 in a mask means "no class", so that the classes start at 1
    sorts_naturally: bool = False  # whether its library numbers class folders with 2 before 10, as timm does

    def over(self, other: "Card") -> "Card":
        """Returns this card, with whatever it does not say taken from `other`."""
        own = {name: value for name, value in vars(self).items() if value}
        return replace(other, **own)

    @property
    def classes(self) -> dict[str, int]:
        """Returns each class's number by its names in lower case, except for names that two classes share."""
        numbers: dict[str, set[int]] = {}
        for number, names in enumerate(self.labels):
            for name in names:
                numbers.setdefault(name.strip().lower(), set()).add(number)
        return {name: min(found) for name, found in numbers.items() if len(found) == 1}
