"""Declares each option once, as a field of a pydantic class.

Its flag, its Python keyword, its key in a study file, its check and its place in a recorded command all come
from that declaration.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import wraps
from typing import Annotated, Any, ClassVar, Self, TypeVar, cast

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from bench.core.errors import BenchError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Keywords = dict[str, Any]
_LONGEST_SHOWN = 80


@dataclass(frozen=True)
class Option:
    flag: str
    metavar: str | None
    help: str
    default: Any = None  # a tuple, if the flag may be repeated
    kind: type = str  # bool for a switch, and Path for a file or folder
    give: str = ""  # what an error asks for in place of a bad value
    keyword: str = ""  # by default, the field's name

    def checked(self, value: Any, validate: Callable[[Any], T]) -> T:
        """Returns the validated value, or says in plain words what the option takes."""
        try:
            if self.kind is bool or not isinstance(value, bool):  # pydantic would take True for 1
                return validate(value)
        except ValidationError as error:
            value = error.errors()[0]["input"]
        except TypeError:  # such as a list inside a list
            pass
        shown = str(value)[:_LONGEST_SHOWN]
        if isinstance(value, str) and not re.fullmatch(r"-?[\d.]+|nan|inf", value):
            shown = f'"{shown}"'
        raise BenchError(f"{self.flag} is {shown}. Give {self.give or self.metavar or 'true or false'}.")


class BadValue(BenchError):
    def __init__(self, message: str, keyword: str) -> None:
        super().__init__(message)
        self.keyword = keyword


def option(
    default: T,
    flag: str,
    metavar: str | None,
    help: str,
    *,
    kind: type = str,
    give: str = "",
    keyword: str = "",
    **limits: Any,
) -> T:
    """Declares a field as an option. `limits` are pydantic's, such as `ge=1`."""
    field = Field(default, **limits)
    field.metadata.append(Option(flag, metavar, help, default, kind, give, keyword))
    return cast(T, field)


def distinct(one_or_many: Any) -> tuple[Any, ...]:
    """Returns one value or several as a tuple with no repeats. A mapping gives KEY=VALUE texts."""
    if isinstance(one_or_many, Mapping):
        return tuple(f"{key}={_joined(value)}".removeprefix("=") for key, value in one_or_many.items())
    return tuple(dict.fromkeys(_several(one_or_many)))


def _several(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _joined(value: Any) -> str:
    return ",".join(map(str, _several(value)))


def _split(one_or_many: Any) -> list[Any]:
    values = []
    for value in _several(one_or_many):
        is_text = isinstance(value, str)
        values += re.split(r"\s*[,;]\s*|(?<=\d)\s+(?=\d)", value.strip(" ,")) if is_text else [value]
    return values


def with_unit(*units: str) -> BeforeValidator:
    """Lets a number be typed with its unit, as in 30fps."""
    ending = re.compile(rf"\s*({'|'.join(units)})\s*$", re.IGNORECASE)
    return BeforeValidator(lambda value: ending.sub("", value) if isinstance(value, str) else value)


def require_choice(noun: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise BenchError(f'There is no {noun} "{value}". Choose from {", ".join(choices)}.')


def one_of(noun: str, choices: Iterable[str]) -> AfterValidator:
    """Lets a choice be typed in any letter case, and with or without its hyphens, as in SingleStream."""

    def chosen(text: str) -> str:
        spellings = {choice.replace("-", ""): choice for choice in choices}
        choice = spellings.get(re.sub(r"[-_ ]", "", text.lower()), text)
        require_choice(noun, choice, choices)
        return choice

    return AfterValidator(chosen)


_COMMAS = BeforeValidator(_split)
Texts = Annotated[tuple[str, ...], BeforeValidator(distinct)]
Listed = Annotated[tuple[T, ...], _COMMAS, AfterValidator(distinct)]  # may be typed as one text, as in 1,8
SORTED = AfterValidator(lambda values: tuple(sorted(values)))


class Options:
    """The base of a pydantic class whose fields are options, or other classes of options."""

    __pydantic_fields__: ClassVar[dict[str, FieldInfo]]

    @classmethod
    def declared(cls, *only: str, without: Iterable[str] = ()) -> dict[str, Option]:
        """Returns the options by keyword, with those of the classes that it holds."""
        found = {own.keyword: own for own in cls._own().values()}
        for group in cls._groups().values():
            found |= group.declared()
        return {keyword: found[keyword] for keyword in only or found if keyword not in without}

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Takes its own keywords and ignores the others. A value of None counts as not given."""
        values = {name: keywords.get(own.keyword) for name, own in cls._own().items()}
        values |= {name: group.of(keywords) for name, group in cls._groups().items()}
        return cls(**{name: value for name, value in values.items() if value is not None})

    @property
    def changed(self) -> dict[str, Any]:
        """Its own fields that differ from their defaults. So a new option changes no existing hash."""
        values = {name: getattr(self, name) for name in self._own()}
        return {name: values[name] for name, own in self._own().items() if values[name] != own.default}

    @property
    def keywords(self) -> Keywords:
        """The keywords from which `of` gives these options again."""
        found = {self._own()[name].keyword: value for name, value in self.changed.items()}
        for name in self._groups():
            found |= getattr(self, name).keywords
        return found

    @property
    def flags(self) -> list[str]:
        """The command-line arguments that give its own options again."""
        words: list[str] = []
        for name, value in self.changed.items():
            flag = self._own()[name].flag
            if value is True:
                words.append(flag)
            elif isinstance(value, Mapping):
                words += (f"--{key}={_joined(own)}" for key, own in value.items())
            elif _COMMAS in self.__pydantic_fields__[name].metadata:
                words += flag, _joined(value)
            else:
                words += (word for own in _several(value) for word in (flag, str(own)))
        return words

    @field_validator("*", mode="wrap")
    @classmethod
    def _in_plain_words(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        if not (own := cls._own().get(info.field_name or "")):
            return validate(value)
        try:
            return own.checked(value, validate)
        except BenchError as error:
            raise BadValue(str(error), own.keyword) from None

    @classmethod
    def _own(cls) -> dict[str, Option]:
        return {
            name: replace(mark, keyword=mark.keyword or name)
            for name, field in cls.__pydantic_fields__.items()
            for mark in field.metadata
            if isinstance(mark, Option)
        }

    @classmethod
    def _groups(cls) -> "dict[str, type[Options]]":
        fields = cls.__pydantic_fields__.items()
        return {name: type(field.default) for name, field in fields if isinstance(field.default, Options)}


def accepting(*groups: Mapping[str, Option]) -> Callable[[F], F]:
    """Puts these options in place of a function's `**keywords`, so that any other raises TypeError."""

    def decorate(function: F) -> F:
        *own, _ = inspect.signature(function).parameters.values()
        parameters = {parameter.name: parameter for parameter in own}
        for keyword, declared in (item for group in groups for item in group.items()):
            added = inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=declared.default)
            parameters.setdefault(keyword, added)
        signature = inspect.signature(function).replace(parameters=list(parameters.values()))

        @wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            signature.bind(*arguments, **keywords)
            return function(*arguments, **keywords)

        vars(checked)["__signature__"] = signature
        return checked  # type: ignore[return-value]

    return decorate
