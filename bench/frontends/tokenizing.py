"""Turns texts into a network's inputs, with a tokenizer of the `tokenizers` library."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bench.core.errors import BenchError
from bench.core.extras import require_extra
from bench.core.files import MIB, read_text
from bench.core.graph import Array

_PADDING_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>")


@dataclass(frozen=True)
class Encoded:
    ids: Array
    mask: Array
    types: Array
    full_length: int  # how many tokens the text had before it was cut


@dataclass(frozen=True)
class Tokenizer:
    definition: str  # the content of tokenizer.json
    padding: int | None = None  # the padding token
    pads_on_the_left: bool = False
    lowers_case: bool = False

    @property
    def files(self) -> dict[str, str]:
        """The files that a program needs in order to tokenize as we did, by name."""
        return {"tokenizer.json": self.definition}

    @classmethod
    def read(cls, path: Path) -> Self:
        tokenizer = cls(read_text(path, "tokenizer", 256 * MIB))
        require_extra("tasks", "Reading texts", "tokenizers")
        try:
            Encoder(tokenizer, 1)
        except Exception as error:  # the library raises no narrower type
            raise BenchError(f"{path}: not a tokenizer ({error}). Give the net's tokenizer.json.") from None
        return tokenizer


class Encoder:
    """Encodes texts, padded or cut to one length."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        import tokenizers

        self._whole: Any = tokenizers.Tokenizer.from_str(tokenizer.definition)
        self._cut: Any = tokenizers.Tokenizer.from_str(tokenizer.definition)
        stored = self._whole.padding or {}
        known = (tokenizer.padding, stored.get("pad_id"), *map(self._whole.token_to_id, _PADDING_TOKENS), 0)
        side = "left" if tokenizer.pads_on_the_left else stored.get("direction", "right")
        self._whole.no_padding()
        self._whole.no_truncation()
        self._cut.enable_truncation(length)
        padding = next(one for one in known if one is not None)
        self._cut.enable_padding(direction=side, pad_id=padding, length=length)
        self._lowers_case = tokenizer.lowers_case
        self.shortest: int = self._whole.num_special_tokens_to_add(True) + 1

    def encode(self, *texts: str) -> Encoded:
        parts = [text.lower() if self._lowers_case else text for text in texts]
        found = self._cut.encode(*parts)
        is_full = all(found.attention_mask)
        length = len(self._whole.encode(*parts)) if is_full else sum(found.attention_mask)
        return Encoded(np.array(found.ids), np.array(found.attention_mask), np.array(found.type_ids), length)
