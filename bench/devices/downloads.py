"""Copies a file from a device's cache to the host, and checks it against its hash."""

import hashlib
from typing import BinaryIO

from bench.core.files import MIB
from bench.devices.link import Link, not_understood
from bench.devices.replies import Located, understood

PIECE_BYTES = 16 * MIB


class Missing(Exception):
    """The device's cache has no intact file with that hash. The message says which."""


def download(link: Link, sha256: str, file: BinaryIO) -> None:
    """Raises Missing unless what it wrote has the hash. The link must have been probed."""
    found = understood(Located, link.request("locate", sha256=sha256).fields)
    digest = hashlib.sha256()
    if not found.name:
        raise Missing("is no longer in")
    for offset in range(0, found.bytes, PIECE_BYTES):
        reply = link.request("download", file=found.name, offset=offset, size=PIECE_BYTES)
        piece = reply.arrays.get("piece")
        if piece is None or piece.nbytes != min(PIECE_BYTES, found.bytes - offset):
            raise not_understood("a piece of the file has the wrong size")
        digest.update(piece)
        file.write(piece.data)
    if digest.hexdigest() != sha256:
        raise Missing("is damaged in")
