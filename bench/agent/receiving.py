"""Receives a graph into the cache, and copies from the graphs already there any weights that it shares."""

import hashlib
from contextlib import ExitStack, suppress
from typing import IO, Any, Dict, Iterator, List, Sequence, Tuple, Union

from .cache import Cache, is_sent

_MAX_LENDERS = 32
_READ_BYTES = 2**20
Place = Tuple[IO[bytes], int, int]  # a file, an offset and a size


class Receiver:
    def __init__(self, cache: Cache, name: str, size: int, label: str, keep: str = "") -> None:
        """`keep` names a cached file that must not be deleted to make room."""
        self._cache, self._name, self._label = cache, name, label
        self._blocks: Dict[str, Place] = {}
        with ExitStack() as opened:
            # An open file stays readable, even if it is deleted to make room for the new one.
            graphs = [entry["name"] for entry in cache.entries() if is_sent(entry["name"])]
            for lender in graphs[-_MAX_LENDERS:]:
                with suppress(OSError, ValueError, TypeError):
                    file = opened.enter_context((cache.folder / lender).open("rb"))
                    for sha256, offset, length in cache.notes(lender).get("blocks", ()):
                        self._blocks[sha256] = (file, int(offset), int(length))
            self._file = cache.create(name, size, {"label": label}, keep)
            self._lenders = opened.pop_all()

    def held(self, blocks: Sequence[Sequence[Any]]) -> List[str]:
        """Notes the new file's blocks for later uploads, and returns the hashes of those already here."""
        self._cache.write_notes(self._name, {"label": self._label, "blocks": blocks})
        return [sha256 for sha256 in {block[0] for block in blocks} if self._is_intact(sha256)]

    def write(self, steps: Sequence[Union[int, str]], payload: bytes) -> None:
        rest = memoryview(payload)
        for step in steps:
            if isinstance(step, int):
                self._file.write(rest[:step])
                rest = rest[step:]
            else:
                for part in self._read(step):
                    self._file.write(part)

    def finish(self) -> None:
        self._lenders.close()
        self._file.finish()

    def discard(self) -> None:
        self._lenders.close()
        self._file.discard()

    def _is_intact(self, sha256: str) -> bool:
        digest = hashlib.sha256()
        with suppress(OSError, KeyError):
            for part in self._read(sha256):
                digest.update(part)
        return digest.hexdigest() == sha256

    def _read(self, sha256: str) -> Iterator[bytes]:
        file, offset, size = self._blocks[sha256]
        file.seek(offset)
        for start in range(0, size, _READ_BYTES):
            yield file.read(min(_READ_BYTES, size - start))
