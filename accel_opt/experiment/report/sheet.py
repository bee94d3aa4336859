"""Lays out a picture from top to bottom, and saves it.

Places are worked out here from the widths of the texts. matplotlib's layout engines would draw everything twice, which
is most of a small report's time.
"""

import functools
import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator
from matplotlib.transforms import ScaledTranslation
from PIL import Image

GREY = "#b5b5b5"
#: In points.
FONT = 8.0
#: In inches, as are all lengths here: the height of a line of text, and the space between two things.
LINE, _GAP = 0.14, 0.08
_MOST_DPI, _MOST_PIXELS_ACROSS, _MOST_PIXELS_DOWN = 200, 1100, 8000
_LEGEND_HANDLE, _X_TICK_ROOM, _Y_TICK_ROOM = 0.5, 0.55, 0.27
_STYLE = {
    "text.parse_math": False,  # A $ in a user's value is a dollar sign.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.titley": 1.0,  # Or each panel is measured to find its title a place.
    "legend.frameon": False,
    "font.size": FONT,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "accel-opt",  # With this and no dates, the same data gives the same bytes.
}
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@functools.cache
def _letter_width(letter: str) -> float:
    font = get_font(findfont(FontProperties()))
    if not font.get_char_index(ord(letter)):  # It is drawn as a box, or by an SVG's viewer in another font.
        return 1.2 * FONT / 72
    font.set_size(FONT, 72)
    return font.load_char(ord(letter)).linearHoriAdvance / 65536 / 72


def width_of(*texts: str) -> float:
    """That of the widest line."""
    return max((sum(map(_letter_width, line)) for text in texts for line in text.split("\n")), default=0)


class _Wrapper(textwrap.TextWrapper):
    """Breaks a long ``key=value`` after its sign, and not within the number."""

    wordsep_re = re.compile(r"(\s+|(?<=[=/]))")


def fitted(text: str, width: float, lines: int = 1) -> str:
    """Broken into so many lines of that width at most. What does not fit is cut out of the middle of the last."""
    if width_of(text) <= width:
        return text
    for letters in range(int(width / width_of(text) * len(text)), 3, -1):
        parts = _Wrapper(letters, drop_whitespace=False).wrap(text)
        last = "".join(parts[lines - 1 :]).strip()
        if len(last) > letters:
            last = f"{last[: letters // 2]}…{last[-((letters - 1) // 2) :]}"
        parts = [line for part in [*parts[: lines - 1], last] if (line := part.strip())]
        if width_of(*parts) <= width:
            return "\n".join(parts)
    return "…"


def _ticks(axis: Axis, room: float) -> dict[float, str]:
    """The labels of round numbers along an axis that has room for about so many."""
    (low, high), bins = axis.get_view_interval(), int(np.clip(room, 3, 8))
    if axis.get_scale() == "log" and high > 10 * low:
        ticks = LogLocator(subs=(1,) if high > 100 * low else (1, 3), numticks=bins + 2).tick_values(low, high)
    else:
        found = MaxNLocator(bins, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high)
        ticks = [tick if abs(tick) > 1e-9 * (high - low) else 0.0 for tick in found]
    slack = 0 if axis.get_scale() == "log" else 1e-9 * (high - low)
    shown = [tick for tick in map(float, ticks) if low - slack <= tick <= high + slack]
    if 1e4 <= max(abs(low), abs(high)) < 1e15 and high - low > 1e-3 * abs(high) and axis.get_scale() != "log":
        texts = list(map(EngFormatter(sep="").format_eng, shown))
    else:
        texts = [f"{tick:.10g}".replace("-", "\N{MINUS SIGN}") for tick in shown]
    return dict(zip(shown, texts, strict=True))


def _draw_ticks(axes: Axes, name: str, ticks: Mapping[float, str]) -> None:
    """Grid lines and labels. matplotlib's own ticks have five artists each, and take several times as long."""
    lines: list[list[tuple[float, float]]]
    if name == "x":
        along, lines = axes.get_xaxis_transform(), [[(tick, 0), (tick, 1)] for tick in ticks]
        shift, style = (0.0, -_GAP / 2), {"ha": "center", "va": "top"}
    else:
        along, lines = axes.get_yaxis_transform(), [[(0, tick), (1, tick)] for tick in ticks]
        shift, style = (-_GAP / 2, 0.0), {"ha": "right", "va": "center_baseline"}
    axes.add_collection(LineCollection(lines, colors="#e6e6e6", linewidths=0.6, zorder=0, transform=along), False)
    beside = along + ScaledTranslation(*shift, axes.figure.dpi_scale_trans)
    for (start, _), text in zip(lines, ticks.values(), strict=True):
        axes.text(*start, text, style, transform=beside)


