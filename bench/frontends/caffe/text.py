"""Parses protobuf text format into a tree that records line numbers.

The protobuf library's parser stops at the first field that a Caffe fork added, and does not record line
numbers. `bench` needs to list every unknown field, and to ignore any in layers that will not run.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


class NetError(Exception):
    """An error in a definition. The code that catches it adds the file and the layer to the message."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Field(NamedTuple):
    name: str
    value: "str | Block"
    line: int
    quoted: bool = False

    def error(self, problem: str) -> NetError:
        return NetError(f"{self.name} {problem}", self.line)

    def block(self) -> "Block":
        if not isinstance(self.value, Block):
            raise self.error(f"takes a block. Write {self.name} {{ ... }}.")
        return self.value

    def text(self) -> str:
        if isinstance(self.value, Block):
            raise self.error(f"takes a value, not a block. Write {self.name}: VALUE.")
        return self.value

    def integer(self, minimum: int | None) -> int:
        word = self.text()
        try:
            # Protobuf reads a leading zero as octal.
            value = int(word, 8 if re.fullmatch(r"-?0\d+", word) else 0)
        except ValueError:
            raise self.error(f'is "{word[:40]}". Write a whole number.') from None
        if abs(value) >= 2**63:
            raise self.error("is too large for Caffe to read. Correct it.")
        if minimum is not None and value < minimum:
            raise self.error(f"is {value}, but must be at least {minimum}.")
        return value

    def number(self) -> float:
        word = self.text()
        try:
            with np.errstate(over="ignore"):
                return float(np.float32(re.sub(r"(?<=[\d.])[fF]$", "", word)))
        except ValueError:
            raise self.error(f'is "{word[:40]}". Write a number.') from None

    def dump(self, for_caffe: bool) -> str:
        if isinstance(self.value, Block):
            return f"{self.name} {{ {self.value.dump(for_caffe)} }}"
        if for_caffe and self.name != "type":
            is_enum = self.value.isidentifier() and self.value.lower() not in _FLAGS
            return f"{self.name}: {self.value.upper() if is_enum else self.value.lower()}"
        return f"{self.name}: {quote(self.value) if self.quoted else self.value}"


@dataclass(frozen=True)
class Block:
    """The fields between two braces."""

    fields: tuple[Field, ...] = ()
    line: int | None = None

    def error(self, message: str) -> NetError:
        return NetError(message, self.line)

    def all(self, name: str) -> list[Field]:
        return [field for field in self.fields if field.name == name]

    def has(self, *names: str) -> bool:
        return any(field.name in names for field in self.fields)

    def only(self, *names: str) -> "Block":
        return Block(tuple(field for field in self.fields if field.name in names), self.line)

    def without(self, *names: str) -> "Block":
        return Block(tuple(field for field in self.fields if field.name not in names), self.line)

    def plus(self, **values: "str | int | Block") -> "Block":
        added = (
            Field(name, value if isinstance(value, Block) else str(value), self.line or 0)
            for name, value in values.items()
        )
        return Block((*self.without(*values).fields, *added), self.line)

    def blocks(self, name: str) -> list["Block"]:
        return [field.block() for field in self.all(name)]

    def block(self, name: str) -> "Block":
        return self._single(name).block() if self.has(name) else Block((), self.line)

    def texts(self, name: str) -> list[str]:
        return [field.text() for field in self.all(name)]

    def text(self, name: str, default: str = "") -> str:
        return self._single(name).text() if self.has(name) else default

    def integers(self, name: str, minimum: int | None = None) -> list[int]:
        return [field.integer(minimum) for field in self.all(name)]

    def integer(self, name: str, default: int | None = None, minimum: int | None = None) -> int:
        if default is None or self.has(name):
            return self._single(name).integer(minimum)
        return default

    def numbers(self, name: str) -> list[float]:
        return [field.number() for field in self.all(name)]

    def number(self, name: str, default: float | None = None) -> float:
        if default is None or self.has(name):
            return self._single(name).number()
        return default

    def flag(self, name: str, default: bool) -> bool:
        if not self.has(name):
            return default
        field = self._single(name)
        word = field.text().lower()
        if word not in _FLAGS:
            raise field.error(f'is "{field.value}". Write true or false.')
        return _FLAGS[word]

    def choice(self, name: str, choices: Sequence[str], default: str, first: int = 0) -> str:
        """Reads an enum given by name or by number. `choices` must be in numerical order, from `first`."""
        if not self.has(name):
            return default
        field = self._single(name)
        word = field.text().upper()
        word = {str(number): choice for number, choice in enumerate(choices, first)}.get(word, word)
        if word not in choices:
            raise field.error(f'is "{field.value}". Choose from {", ".join(choices)}.')
        return word

    def dump(self, for_caffe: bool = False) -> str:
        """Serialises the block. Caffe's parser is stricter than ours about letter case and quotes."""
        return " ".join(field.dump(for_caffe) for field in self.fields)

    def _single(self, name: str) -> Field:
        found = self.all(name)
        if not found:
            raise self.error(f"{name} is missing. Add it.")
        if len(found) > 1:
            raise found[1].error("is given more than once. Keep one.")
        return found[0]


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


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
            raise NetError(f"blocks are nested past the limit of {MAX_NESTING}. Check the braces.", line)
        fields: list[Field] = []
        while not self._skip(closer):
            if self._next.kind == "end":
                raise NetError("the block that opens here is never closed. Is the file cut short?", line)
            fields += self._fields(depth)
            self._skip(",", ";")
        return Block(tuple(fields), line)

    def _fields(self, depth: int) -> list[Field]:
        name = self._take()
        if name.kind != "word" or not name.text.isidentifier():
            raise _unexpected(name, "a field name")
        if not self._skip(":") and self._next.text not in ("{", "<", "["):
            raise NetError(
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


def _unexpected(token: _Token, wanted: str) -> NetError:
    if token.text.startswith("$#"):
        remedy = "Replace it with one, or give one under [parameters] in a package."
        return NetError(f"the CK placeholder {token.text} has no value. {remedy}", token.line)
    found = quote(token.text[:40]) if token.text else "the end of the file"
    return NetError(f"expected {wanted}, but found {found}. Check the quotes and braces here.", token.line)


def parse(text: str) -> Block:
    return _Parser(text).block(closer="", line=1, depth=0)
