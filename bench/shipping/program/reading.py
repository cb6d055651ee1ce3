"""Turns run.py's arguments into the bytes of items."""

import json
import os
import sys
from pathlib import Path
from typing import Any, List

from bench.agent.steps.decoding import frames_of, pack_clip
from bench.agent.steps.items import Unreadable

from .settings import FRAMES


def read_item(name: Any) -> bytes:
    return Path(name).read_bytes()


def read_clip_item(folder: str) -> bytes:
    """Takes the frames in the middle of the clip."""
    kinds = (".bmp", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
    files = [file for file in sorted(Path(folder).iterdir()) if file.suffix.lower() in kinds]
    return pack_clip(frames_of([file for file in files if not file.name.startswith(".")], FRAMES))


def group_texts(texts: List[str], count: int) -> List[Any]:
    """Returns the items, each of `count` texts, or of all the texts if that is 0."""
    texts = [os.fsencode(text).decode("utf-8", "replace") for text in texts]  # whatever the locale is
    if count == 1:
        return texts
    if count and len(texts) % count:
        sys.exit(f"error: each item is {count} texts, and there are {len(texts)}. Put each text in quotes.")
    return [
        texts[start : start + (count or len(texts))] for start in range(0, len(texts), count or len(texts))
    ]


def read_text_item(item: Any) -> bytes:
    """An item is a JSON list of texts. One word that ends in .txt names a file that has the text."""
    texts = [item] if isinstance(item, str) else list(item)
    for place, text in enumerate(texts):
        if text.lower().endswith(".txt") and (len(text.split()) == 1 or os.path.isfile(text.encode())):
            try:
                texts[place] = Path(os.fsdecode(text.encode())).read_text("utf-8-sig").strip()
            except UnicodeError:
                raise Unreadable("it is not text in UTF-8") from None
    return json.dumps(texts).encode()


def warn_of_long_texts(rows: List[Any], most: int) -> None:
    if any(len(row["ids"]) >= most for row in rows):
        print(
            f"warning: a text fills all the engine's {most} tokens. Any more were cut off.", file=sys.stderr
        )
