"""An HTML page of bounded size, which has no script and loads nothing.

It is built as a tree of elements, so that whatever a user wrote is escaped on the way out.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from accel_opt.experiment.sweep import labels

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white; max-width: 64rem;
       margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem }
img { max-width: 100% }
.scroll { overflow-x: auto; margin: 0.8rem 0 }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { padding: 0.3rem 0.6rem; border-bottom: 1px solid #e2e2e2; text-align: left; vertical-align: top }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.aside { color: #5c5c5c }
.warning { border-left: 4px solid #d55e00; padding-left: 0.8rem }
summary { cursor: pointer }
"""
_TEXT_COLUMNS = ("settings", "over", "environment", "bounds", "folder", "state", "error", "key", "value")
MOST_ROWS = 50
_MOST_LETTERS = 1000


def number(value: float | None) -> str:
    if value is None or math.isnan(value):
        return ""
    return f"{value:,.1f}" if 100 <= abs(value) < 1e12 else f"{value:.4g}"


def _add(parent: Element, tag: str, text: str = "", kind: str = "") -> Element:
    element = SubElement(parent, tag, {"class": kind} if kind else {})
    element.text = labels.printable(text[:_MOST_LETTERS]) + ("…" if len(text) > _MOST_LETTERS else "")
    return element


class Page:
    """Grows from top to bottom. ``pictures`` has the report's by file name."""

    def __init__(self, title: str, pictures: Mapping[str, bytes]) -> None:
        self._root, self._pictures = Element("html", lang="en"), pictures
        head, self._body = _add(self._root, "head"), _add(self._root, "body")
        SubElement(head, "meta", charset="utf-8")
        SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": _POLICY})
        SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
        _add(head, "title", f"{title}: accel-opt report")
        _add(head, "style").text = _STYLE
        self.heading(title, 1)

    def heading(self, text: str, level: int = 2) -> None:
        _add(self._body, f"h{level}", text)

    def paragraph(self, text: str, kind: str = "") -> None:
        """``kind`` may be aside or warning."""
        _add(self._body, "p", text, kind)

    def picture(self, stem: str, description: str, otherwise: str = "") -> None:
        if png := self._pictures.get(f"{stem}.png"):
            source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
            SubElement(self._body, "img", src=source, alt=labels.printable(description))
        elif otherwise:
            self.paragraph(otherwise, "aside")

    def table(
        self, header: Sequence[str], rows: Sequence[Sequence[str]], file: str, folded: str = "", most: int = MOST_ROWS
    ) -> None:
        """Only the first rows, and a pointer to the ``file`` that has all. ``folded`` is a title to hide it under."""
        parent = self._body
        if folded:
            parent = _add(parent, "details")
            _add(parent, "summary", folded)
        table = _add(_add(parent, "div", kind="scroll"), "table")
        for index, row in enumerate([header, *rows[:most]]):
            line = _add(table, "tr")
            for name, text in zip(header, row, strict=True):
                _add(line, "td" if index else "th", text, "" if name in _TEXT_COLUMNS else "figure")
        if len(rows) > most:
            _add(parent, "p", f"The first {most:,} of {len(rows):,} rows. {file} has all.", "aside")

    def encode(self) -> bytes:
        return b"<!DOCTYPE html>\n" + tostring(self._root, encoding="unicode", method="html").encode()
