"""Decodes items in parallel and ahead of their use, so that an engine need not wait for them."""

import hashlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from bench.agent.hardware import usable_cores
from bench.core.files import file_sha256
from bench.data.items import children
from bench.data.pictures import Unreadable

T = TypeVar("T")
_MAX_DECODERS = 16
_BATCHES_AHEAD = 2


def decoded(
    places: Iterable[int], readers: Iterable[Callable[[], T]], skipped: dict[int, str]
) -> Iterator[tuple[int, T]]:
    """Yields each place with what its reader gives. The cause of an unreadable item goes into `skipped`."""
    for place, future in zip(places, _in_parallel(readers), strict=True):
        try:
            yield place, future.result()
        except Unreadable as problem:
            skipped[place] = str(problem)


def ahead_of_use(values: Iterator[T]) -> Generator[T, None, None]:
    """Yields the values, while another thread works out the next few."""
    with ThreadPoolExecutor(1) as pool:
        coming = deque(pool.submit(next, values, None) for _ in range(_BATCHES_AHEAD))
        while (value := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, values, None))
            yield value


def files_digest(path: Path) -> str:
    """Returns a hash of one file or of a folder of frames.

    An unreadable file gives an empty string here, and is reported when it is decoded.
    """
    with suppress(OSError, ValueError):
        files = filter(Path.is_file, children(path) if path.is_dir() else [path])
        return hashlib.sha256("".join(map(file_sha256, files)).encode()).hexdigest()[:16]
    return ""


def _in_parallel(tasks: Iterable[Callable[[], T]]) -> Iterator[Future[T]]:
    """Runs the tasks in threads, and yields their futures in order.

    Only a few tasks are submitted ahead, so that memory use does not grow with the data set.
    """
    workers = min(usable_cores(), _MAX_DECODERS)
    with ThreadPoolExecutor(workers) as pool:
        ahead: deque[Future[T]] = deque()
        for task in tasks:
            ahead.append(pool.submit(task))
            if len(ahead) > 4 * workers:
                yield ahead.popleft()
        yield from ahead
