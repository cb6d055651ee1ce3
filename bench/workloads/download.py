"""Trained weights that a package gives the address of."""

import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from platformdirs import user_data_path

from bench.errors import BenchError
from bench.frontends.impostors import refuse_impostor
from bench.graph import MAX_PROTOBUF_BYTES
from bench.workloads.manifest import Weights

Progress = Callable[[int, int | None], None]  # bytes so far, and in all
_CHUNK_BYTES = 2**18
_TIMEOUT_SECONDS = 60
_CHECKSUM = re.compile(r"(?:(?:md5|sha1|sha256|sha384|sha512):)?[0-9a-f]+")


def place_of(weights: Weights) -> Path:
    """Another address or checksum is another file."""
    key = hashlib.sha256(f"{weights.url} {weights.checksum}".encode()).hexdigest()[:16]
    last_word = re.split(r"[?#]", weights.url or "")[0].rpartition("/")[2]
    name = re.sub(r"[^\w.-]", "_", last_word).lstrip(".")[-100:]
    return user_data_path("bench") / "weights" / key / (name or "weights")


def download(weights: Weights, progress: Progress) -> Path:
    """A file is put in place only once it is whole and its checksum holds. One that is there is checked."""
    import pooch

    url, target = weights.url or "", place_of(weights)
    checksum = weights.checksum and weights.checksum.strip().lower()
    if not re.match(r"https?://", url, re.IGNORECASE):
        raise BenchError(f'The weights\' url is "{url}". Give an http or https address in workload.toml.')
    if checksum and not _CHECKSUM.fullmatch(checksum):
        raise BenchError(f'The weights\' checksum is "{checksum}". Write it as sha256:HEX in workload.toml.')
    pooch.get_logger().setLevel(logging.WARNING)
    meter = _Meter(url, weights.bytes, progress)
    downloader = pooch.HTTPDownloader(meter, _CHUNK_BYTES, timeout=_TIMEOUT_SECONDS)
    try:
        host = urlsplit(url).hostname
        pooch.retrieve(url, checksum or None, target.name, target.parent, downloader=downloader)
    except OSError as error:
        cause = re.sub(r".*\] |['\")]+$", "", str(error))  # the last link of requests' long chain
        raise BenchError(
            f"{url}: the download from {host} failed ({cause}). Try again, or get the file another way "
            "and give it with --weights FILE."
        ) from None
    except ValueError as error:
        cause = str(error).partition(" Deleted download")[0]
        raise BenchError(
            f"{url}: refused, and nothing was kept; its checksum or address is wrong. {cause} "
            "Try again, or correct workload.toml."
        ) from None
    try:
        refuse_impostor(target, "weights")
    except BenchError as error:
        target.unlink()
        raise BenchError(str(error).replace(str(target), url)) from None
    return target


class _Meter:
    """What pooch takes for a progress bar. It also stops a download that goes on too long."""

    def __init__(self, url: str, expected: int | None, progress: Progress) -> None:
        self._url, self._expected, self._progress = url, expected, progress
        self._done = self.total = 0

    def update(self, count: int) -> None:
        self._done += count
        limit = min(self._expected or MAX_PROTOBUF_BYTES, MAX_PROTOBUF_BYTES)
        # It counts a short last chunk as a whole one.
        if max(self.total, self._done - _CHUNK_BYTES) > limit:
            raise BenchError(
                f"{self._url}: it is over {limit:,} bytes, and was refused. Check workload.toml."
            )
        total = self.total or self._expected
        self._progress(min(self._done, total or self._done), total)

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass
