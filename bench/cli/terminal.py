"""Prints with Rich, without treating users' text as markup or control codes, and handles Ctrl-C."""

import re
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from pathlib import Path

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WIDTH_IN_A_PIPE = 200
STYLES = {"pass": "green", "fail": "bold red", "failed": "bold red", "unsupported": "dim"}
Record = Mapping[str, str | Text]  # a row of a table, by its headers


@contextmanager
def stopping_cleanly(*folders: Path) -> Iterator[list[int]]:
    """Makes Ctrl-C, `kill` and a closed terminal stop a command alike. Yields the signals that have come."""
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
            out = ", ".join(map(str, folders))
            rest = f" Finished results are in {out}; add --resume to run the rest." if out else ""
            print(f"Interrupted.{rest}", file=sys.stderr)
        raise typer.Exit(128 + (received[0] if received else signal.SIGINT)) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def on_stderr(is_wanted: bool) -> AbstractContextManager[object]:
    """Sends what is printed to stderr, for a command that keeps stdout for JSON or Markdown."""
    return redirect_stdout(sys.stderr if is_wanted else sys.stdout)


def console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _WIDTH_IN_A_PIPE
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def plain(text: str, style: str = "") -> Text:
    """Returns the text with "?" in place of control characters, which a terminal would act on."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text), style)


def outcome_of(outcome: str) -> Text:
    return plain(outcome, STYLES.get(outcome, "yellow"))


def say(text: str, style: str = "", stderr: bool = False) -> None:
    console(stderr).print(plain(text, style), soft_wrap=True)


def warn(text: str) -> None:
    say(f"warning: {text}", "yellow", stderr=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]], stderr: bool = False) -> None:
    """Prints a table. A header that starts with ">" marks a right-aligned column of numbers.

    Columns whose headers end with "?" are dropped, from left to right, until the table fits the screen.
    """
    screen = console(stderr)
    cells = [[plain(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]
    titles = [header.lstrip(">").rstrip("?") for header in headers]
    widths = {
        i: max([*map(len, title.split("\n")), *(row[i].cell_len for row in cells)])
        for i, title in enumerate(titles)
    }
    for index, header in enumerate(headers):
        if header.endswith("?") and sum(widths.values()) + 2 * (len(widths) - 1) > screen.width:
            del widths[index]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index in widths:
        is_number = headers[index].startswith(">")
        table.add_column(
            plain(titles[index]), justify="right" if is_number else "left", overflow="fold", no_wrap=is_number
        )
    for row in cells:
        table.add_row(*(row[index] for index in widths))
    screen.print(table)


def print_records(records: Sequence[Record], title: str = "") -> None:
    """Prints a table under a title or a blank line, unless it has no rows. The first row has every header."""
    if records:
        say(title, "bold")
        headers = list(records[0])
        print_table(headers, ([record.get(header, "") for header in headers] for record in records))
