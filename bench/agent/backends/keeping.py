"""Keeps built engines in the device's cache, each with the hash that a result records."""

import hashlib
from typing import Any, Optional, Tuple

from ..cache import Cache
from ..wire import Fields


def keep_engine(cache: Cache, name: str, content: Any, facts: Fields, label: str) -> Fields:
    """Stores an engine. Returns `facts` with its hash, and with a warning if it could not be stored."""
    digest = hashlib.sha256(content)
    facts = dict(facts, sha256=digest.hexdigest())
    return dict(facts, warning=cache.put(name, content, dict(facts, label=label), digest.digest()))


def kept_engine(cache: Cache, name: str) -> Tuple[Optional[bytes], Fields]:
    """Returns a stored engine, or None if it is missing or damaged, and the facts stored with it."""
    (content, sha256), notes = cache.get_with_hash(name), cache.notes(name)
    # The hash in the notes reveals whether another engine has been copied over this file.
    return content if notes.get("sha256", sha256) == sha256 else None, dict(notes, sha256=sha256)
