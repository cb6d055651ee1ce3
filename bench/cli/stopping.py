"""Makes Ctrl-C, `kill` and a closed terminal all stop a run in the same way."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def stopping_cleanly(out: Path | None = None) -> Iterator[list[int]]:
    """Yields the signals that have come, for a command that goes on after one."""
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    # A signal that is already ignored, as SIGHUP is under nohup, stays ignored.
    before = {n: signal.signal(n, interrupt) for n in _SIGNALS if signal.getsignal(n) != signal.SIG_IGN}
    try:
        yield received
    except KeyboardInterrupt:
        with suppress(OSError):
            rest = f" Finished results are in {out}; add --resume to run the rest." if out else ""
            print(f"Interrupted.{rest}", file=sys.stderr)
        raise typer.Exit(128 + (received[0] if received else signal.SIGINT)) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
