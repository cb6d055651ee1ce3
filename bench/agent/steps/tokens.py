"""Steps that turn texts into rows of tokens, and pool such rows. An item is a JSON list of its texts."""

import json
from typing import Any, Callable, Dict, List, Optional, Sequence

import numpy as np

from .items import Array, Unreadable

TokenRow = Dict[str, Any]  # its "ids" and their "types"


def load_tokenizer(
    content: bytes, length: Optional[int] = None, cuts: str = "right", splits_marks: bool = False
) -> Any:
    """Reads a tokenizer.json. Given a `length`, it cuts the longer text of a pair first."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(content.decode())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if length:
        tokenizer.enable_truncation(length, direction=cuts)
    if splits_marks:
        tokenizer.encode_special_tokens = True
    return tokenizer


def read_texts(content: bytes, least: int = 1, most: Optional[int] = 2) -> List[str]:
    try:
        texts = json.loads(content.decode("utf-8-sig"))
        "".join(texts).encode()
    except (TypeError, ValueError):
        raise Unreadable("it is not text in UTF-8") from None
    if not isinstance(texts, list) or not least <= len(texts) <= (most or len(texts)):
        wanted = str(least) if least == most else f"{least} or {most or 'more'}"
        raise Unreadable(f"the net takes {wanted} text{'' if most == 1 else 's'} at a time")
    return texts


def tokenize(
    items: List[List[str]], tokenizer: Any, prompt: str = "", has_types: bool = True
) -> List[TokenRow]:
    """Returns a row for each text or pair. A model that is given no token types takes them to be 0."""
    inputs = [(prompt + own[0], own[1]) if any(own[1:]) else prompt + own[0] for own in items]
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)  # it works out no offsets
    return [{"ids": found.ids, "types": found.type_ids if has_types else 0} for found in encode(inputs)]


def tokenize_passages(texts: List[str], tokenizer: Any, prompt: str, has_types: bool) -> List[TokenRow]:
    """Returns a row for each text after the first, which is their query."""
    return tokenize([[texts[0], passage] for passage in texts[1:]], tokenizer, prompt, has_types)


def tokenize_windows(
    texts: List[str],
    note: Dict[str, Any],
    tokenizer: Any,
    length: int,
    overlap: int,
    has_types: bool,
    cuts: str,
    is_reversed: bool,
) -> List[TokenRow]:
    """Returns as many rows as the last text needs. Each also has the whole of any first text.

    A model that pads on the left has the long text first, which `is_reversed` says.
    """
    if not all(text.strip() for text in texts):
        raise Unreadable("it has no text")
    room = length - tokenizer.num_special_tokens_to_add(len(texts) > 1)
    if len(texts) > 1:
        tokenizer.no_truncation()
        room -= len(tokenizer.encode(texts[0], add_special_tokens=False))
    if room < len(texts):
        raise Unreadable(f"its question leaves no room in {length} tokens")
    long_part, rows = 0 if is_reversed else len(texts) - 1, []
    strategy = "only_second" if long_part else "only_first"
    tokenizer.enable_truncation(length, stride=min(overlap, room // 2), strategy=strategy, direction=cuts)
    first = tokenizer.encode(*(texts[::-1] if is_reversed else texts))
    for found in [first, *first.overflowing]:
        is_own = np.array([number == long_part for number in found.sequence_ids], bool)
        spans = np.where(is_own[:, None], np.array(found.offsets, np.int64).reshape(-1, 2), -1)
        types = found.type_ids if has_types else 0
        rows.append({"ids": found.ids, "types": types, "spans": spans, "words": found.word_ids})
    note["text"], note["windows"] = texts[-1], rows[::-1] if cuts == "left" else rows
    return list(note["windows"])


def token_places(count: int, length: int, is_left: bool) -> slice:
    """Returns where `count` tokens are in a padded row."""
    return slice(length - count, length) if is_left else slice(0, count)


def pad_tokens(
    rows: Sequence[TokenRow],
    inputs: Dict[str, Sequence[str]],
    least: int,
    padding: int,
    is_left: bool,
    first_position: int,
) -> Dict[str, Array]:
    """Pads the rows to the longest, and to at least `least`. `inputs` has each input's part and type."""
    length = max(least, max(len(row["ids"]) for row in rows))
    padded = {}
    for name, (part, dtype) in inputs.items():
        padded[name] = values = np.full((len(rows), length), padding if part == "ids" else 0, dtype)
        for number, row in enumerate(rows):
            count = len(row["ids"])
            own = (
                np.arange(first_position, first_position + count) if part == "positions" else row.get(part, 1)
            )
            values[number, token_places(count, length, is_left)] = own
    return padded


def note_mask(inputs: Dict[str, Array], notes: List[Dict[str, Any]], name: str) -> Dict[str, Array]:
    for note, row in zip(notes, inputs[name]):
        note["mask"] = row != 0
    return inputs


def pad_token_passes(passes: List[List[TokenRow]], **settings: Any) -> List[Dict[str, Array]]:
    return [pad_tokens(rows, **settings) for rows in passes]


def pool_tokens(
    outputs: Dict[str, Array], note: Dict[str, Any], output: str, modes: Sequence[str]
) -> Dict[str, Array]:
    """Makes one vector of those of the tokens. The modes are those of sentence-transformers, joined."""
    vectors = outputs[output][note.get("mask", slice(None))].astype(np.float32)
    weights = np.arange(1, len(vectors) + 1, dtype=np.float32)
    poolings: Dict[str, Callable[[], Array]] = {
        "cls": lambda: vectors[0],
        "lasttoken": lambda: vectors[-1],
        "max": lambda: vectors.max(axis=0),
        "mean": lambda: vectors.mean(axis=0),
        "mean_sqrt_len_tokens": lambda: vectors.sum(axis=0) / len(vectors) ** 0.5,
        "weightedmean": lambda: weights.dot(vectors) / weights.sum(),
    }
    return {"embedding": np.concatenate([poolings[mode]() for mode in modes])}
