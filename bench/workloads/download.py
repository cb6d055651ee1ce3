"""Downloads files, including the trained weights at the URL that a package gives."""

import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from platformdirs import user_data_path

from bench.core.errors import BenchError
from bench.core.graph import MAX_PROTOBUF_BYTES
from bench.frontends.wrong_files import Kind, refuse_wrong_file
from bench.workloads.manifest import Weights

Progress = Callable[[int, int | None], None]  # called with the bytes so far, and the total if known
_CHUNK_BYTES = 2**18
_TIMEOUT_SECONDS = 60
_CHECKSUM = re.compile(r"(?:(?:md5|sha1|sha256|sha384|sha512):)?[0-9a-f]+")


def place_of(weights: Weights) -> Path:
    """Returns the path for the downloaded weights, which differs for each URL and checksum."""
    key = hashlib.sha256(f"{weights.url} {weights.checksum}".encode()).hexdigest()[:16]
    last_word = re.split(r"[?#]", weights.url or "")[0].rpartition("/")[2]
    name = re.sub(r"[^\w.-]", "_", last_word).lstrip(".")[-100:]
    return user_data_path("bench") / "weights" / key / (name or "weights")


def download(weights: Weights, progress: Progress, kind: Kind = "weights") -> Path:
    url, target = weights.url or "", place_of(weights)
    if not re.match(r"https?://", url, re.IGNORECASE):
        raise BenchError(f'The weights\' url is "{url}". Give an http or https address in workload.toml.')
    retrieve(
        url,
        weights.checksum,
        target,
        min(weights.bytes or MAX_PROTOBUF_BYTES, MAX_PROTOBUF_BYTES),
        "Try again, or get the file another way and give it with --weights FILE.",
        "Check workload.toml.",
        lambda done, total: progress(min(done, total or weights.bytes or done), total or weights.bytes),
    )
    try:
        refuse_wrong_file(target, kind)
    except BenchError as error:
        target.unlink()
        raise BenchError(str(error).replace(str(target), url)) from None
    return target


def retrieve(
    url: str,
    checksum: str | None,
    target: Path,
    limit: int,
    if_unreachable: str,
    if_wrong: str,
    progress: Progress = lambda done, total: None,
) -> None:
    """Downloads a file, and moves it to `target` only once it is complete and matches any checksum.

    An existing file at `target` is checked against the checksum, and is reused if it matches.
    """
    import pooch

    checksum = checksum and checksum.strip().lower()
    if checksum and not _CHECKSUM.fullmatch(checksum):
        raise BenchError(f'{url}: its checksum is "{checksum}". Write it as sha256:HEX. {if_wrong}')
    pooch.get_logger().setLevel(logging.WARNING)
    meter = _Meter(limit, f"{url}: it is over {limit:,} bytes, and was refused. {if_wrong}", progress)
    downloader = pooch.HTTPDownloader(meter, _CHUNK_BYTES, timeout=_TIMEOUT_SECONDS)
    try:
        host = urlsplit(url).hostname
        pooch.retrieve(url, checksum or None, target.name, target.parent, downloader=downloader)
    except OSError as error:
        cause = re.sub(r".*\] |['\")]+$", "", str(error))  # keep the root cause from requests' long message
        raise BenchError(f"{url}: the download from {host} failed ({cause}). {if_unreachable}") from None
    except ValueError as error:
        cause = str(error).partition(" Deleted download")[0]
        raise BenchError(
            f"{url}: refused, and nothing was kept; its checksum or address is wrong. {cause} {if_wrong}"
        ) from None


class _Meter:
    """A progress bar for pooch to update, which also stops a download that exceeds the size limit."""

    def __init__(self, limit: int, refusal: str, progress: Progress) -> None:
        self._limit, self._refusal, self._progress = limit, refusal, progress
        self._done = self.total = 0

    def update(self, count: int) -> None:
        self._done += count
        # pooch counts a short last chunk as a full chunk, so allow for one extra chunk.
        if max(self.total, self._done - _CHUNK_BYTES) > self._limit:
            raise BenchError(self._refusal)
        self._progress(self._done, self.total or None)

    def reset(self) -> None:
        self._done = 0

    def close(self) -> None:
        pass
