"""Options that are declared once, as fields of a frozen dataclass.

The command-line flag, the Python keyword and the recorded command all come from that one declaration.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Flag:
    name: str
    metavar: str | None
    help: str
    kind: type = str  # the type that the command-line text is read as
    # Converts the typed text to the option's value. It is called with the flag's name and that text.
    parse: Callable[[str, Any], Any] | None = None
    keyword: str | None = None  # the Python keyword, if it differs from the field's name


def option(default: T, name: str, metavar: str | None, help: str, **more: Any) -> T:
    """Declares a dataclass field as an option. If the default is a tuple, the flag may be repeated."""
    return field(default=default, metadata={"flag": Flag(name, metavar, help, **more)})


def declared(group: Any) -> Iterator[tuple[str, Field[Any], Flag]]:
    """Yields the Python keyword, dataclass field and flag of each option in the group."""
    for own in fields(group):
        if flag := own.metadata.get("flag"):
            yield flag.keyword or own.name, own, flag


def from_keywords(group: type[T], keywords: Mapping[str, Any], **others: Any) -> T:
    """Builds an options group from the keywords that it declares, ignoring any other keywords."""
    for keyword, own, flag in declared(group):
        if (value := keywords.get(keyword)) is not None:
            is_repeated = isinstance(own.default, tuple)
            others[own.name] = distinct(value) if is_repeated else Path(value) if flag.kind is Path else value
    return group(**others)


def distinct(one_or_many: Any) -> tuple[Any, ...]:
    if isinstance(one_or_many, Mapping):
        return tuple(f"{key}={value}" for key, value in one_or_many.items())
    is_many = isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str)
    return tuple(dict.fromkeys(one_or_many)) if is_many else (one_or_many,)


def changed(options: Any) -> dict[str, Any]:
    """Returns the options that differ from their defaults.

    Leaving out the defaults means that declaring a new option does not change existing hashes.
    """
    values = ((own, getattr(options, own.name)) for _, own, _ in declared(options))
    return {own.name: value for own, value in values if value != own.default}


def as_flags(options: Any) -> list[str]:
    """Returns the command-line arguments that reproduce these options."""
    words: list[str] = []
    values = changed(options)
    for _, own, flag in declared(options):
        if own.name not in values:
            continue
        if (value := values[own.name]) is True:
            words.append(flag.name)
        elif isinstance(value, tuple) and not flag.parse:
            words += (word for one in value for word in (flag.name, one))
        else:
            words += flag.name, ",".join(map(str, distinct(value)))
    return words


def accepting(*groups: type) -> Callable[[F], F]:
    """Replaces `**keywords` in a function's signature with the keywords that the option groups declare.

    The decorated function raises TypeError for an unknown keyword.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        added = (
            inspect.Parameter(
                keyword, inspect.Parameter.KEYWORD_ONLY, default=one.default, annotation=one.type
            )
            for group in groups
            for keyword, one, _ in declared(group)
        )
        whole = signature.replace(parameters=[*own, *added])

        @wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            whole.bind(*arguments, **keywords)
            return function(*arguments, **keywords)

        vars(checked)["__signature__"] = whole
        return checked  # type: ignore[return-value]

    return decorate
