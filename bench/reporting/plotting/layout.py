"""Sets the look that all plots share, lays them out and saves them."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.textpath import TextToPath
from matplotlib.ticker import FixedLocator, NullLocator

from bench.core.files import replacing
from bench.reporting.curves import round_ticks
from bench.reporting.legends import colour_of
from bench.results.cells import precision_rank

WIDTH = 7.0  # inches, which is the width of a page's text
SMALL, NORMAL, LARGE = 7, 8, 10  # points
INK, FAINT, RULE = "#1c2530", "#566270", "#dde2e8"
ERROR_BARS: dict[str, Any] = {"elinewidth": 0.7, "capsize": 1.5, "capthick": 0.7}
_LEADING = 1.3 / 72  # the height of a line in inches, for each point of its size
_MARGIN = 0.08
_LONGEST_TEXT = 600
_PRINT_DPI = 300
_MOST_PANELS = {1: 2, 2: 6, 3: math.inf}  # by the number of columns
# Shapes tell the precisions apart in black and white.
_MARKERS = {"fp32": "o", "tf32": "h", "fp16": "s", "bf16": "P", "int8": "^", "fp8": "v", "int4": "X"}
_STYLE = {
    "font.size": NORMAL,
    "axes.titlesize": NORMAL,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.edgecolor": FAINT,
    "grid.color": RULE,
    "text.color": INK,
    "text.parse_math": False,
    "text.hinting": "no_hinting",
    "xtick.labelsize": SMALL,
    "ytick.labelsize": SMALL,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "bench",
    "pdf.fonttype": 42,
}
_UNDATED: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


@contextmanager
def house_style(warn: Callable[[str], None]) -> Iterator[None]:
    with style.context(["default", _STYLE]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    # There is one for each character that the font lacks, so only the first is shown.
    if messages := list(dict.fromkeys(str(one.message) for one in caught if one.category is UserWarning)):
        more = f" It gave {len(messages) - 1} more warnings." if len(messages) > 1 else ""
        warn(f"matplotlib: {messages[0]}{more}")


def save(canvas: Canvas, target: Path) -> None:
    kind = target.suffix.lower()[1:]
    with replacing(target) as file:
        canvas.savefig(file, format=kind, dpi=_PRINT_DPI, metadata=_UNDATED[kind])


@lru_cache(maxsize=4096)  # matplotlib measures slowly, and each name is measured several times
def width_of(text: str, size: float) -> float:
    """Returns the width of a text's longest line, in inches."""
    font, lines = FontProperties(size=size), text.splitlines() or [""]
    return max(TextToPath().get_text_width_height_descent(line, font, False)[0] for line in lines) / 72


def height_of(text: str, size: float) -> float:
    return len(text.splitlines()) * size * _LEADING


def fitted(text: str, inches: float, size: float = SMALL) -> str:
    """Returns the text in lines of at most this width, without characters that a figure cannot hold."""
    text = "".join(character if character.isprintable() else " " for character in text)
    lines, rest = [], text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"
    while width_of(rest, size) > inches:
        end = max(1, int(len(rest) * inches / width_of(rest, size)))
        while end > 1 and width_of(rest[:end], size) > inches:
            end -= 1
        space = rest.rfind(" ", end // 3, end + 1)
        end = space if space > 0 else end
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return "\n".join([*lines, rest])


def new_canvas(title: str, notes: Iterable[str], height: float, keys: Sequence[Artist] = ()) -> Canvas:
    """Returns a canvas with a title, a legend and notes, which has `height` inches left for its axes."""
    room = WIDTH - 2 * _MARGIN
    title, note = fitted(title, 0.85 * room, LARGE), fitted(" ".join(note for note in notes if note), room)
    labels = [fitted(str(key.get_label()), room - 0.8) for key in keys]
    columns = max(1, int(room / (max((width_of(label, SMALL) for label in labels), default=0) + 0.65)))
    row = max((height_of(label, SMALL) for label in labels), default=0) + 0.05
    heading = _MARGIN + height_of(title, LARGE)
    top, bottom = heading + math.ceil(len(keys) / columns) * row + 0.1, height_of(note, SMALL) + 2 * _MARGIN
    whole = top + height + bottom
    layout = ConstrainedLayoutEngine(rect=(0, bottom / whole, 1, height / whole), w_pad=_MARGIN, h_pad=0.05)
    canvas = Canvas((WIDTH, whole), layout=layout)
    FigureCanvasAgg(canvas)
    left = _MARGIN / WIDTH
    canvas.text(left, 1 - _MARGIN / whole, title, size=LARGE, weight="bold", va="top")
    canvas.text(left, _MARGIN / whole, note, size=SMALL, color=FAINT, va="bottom")
    if keys:
        corner = (0, 1 - heading / whole)
        # Before 3.10, matplotlib drops a label that starts with an underscore.
        labels = [f" {label}" if label.startswith("_") else label for label in labels]
        canvas.legend(keys, labels, loc="upper left", bbox_to_anchor=corner, ncols=columns, fontsize=SMALL)
    return canvas


def titled(topic: str, shared: str) -> str:
    return f"{topic}: {shared}" if shared else topic


def errors_of(value: float, interval: Sequence[float] | None) -> list[list[float]] | None:
    """Returns an interval in the form that `errorbar` takes."""
    return [[max(0, value - interval[0])], [max(0, interval[1] - value)]] if interval else None


def look_of(precision: str | None) -> dict[str, Any]:
    return {"color": colour_of(precision), "marker": _MARKERS.get(precision or "", "D"), "markersize": 4.5}


def precision_keys(precisions: Iterable[str]) -> list[Artist]:
    ordered = sorted(set(precisions), key=lambda name: (precision_rank(name), name))
    return [Line2D([], [], label=name, linestyle="", **look_of(name)) for name in ordered]


def plain_ticks(axis: Axis, most: int) -> None:
    """Gives an axis, whose limits are final, about this many ticks in plain decimals."""
    ticks = round_ticks(*axis.get_view_interval(), most, is_log=axis.get_scale() == "log")
    axis.set_major_locator(FixedLocator(list(ticks)))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(lambda value, _: f"{value:,.8g}")


def new_panels(
    title: str, notes: Iterable[str], captions: Sequence[Sequence[str]], height: float, keys: Sequence[Artist]
) -> tuple[Canvas, list[Axes]]:
    """Returns a canvas with a panel of this height for each caption, which is a list of lines."""
    columns = next(count for count, most in _MOST_PANELS.items() if len(captions) <= most)
    titles = ["\n".join(fitted(line, WIDTH / columns - 0.65) for line in caption) for caption in captions]
    rows = [titles[start : start + columns] for start in range(0, len(titles), columns)]
    whole = sum(height + max(height_of(text, SMALL) for text in row) for row in rows)
    canvas = new_canvas(title, notes, whole, keys)
    panels = [canvas.add_subplot(len(rows), columns, number) for number in range(1, len(titles) + 1)]
    for axes, text in zip(panels, titles, strict=True):
        axes.set_title(text, size=SMALL)
    return canvas, panels
