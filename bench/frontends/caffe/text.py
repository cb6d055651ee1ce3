"""Parses protobuf text format into a tree that records line numbers.

The protobuf library's parser stops at the first field that a Caffe fork added, and does not record line
numbers. `bench` needs to list every unknown field, and to ignore any in layers that will not run.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Union

import numpy as np
from google.protobuf.text_encoding import CUnescape

MAX_NESTING = 32

_TOKEN = re.compile(
    r"""(?P<newline>\n) | [^\S\n]+ | \#[^\n]*
      | (?P<string>"(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*')
      | (?P<word>[A-Za-z0-9_.+-]+)
      | (?P<mark>\$\#\w+\#\$ | .)""",
    re.VERBOSE,
)
_CLOSERS = {"{": "}", "<": ">"}
_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Fault(Exception):
    """An error in a definition. The code that catches it adds the file and the layer to the message."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Field(NamedTuple):
    name: str
    value: Union[str, "Block"]
    line: int
    quoted: bool = False


@dataclass(frozen=True)
class Block:
    """The fields between two braces."""

    fields: tuple[Field, ...] = ()
    line: int | None = None

    def all(self, name: str) -> list[Field]:
        return [field for field in self.fields if field.name == name]

    def has(self, *names: str) -> bool:
        return any(field.name in names for field in self.fields)

    def only(self, *names: str) -> "Block":
        return Block(tuple(field for field in self.fields if field.name in names), self.line)

    def without(self, *names: str) -> "Block":
        return Block(tuple(field for field in self.fields if field.name not in names), self.line)

    def plus(self, **values: Union[str, int, "Block"]) -> "Block":
        added = (
            Field(name, value if isinstance(value, Block) else str(value), self.line or 0)
            for name, value in values.items()
        )
        return Block((*self.without(*values).fields, *added), self.line)

    def blocks(self, name: str) -> list["Block"]:
        return [_as_block(field) for field in self.all(name)]

    def block(self, name: str) -> "Block":
        field = self._single(name)
        return _as_block(field) if field else Block((), self.line)

    def texts(self, name: str) -> list[str]:
        return [_as_text(field) for field in self.all(name)]

    def text(self, name: str, default: str = "") -> str:
        field = self._single(name)
        return _as_text(field) if field else default

    def integers(self, name: str, minimum: int | None = None) -> list[int]:
        return [_as_integer(field, minimum) for field in self.all(name)]

    def integer(self, name: str, default: int | None = None, minimum: int | None = None) -> int:
        if field := self._single(name):
            return _as_integer(field, minimum)
        if default is None:
            raise Fault(f"{name} is missing. Add it.", self.line)
        return default

    def numbers(self, name: str) -> list[float]:
        return [_as_number(field) for field in self.all(name)]

    def number(self, name: str, default: float | None = None) -> float:
        if field := self._single(name):
            return _as_number(field)
        if default is None:
            raise Fault(f"{name} is missing. Add it.", self.line)
        return default

    def flag(self, name: str, default: bool) -> bool:
        field = self._single(name)
        if not field:
            return default
        if (word := _as_text(field).lower()) not in _FLAGS:
            raise Fault(f'{name} is "{field.value}". Write true or false.', field.line)
        return _FLAGS[word]

    def choice(self, name: str, choices: Sequence[str], default: str, first: int = 0) -> str:
        """Reads an enum given by name or by number. `choices` must be in numerical order, from `first`."""
        field = self._single(name)
        if not field:
            return default
        word = _as_text(field).upper()
        word = {str(number): choice for number, choice in enumerate(choices, first)}.get(word, word)
        if word not in choices:
            raise Fault(f'{name} is "{field.value}". Choose from {", ".join(choices)}.', field.line)
        return word

    def dump(self) -> str:
        return " ".join(map(_dump, self.fields))

    def dump_for_caffe(self) -> str:
        """Serialises the block for Caffe's parser, which is stricter about letter case and quotes."""
        return " ".join(map(_dump_for_caffe, self.fields))

    def _single(self, name: str) -> Field | None:
        found = self.all(name)
        if len(found) > 1:
            raise Fault(f"{name} is given more than once. Keep one.", found[1].line)
        return found[0] if found else None


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _dump(field: Field) -> str:
    if isinstance(field.value, Block):
        return f"{field.name} {{ {field.value.dump()} }}"
    return f"{field.name}: {quote(field.value) if field.quoted else field.value}"


def _dump_for_caffe(field: Field) -> str:
    if isinstance(field.value, Block):
        return f"{field.name} {{ {field.value.dump_for_caffe()} }}"
    if field.name == "type":
        return _dump(field)
    word = field.value
    is_enum = word.isidentifier() and word.lower() not in _FLAGS
    return f"{field.name}: {word.upper() if is_enum else word.lower()}"


def _as_block(field: Field) -> Block:
    if not isinstance(field.value, Block):
        raise Fault(f"{field.name} takes a block. Write {field.name} {{ ... }}.", field.line)
    return field.value


def _as_text(field: Field) -> str:
    if isinstance(field.value, Block):
        raise Fault(f"{field.name} takes a value, not a block. Write {field.name}: VALUE.", field.line)
    return field.value


def _as_integer(field: Field, minimum: int | None) -> int:
    word = _as_text(field)
    try:
        # Protobuf reads a leading zero as octal.
        value = int(word, 8 if re.fullmatch(r"-?0\d+", word) else 0)
    except ValueError:
        raise Fault(f'{field.name} is "{word[:40]}". Write a whole number.', field.line) from None
    if abs(value) >= 2**63:
        raise Fault(f"{field.name} is too large for Caffe to read. Correct it.", field.line)
    if minimum is not None and value < minimum:
        raise Fault(f"{field.name} is {value}, but must be at least {minimum}.", field.line)
    return value


def _as_number(field: Field) -> float:
    word = _as_text(field)
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(re.sub(r"(?<=[\d.])[fF]$", "", word)))
    except ValueError:
        raise Fault(f'{field.name} is "{word[:40]}". Write a number.', field.line) from None


