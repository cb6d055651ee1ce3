"""Adds shared groups of flags to a command, and passes their values to it as keyword arguments."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeVar

import typer

from bench.core.declaring import declared

T = TypeVar("T")
Keywords = dict[str, Any]
# A function whose parameters are flags, and which converts their values to keyword arguments.
Group = Callable[..., Keywords]
Command = Callable[..., None]


def taking(*groups: Group) -> Callable[[Command], Command]:
    """Returns a decorator that adds the groups' flags to a command, which must end in `**keywords`."""

    def decorate(command: Command) -> Command:
        *own, _ = inspect.signature(command).parameters.values()
        by_group = {group: inspect.signature(group).parameters for group in groups}
        added = [parameter for parameters in by_group.values() for parameter in parameters.values()]

        @wraps(command)
        def expanded(**values: Any) -> None:
            keywords: Keywords = {}
            for group, names in by_group.items():
                keywords |= group(**{name: values.pop(name) for name in names})
            command(**values, **keywords)

        return _with_parameters(expanded, [*own[:1], *added, *own[1:]])

    return decorate


def flags_of(options: type, *only: str) -> Group:
    """Makes a group of flags from a class of declared options. `only` limits it to the named keywords."""
    chosen = {keyword: (own, flag) for keyword, own, flag in declared(options) if keyword in only or not only}

    def group(**values: Any) -> Keywords:
        given = (
            (keyword, chosen[keyword][1], value) for keyword, value in values.items() if value is not None
        )
        return {
            keyword: flag.parse(flag.name, value) if flag.parse else value for keyword, flag, value in given
        }

    parameters = []
    for keyword, (own, flag) in chosen.items():
        is_repeated = isinstance(own.default, tuple)
        kind: Any = list[str] | None if is_repeated else flag.kind | None
        annotation = Annotated[kind, typer.Option(flag.name, metavar=flag.metavar, help=flag.help)]
        default = None if is_repeated else own.default
        parameters.append(
            inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return _with_parameters(group, parameters)


def _with_parameters(function: Callable[..., T], parameters: list[inspect.Parameter]) -> Callable[..., T]:
    """Sets the function's signature and annotations, from which Typer reads its flags."""
    vars(function)["__signature__"] = inspect.Signature(
        [one.replace(kind=one.KEYWORD_ONLY) for one in parameters]
    )
    function.__annotations__ = {one.name: one.annotation for one in parameters}
    return function