class Sheet:
    """Make ``axes``, draw in them, and then place them with ``grid`` or ``rows``."""

    def __init__(self, width: float) -> None:
        self.width, self.figure = width, Figure()
        self._height = _GAP
        self._boxes: dict[Axes, tuple[float, float, float, float]] = {}
        # In inches from the top left corner, as the height is not known until the end.
        corner = ScaledTranslation(0, 1, self.figure.transFigure)  # type: ignore[arg-type]
        self._from_top = self.figure.dpi_scale_trans + corner

    def axes(self) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_visible(False)  # The sheet draws the ticks and the labels.
        return axes

    def _text(self, x: float, y: float, text: str, **style: Any) -> None:
        if text:
            self.figure.text(x, -y, text, {"va": "center", "ha": "center"} | style, transform=self._from_top)

    def line(self, text: str, *, bold: bool = False) -> None:
        """A title or a remark."""
        text = fitted(text, (self.width - 2 * _GAP) / (1.15 if bold else 1), 3)
        self._text(_GAP, self._height, text, ha="left", va="top", fontweight="bold" if bold else "normal")
        self._height += LINE * (text.count("\n") + 1) + _GAP / 2

    def grid(self, panels: Sequence[tuple[Axes, str, str]], x_label: str, across: int, height: float) -> None:
        """Each panel is its axes, its title and the label of its y axis. Its y ticks may set the margin of all."""
        across = min(across, len(panels))
        indent = LINE if any(label for *_, label in panels) else 0
        cell = (self.width - indent - _GAP) / across
        y_ticks = {axes: _ticks(axes.yaxis, height / _Y_TICK_ROOM) for axes, _, _ in panels}
        ticks = [text for own in y_ticks.values() for text in own.values()]
        margin = min(width_of(*ticks) + 2 * _GAP, cell / 2)
        width = cell - margin - 1.5 * _GAP
        titles = {axes: fitted(title, width + 3 * _GAP, 2) for axes, title, _ in panels}
        above = _GAP / 2 + LINE * max(len(title.splitlines()) for title in titles.values())
        for start in range(0, len(panels), across):
            top = self._height + above
            for column, (axes, _, y_label) in enumerate(panels[start : start + across]):
                left = indent + column * cell + margin
                self._boxes[axes] = left, top, width, height
                _draw_ticks(axes, "x", _ticks(axes.xaxis, width / _X_TICK_ROOM))
                _draw_ticks(axes, "y", y_ticks[axes])
                self._text(left + width / 2, top - _GAP / 2, titles[axes], va="bottom")
                if column == 0:
                    self._text(_GAP + LINE / 3, top + height / 2, fitted(y_label, height + 2 * LINE), rotation=90)
                if start + column + across >= len(panels):
                    self._text(left + width / 2, top + height + 1.9 * LINE, fitted(x_label, width))
            self._height = top + height + LINE + _GAP
        self._height += (LINE if x_label else 0) + _GAP / 2

    def rows(
        self,
        axes: Axes,
        captions: Sequence[str],
        remarks: Sequence[str],
        x_label: str,
        ticks: Mapping[float, str] | None = None,
    ) -> None:
        """For axes whose y counts rows from the top. Each row has a caption on its left and a remark on its right."""
        remarks = [fitted(remark, 0.3 * self.width, 3) for remark in remarks]
        room = min(0.45 * self.width, 0.6 * self.width - width_of(*remarks))
        captions = [fitted(caption, room, 3) for caption in captions]
        step = _GAP + LINE * max(text.count("\n") + 1 for text in [*captions, *remarks])
        left, top, height = width_of(*captions) + 2 * _GAP, self._height, step * len(captions)
        width = self.width - left - max(width_of(*remarks), _GAP) - 2 * _GAP
        self._boxes[axes] = left, top, width, height
        axes.set_ylim(len(captions) - 0.5, -0.5)
        _draw_ticks(axes, "x", ticks or _ticks(axes.xaxis, width / _X_TICK_ROOM))
        for row, (caption, remark) in enumerate(zip(captions, remarks, strict=True)):
            self._text(left - _GAP, top + (row + 0.5) * step, caption, ha="right")
            self._text(left + width + _GAP, top + (row + 0.5) * step, remark, ha="left")
        x_label = fitted(x_label, self.width - 2 * _GAP, 2)
        centre = min(left + width / 2, self.width - _GAP - width_of(x_label) / 2)
        self._text(centre, top + height + LINE + _GAP, x_label, va="top")
        self._height += height + LINE * (x_label.count("\n") + 2) + 2 * _GAP

    def legend(self, entries: Sequence[tuple[Artist, str]]) -> None:
        texts = [fitted(text, self.width - _LEGEND_HANDLE - _GAP, 3) for _, text in entries]
        rows = math.ceil(len(texts) / max(1, int(self.width / (width_of(*texts) + _LEGEND_HANDLE))))
        legend = self.figure.legend(
            [handle for handle, _ in entries],
            ["-"] * len(entries),  # Some releases leave out an entry whose text starts with _.
            ncols=math.ceil(len(texts) / rows),
            loc="upper center",
            bbox_to_anchor=(self.width / 2, -self._height),
            bbox_transform=self._from_top,
            borderpad=0,
            borderaxespad=0,
            columnspacing=1.2,
        )
        for artist, text in zip(legend.get_texts(), texts, strict=True):
            artist.set_text(text)
        breaks = sorted((text.count("\n") for text in texts), reverse=True)[:rows]
        self._height += rows * (LINE + 0.035) + sum(breaks) * LINE + _GAP

    def save(self, kind: str) -> bytes:
        self.figure.set_size_inches(self.width, self._height)
        for axes, (left, top, width, height) in self._boxes.items():
            bottom = 1 - (top + height) / self._height
            axes.set_position((left / self.width, bottom, width / self.width, height / self._height))
        file = io.BytesIO()
        if kind == "png":
            self.figure.set_dpi(min(_MOST_DPI, _MOST_PIXELS_ACROSS / self.width, _MOST_PIXELS_DOWN / self._height))
            _with_palette(self.figure).save(file, "png", compress_level=3)
        else:
            self.figure.savefig(file, format=kind, metadata=_UNDATED[kind])
        return file.getvalue()


def _with_palette(figure: Figure) -> Image.Image:
    """In 256 colours, a PNG has a quarter of the bytes and takes half the time to write."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
    palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
    palette[palette.sum(axis=1).argmax()] = 255  # The background was averaged with the palest shades.
    image.putpalette(palette.tobytes())
    return image


def render(draw: Callable[[Sheet], None], width: float, kinds: Sequence[str]) -> dict[str, bytes]:
    """The picture in each kind of file, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page and the tables have the text in full.
        draw(sheet := Sheet(width))
        return {kind: sheet.save(kind) for kind in kinds}
