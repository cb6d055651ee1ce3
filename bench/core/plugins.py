"""Registries of backends, frontends and tasks, which installed packages can extend through entry points."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar

from bench.core.errors import BenchError, did_you_mean

T = TypeVar("T")


@cache
def _installed(group: str, search_path: tuple[str, ...]) -> dict[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group=group)}


@dataclass(frozen=True)
class Table(Generic[T]):
    noun: str  # names the entry-point group: "task" means "bench.tasks"
    base: type[T]
    built_in: Mapping[str, type[T]]  # a plugin cannot take one of these names

    @property
    def names(self) -> list[str]:
        return [*self.built_in, *self._plugins]

    def find(self, name: str) -> type[T]:
        name = name.lower()
        if name in self.built_in:
            return self.built_in[name]
        if name not in self._plugins:
            raise BenchError(
                f'There is no {self.noun} "{name}".{did_you_mean(name, self.names)} '
                f"Choose from {', '.join(self.names)}, or install the package that adds it."
            )
        point = self._plugins[name]
        place = f'The {self.noun} "{name}" ({point.value})'
        remedy = f"Repair or uninstall {point.dist.name if point.dist else 'its package'}."
        try:
            found = point.load()
        except Exception as error:  # a plugin is a program, and may raise anything
            raise BenchError(f"{place} cannot be loaded: {type(error).__name__}: {error}. {remedy}") from None
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise BenchError(f"{place} is not a subclass of {self.base.__name__}. {remedy}")
        return found

    def items(self) -> Iterator[tuple[str, type[T]]]:
        """Yields each name and class, with plugins before built-in classes.

        A broken plugin is skipped with a warning, so that it does not stop unrelated work.
        """
        for name in sorted(self._plugins):
            try:
                yield name, self.find(name)
            except BenchError as error:
                warnings.warn(str(error), stacklevel=1)
        yield from self.built_in.items()

    @property
    def _plugins(self) -> dict[str, EntryPoint]:
        installed = _installed(f"bench.{self.noun}s", tuple(sys.path))
        return {name: point for name, point in installed.items() if name not in self.built_in}
