"""The overview as a picture. It uses no pyplot and changes no setting of matplotlib's."""

import io
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from precision_guard._reporting.overview import ROWS, Overview, Row

# TensorBoard's card shows about this many pixels. Lengths below are in those, and so are font sizes.
_WIDTH, _HEIGHT = 380, 215
# Pixels of the picture to one of the card. The card drops pixels to fit, so more would thin the letters.
_DENSITY = 2
SIZE_IN_PIXELS = (_WIDTH * _DENSITY, _HEIGHT * _DENSITY)
_FONT = 11
_INK, _GREY, _RULE = "#1e1e1e", "#4a4a4a", "#d5d5d5"
_TONES = {"good": "#1b7548", "watch": "#b35900", "bad": "#b3172f"}
_MARKS = {
    "jump": ("jump, not precision", _GREY, "^"),
    "promoted": ("cured", _TONES["good"], "v"),
    "warned": ("warned", _TONES["watch"], "o"),
    "dropped": ("dropped", _TONES["bad"], "x"),
    "raised": ("stopped", _TONES["bad"], "s"),
}
_MARGIN, _TABLE_TOP, _ROW_HEIGHT = 6, 68, 14
_NOTE_HEIGHT = 12
_NAME_END, _HEADROOM_END = 292, 334


@dataclass(frozen=True)
class Picture:
    step: int
    pixels: np.ndarray
    """Height x width x RGB."""
    png: bytes


def _text(figure: Any, x: float, y: float, text: str, size: float, colour: str = _INK, **style: Any) -> Any:
    # matplotlib's own font has the alphabets up to Cyrillic, and warns of each letter that it lacks.
    text = "".join(c if c.isprintable() and (c < "\u0500" or c == "…") else "?" for c in text)
    style = {"va": "center", "family": "DejaVu Sans", "parse_math": False, "usetex": False} | style
    return figure.text(x / _WIDTH, y / _HEIGHT, text, size=size, color=colour, **style)


def _short(value: float, digits: int) -> str:
    return f"{value:.{digits}g}".replace("e+0", "e").replace("e-0", "e-")


def _width(label: Any) -> float:
    return float(label.get_window_extent().width / _DENSITY)


def _fit(label: Any, room: float) -> None:
    label.set_size(label.get_size() * min(1, room / _width(label)))


def _shorten(label: Any, room: float, prefix: str) -> None:
    """Drops what all names share, then the ends of long words, and then the front."""
    if _width(label) <= room:
        return
    parts = label.get_text().removeprefix(prefix)[-100:].split(".")
    for length in (100, 12, 10, 8):
        text = ".".join([*(p if len(p) <= length else p[: length - 1] + "…" for p in parts[:-1]), parts[-1]])
        label.set_text(text)
        if _width(label) <= room:
            return
    while _width(label) > room and len(text) > 1:
        text = text[max(1, int(len(text) * (1 - room / _width(label)))) :]
        label.set_text("…" + text)


def _draw_loss(figure: Any, overview: Overview, table_top: float) -> None:
    from matplotlib.ticker import MaxNLocator

    bottom = table_top + 22
    top = _HEIGHT - 54 - _NOTE_HEIGHT * len(overview.notes)
    axes = figure.add_axes((46 / _WIDTH, bottom / _HEIGHT, (_WIDTH - 66) / _WIDTH, (top - bottom) / _HEIGHT))
    axes.set_facecolor("white")
    axes.grid(False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_GREY)
    axes.tick_params(labelsize=10, length=2, pad=2, colors=_GREY)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value / 1000:g}k" if value >= 10_000 else f"{value:.0f}")
    axes.yaxis.set_major_formatter(lambda value, _: _short(value, 3))
    if overview.losses:
        steps, losses = zip(*overview.losses, strict=True)
        axes.plot(steps, losses, color="#2b5c9e", linewidth=1.2, marker="." if len(steps) < 20 else "", markersize=4)
        if min(losses) > 0 and max(losses) > 1000 * min(losses):
            axes.set_yscale("log")
            axes.minorticks_off()
            axes.yaxis.get_major_locator().set_params(numticks=4)
            axes.yaxis.set_major_formatter(lambda value, _: f"1e{np.log10(value):.0f}")
    else:
        axes.set_yticks([])
    _text(figure, _MARGIN, top + 9, "loss by step", _FONT, _GREY)
    right: float = _WIDTH - _MARGIN
    for action, (word, colour, marker) in reversed(_MARKS.items()):
        if marked := overview.marks.get(action):
            along = {"transform": axes.get_xaxis_transform(), "color": colour, "clip_on": False}
            axes.vlines(marked, 0, 1, linewidth=0.8, alpha=0.7 if len(marked) < 10 else 0.2, **along)
            axes.plot(marked, [1] * len(marked), marker, markersize=5, **along)
            right -= _width(_text(figure, right, top + 9, word, _FONT, colour, ha="right")) + 8
    first = min([overview.step, *(step for step, _ in overview.losses[:1]), *map(min, overview.marks.values())])
    axes.set_xlim(first, max(overview.step, first + 1))