class _Token(NamedTuple):
    kind: str
    text: str
    line: int


def _tokens(text: str) -> Iterator[_Token]:
    line = 1
    for found in _TOKEN.finditer(text):
        if found.lastgroup == "newline":
            line += 1
        elif found.lastgroup:
            yield _Token(found.lastgroup, found[0], line)
    while True:
        yield _Token("end", "", line)


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = _tokens(text)
        self._next = next(self._tokens)

    def block(self, closer: str, line: int, depth: int) -> Block:
        if depth > MAX_NESTING:
            raise Fault(f"blocks are nested past the limit of {MAX_NESTING}. Check the braces.", line)
        fields: list[Field] = []
        while not self._skip(closer):
            if self._next.kind == "end":
                raise Fault("the block that opens here is never closed. Is the file cut short?", line)
            fields += self._fields(depth)
            self._skip(",", ";")
        return Block(tuple(fields), line)

    def _fields(self, depth: int) -> list[Field]:
        name = self._take()
        if name.kind != "word" or not name.text.isidentifier():
            raise _unexpected(name, "a field name")
        if not self._skip(":") and self._next.text not in ("{", "<", "["):
            raise Fault(
                f'expected ":" or "{{" after "{name.text[:40]}". If this line is a remark, start it with #.',
                name.line,
            )
        if not self._skip("["):
            return [self._value(name, depth)]
        listed = []
        while not self._skip("]"):
            listed.append(self._value(name, depth))
            self._skip(",")
        return listed

    def _value(self, name: _Token, depth: int) -> Field:
        token = self._take()
        if token.text in _CLOSERS:
            return Field(name.text.lower(), self.block(_CLOSERS[token.text], name.line, depth + 1), name.line)
        if token.kind == "word":
            return Field(name.text.lower(), token.text, name.line)
        if token.kind != "string":
            raise _unexpected(token, f"a value for {name.text}")
        pieces = [token.text[1:-1]]
        while self._next.kind == "string":
            pieces.append(self._take().text[1:-1])
        return Field(name.text.lower(), _unescape("".join(pieces)), name.line, quoted=True)

    def _take(self) -> _Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _skip(self, *marks: str) -> bool:
        if found := self._next.text in marks:
            self._take()
        return found


def _unescape(text: str) -> str:
    try:
        return CUnescape(text).decode(errors="replace") if "\\" in text else text
    except UnicodeError:
        return text  # a Windows path in a data layer, whose backslashes are not escapes


def _unexpected(token: _Token, wanted: str) -> Fault:
    if token.text.startswith("$#"):
        remedy = "Replace it with one, or give one under [parameters] in a package."
        return Fault(f"the CK placeholder {token.text} has no value. {remedy}", token.line)
    found = quote(token.text[:40]) if token.text else "the end of the file"
    return Fault(f"expected {wanted}, but found {found}. Check the quotes and braces here.", token.line)


def parse(text: str) -> Block:
    return _Parser(text).block(closer="", line=1, depth=0)
