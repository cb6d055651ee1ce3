"""Copies files to and from a device's cache. An upload leaves out weights that the device already has."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from bench.agent.wire import Payload
from bench.core.files import MIB
from bench.devices.link import Link, not_understood
from bench.devices.replies import Located, understood

PIECE_BYTES = 16 * MIB
_MIN_BLOCK_BYTES = 4096
_COPIES_PER_BYTE_SENT = 16  # the device copies a block about this much faster than it would receive it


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


class WeightBlock(NamedTuple):
    """A tensor's bytes within a file."""

    sha256: str
    offset: int
    size: int


@dataclass
class Piece:
    """One message. Each step is a number of the payload's bytes, or the hash of a block to copy."""

    steps: list[int | str] = field(default_factory=list)
    payload: list[memoryview] = field(default_factory=list)
    size: int = 0  # how much of the file it writes


def blocks_of(chunks: Payload) -> dict[int, WeightBlock]:
    """Returns the chunks that are worth reusing, by their index."""
    blocks, offset = {}, 0
    for index, chunk in enumerate(chunks):
        if len(chunk) >= _MIN_BLOCK_BYTES:
            blocks[index] = WeightBlock(hashlib.sha256(chunk).hexdigest(), offset, len(chunk))
        offset += len(chunk)
    return blocks


def pieces_of(chunks: Payload, held: Mapping[int, WeightBlock], piece_bytes: int) -> Iterator[Piece]:
    piece, room = Piece(), piece_bytes
    for index, chunk in enumerate(chunks):
        view = memoryview(chunk)
        while view:
            if index in held:
                taken, cost = len(view), len(view) // _COPIES_PER_BYTE_SENT
                piece.steps.append(held[index].sha256)
            else:
                taken = cost = min(room, len(view))
                piece.steps.append(taken)
                piece.payload.append(view[:taken])
            view = view[taken:]
            room -= cost
            piece.size += taken
            if room <= 0:
                yield piece
                piece, room = Piece(), piece_bytes
    if piece.steps:
        yield piece