def _draw_row(figure: Any, y: float, row: Row, prefix: str) -> None:
    text, colour = partial(_text, figure), _TONES[row.tone]
    room: float = _NAME_END - _MARGIN
    if row.note:
        room -= _width(text(_NAME_END, y, row.note, _FONT, colour, ha="right", weight="bold")) + 4
    _shorten(text(_MARGIN, y, row.name, _FONT), room, prefix)
    bits = "-" if row.headroom is None else f"{row.headroom:.1f}"
    text(_HEADROOM_END, y, bits, _FONT, _INK if row.tone == "good" else colour, ha="right", weight="bold")
    drift = "-" if row.drift is None else f"{row.drift:.1f}" if row.drift < 100 else _short(row.drift, 1)
    text(_WIDTH - _MARGIN, y, drift, _FONT, ha="right")


def draw(overview: Overview) -> Picture:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
    from PIL import Image

    figure = Figure(figsize=(_WIDTH / 72, _HEIGHT / 72), dpi=72 * _DENSITY, facecolor="white")
    figure.set_layout_engine("none")
    canvas = FigureCanvasAgg(figure)
    text = partial(_text, figure)

    def band(y: float, height: float, colour: str) -> None:
        figure.add_artist(Rectangle((0, y / _HEIGHT), 1, height / _HEIGHT, color=colour, linewidth=0, zorder=0))

    band(_HEIGHT - 37, 37, _TONES[overview.tone])
    _fit(text(_MARGIN, _HEIGHT - 12, overview.verdict, 14, "white", weight="bold"), _WIDTH - 2 * _MARGIN - 32)
    text(_WIDTH - _MARGIN, _HEIGHT - 12, overview.type_name, _FONT, "white", ha="right")
    _fit(text(_MARGIN, _HEIGHT - 28, overview.detail, _FONT, "white"), _WIDTH - 2 * _MARGIN)
    for index, note in enumerate(overview.notes):
        _fit(text(_MARGIN, _HEIGHT - 45 - _NOTE_HEIGHT * index, note, _FONT - 1, _GREY), _WIDTH - 2 * _MARGIN)
    rows = overview.rows[: ROWS - max(0, len(overview.notes) - 1)]  # Further notes take their place.
    table_top = _TABLE_TOP - _ROW_HEIGHT * max(0, len(overview.notes) - 1)
    _draw_loss(figure, overview, table_top)
    if overview.rows:
        text(_MARGIN, table_top - 2, "layer, at its worst", _FONT, _GREY)
        text(_HEADROOM_END, table_top - 2, "headroom, bits", _FONT, _GREY, ha="right")
        text(_WIDTH - _MARGIN, table_top - 2, "drift", _FONT, _GREY, ha="right")
        band(table_top - 10, 1, _RULE)
    for index, row in enumerate(rows):
        _draw_row(figure, table_top - 18 - _ROW_HEIGHT * index, row, overview.prefix)
    canvas.draw()
    pixels = np.array(canvas.buffer_rgba())[..., :3].copy()
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "png")
    return Picture(overview.step, pixels, png.getvalue())
