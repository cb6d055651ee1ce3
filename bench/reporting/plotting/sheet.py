"""Sets the look that all figures share, and saves them."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.textpath import TextToPath
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from bench.core.files import replacing
from bench.reporting.colours import colour_of
from bench.results.cells import precision_rank

WIDTH = 7.0  # inches, which is the width of a page's text
SMALL, NORMAL, LARGE = 7, 8, 10  # points
INK, FAINT, RULE = "#1c2530", "#566270", "#dde2e8"
ERROR_BARS: dict[str, Any] = {"elinewidth": 0.7, "capsize": 1.5, "capthick": 0.7}
_LEADING = 1.3 / 72  # the height of a line in inches, for each point of its size
_MARGIN = 0.08
_LONGEST_TEXT = 600
_PRINT_DPI = 300
# Shapes tell the precisions apart in black and white.
_MARKERS = {"fp32": "o", "tf32": "h", "fp16": "s", "bf16": "P", "int8": "^", "fp8": "v"}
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
        warn(
            f"matplotlib: {messages[0]}" + f" It gave {len(messages) - 1} more warnings." * bool(messages[1:])
        )


def save(figure: Figure, target: Path) -> None:
    kind = target.suffix.lower()[1:]
    with replacing(target) as file:
        figure.savefig(file, format=kind, dpi=_PRINT_DPI, metadata=_UNDATED[kind])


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
    while (width := width_of(rest, size)) > inches:
        end = max(1, int(len(rest) * inches / width))
        while end > 1 and width_of(rest[:end], size) > inches:
            end -= 1
        space = rest.rfind(" ", end // 3, end + 1)
        end = space if space > 0 else end
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return "\n".join([*lines, rest])


def new_sheet(title: str, notes: Iterable[str], height: float, keys: Sequence[Artist] = ()) -> Figure:
    """Returns a figure with a title, a legend and notes, which has `height` inches left for its axes."""
    room = WIDTH - 2 * _MARGIN
    title, note = fitted(title, 0.85 * room, LARGE), fitted(" ".join(filter(None, notes)), room)
    labels = [fitted(str(key.get_label()), room - 0.8) for key in keys]
    columns = max(1, int(room / (max((width_of(label, SMALL) for label in labels), default=0) + 0.65)))
    row = max((height_of(label, SMALL) for label in labels), default=0) + 0.05
    heading = _MARGIN + height_of(title, LARGE)
    top, bottom = heading + math.ceil(len(keys) / columns) * row + 0.1, height_of(note, SMALL) + 2 * _MARGIN
    whole = top + height + bottom
    layout = ConstrainedLayoutEngine(rect=(0, bottom / whole, 1, height / whole), w_pad=_MARGIN, h_pad=0.05)
    figure = Figure((WIDTH, whole), layout=layout)
    FigureCanvasAgg(figure)
    left = _MARGIN / WIDTH
    figure.text(left, 1 - _MARGIN / whole, title, size=LARGE, weight="bold", va="top")
    figure.text(left, _MARGIN / whole, note, size=SMALL, color=FAINT, va="bottom")
    if keys:
        corner = (0, 1 - heading / whole)
        # Before 3.10, matplotlib drops a label that starts with an underscore.
        labels = [f" {label}" if label.startswith("_") else label for label in labels]
        figure.legend(keys, labels, loc="upper left", bbox_to_anchor=corner, ncols=columns, fontsize=SMALL)
    return figure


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
    low, high = axis.get_view_interval()
    if axis.get_scale() == "log" and high / low > 4:
        decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        choices = ([s * 10.0**d for d in decades for s in steps] for steps in ((1, 2, 5), (1, 3), (1,)))
        inside = [[value for value in ticks if low <= value <= high] for ticks in choices]
        ticks = next((own for own in inside if len(own) <= most), inside[-1])
        ticks = ticks[:: math.ceil(len(ticks) / most) or 1]
    else:
        locator = MaxNLocator(most, steps=[1, 2, 5, 10])
        ticks = [value for value in locator.tick_values(low, high) if low <= value <= high]
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(value, 12) + 0:,.8g}"))


def _columns_for(count: int) -> int:
    return 1 if count <= 2 else 2 if count <= 6 else 3


def title_room(count: int) -> float:
    """Returns the width that a title may have, in a figure of this many panels."""
    return WIDTH / _columns_for(count) - 0.65


def panels_height(titles: Sequence[str], each: float) -> float:
    columns = _columns_for(len(titles))
    rows = (titles[start : start + columns] for start in range(0, len(titles), columns))
    return sum(each + max(height_of(title, SMALL) for title in row) for row in rows)


def panels(figure: Figure, count: int) -> list[Axes]:
    columns = _columns_for(count)
    grid = figure.add_gridspec(math.ceil(count / columns), columns)
    return [figure.add_subplot(grid[divmod(index, columns)]) for index in range(count)]
