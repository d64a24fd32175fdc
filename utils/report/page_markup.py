"""The HTML of `report.html`. Every string is text and gets escaped, unless `element` has made it."""

import base64
import html
import io
import os
import re
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image

_EMPTY_ELEMENTS = ("img", "input", "meta")
_FIGURE = re.compile(r"[-+]?[\d,.]+(e[-+]\d+)?|n/a|")
_FLAG = re.compile(r"(?<!\S)(--[a-z][a-z-]*(?: \d+(?:\.\d+)?\b)?)")  # with its value, if that is a number
_OPEN_ROWS = 20  # a longer table is folded after so many
_LONG_TEXT = 24  # characters in a cell, from which its column is kept wide
_PICTURE_SIDE = 1600  # pixels, at most
_PICTURE_BYTES = 500_000  # at most
_JPEG_QUALITY = 80
_SHRINKING = 0.8  # of a picture that is still too many bytes
# The browser itself refuses any script, and anything from another file or address.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --faint: #8881; --line: #8884; --accent: #2b7bd0 }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 1200px; margin: 0 auto; padding: 12px 16px 48px }
h1, p, li, dd, figcaption { overflow-wrap: anywhere }
h1 { font-size: 1.7em; margin-bottom: 8px }
h2 { margin: 40px 0 12px; padding-bottom: 4px; border-bottom: 1px solid var(--line); font-size: 1.3em }
nav { display: flex; flex-wrap: wrap; gap: 2px 20px }
a, summary { color: var(--accent); cursor: pointer; text-decoration: none } a:hover { text-decoration: underline }
p, li { max-width: 56em } ol { padding-left: 1.4em } li { margin-bottom: 12px } code { white-space: nowrap }
pre { background: var(--faint); border: 1px solid var(--line); border-radius: 6px; padding: 8px 12px; margin: 6px 0;
  white-space: pre-wrap; user-select: all }
dl { margin: 12px 0 } dd { margin: 0 } dt, .note { opacity: .72 } .note, figcaption { font-size: .92em }
.facts > div { display: grid; grid-template-columns: 5.5em 1fr }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(150px, 1fr)); gap: 10px }
.figures > div { background: var(--faint); border: 1px solid var(--line); border-radius: 8px; padding: 10px 16px }
.figures dd { font-size: 1.8em; font-weight: 600; line-height: 1.25 }
.table { overflow-x: auto; margin: 12px 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .94em }
th, td { padding: 4px 20px 4px 0; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
td { overflow-wrap: anywhere; white-space: pre-wrap; min-width: 7em } td.long { min-width: 16em }
.figure { text-align: right } td.figure { white-space: nowrap; min-width: 0 }
.table:has(+ .rows:not([open])) .folded { display: none }
.bar { display: inline-block; position: relative; width: 160px; height: 10px; background: var(--faint) }
.bar > span { position: absolute; height: 100%; min-width: 2px; background: var(--accent) }
.bar > .faded { opacity: .35 } .bar > .origin { top: -8px; height: 26px; min-width: 1px; background: gray }
.pictures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(460px, 100%), 1fr)); gap: 0 16px }
figure { margin: 16px 0; min-width: 0 } figcaption { margin-bottom: 4px }
figure label { display: block; overflow-x: auto; cursor: zoom-in } figure input { position: absolute; opacity: 0 }
img { max-width: 100%; display: block } :checked + img { max-width: none; cursor: zoom-out }
:focus-visible + img { outline: 2px solid var(--accent); outline-offset: -2px }
"""


class Markup(str):
    """A string that is HTML already."""


def join(parts: Iterable[str]) -> Markup:
    return Markup("".join(part if isinstance(part, Markup) else html.escape(part) for part in parts))


def element(tag: str, /, *children: str, **attributes: str) -> Markup:
    """An attribute's name is written with hyphens, and `class_` stands for `class`. Empty ones are left out."""
    written = [
        f' {name.rstrip("_").replace("_", "-")}="{html.escape(value)}"' for name, value in attributes.items() if value
    ]
    start = f"<{tag}{''.join(written)}>"
    return Markup(start if tag in _EMPTY_ELEMENTS else f"{start}{join(children)}</{tag}>")


def document(title: str, body: Iterable[str]) -> Markup:
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("title", title),
        element("style", Markup(_STYLE)),
    )
    return Markup("<!DOCTYPE html>\n" + element("html", head, element("body", *body), lang="en") + "\n")


def prose(text: str) -> Markup:
    """Text in which no line ends inside a flag."""
    pieces = _FLAG.split(text)
    return join(element("code", piece) if _FLAG.fullmatch(piece) else piece for piece in pieces)


def paragraph(*parts: str) -> Markup:
    return element("p", *(part if isinstance(part, Markup) else prose(part) for part in parts))


def command(text: str) -> Markup:
    """One that a click selects, or nothing if the text is empty."""
    return element("pre", prose(text)) if text else Markup()


def note(*parts: str) -> Markup:
    return element("p", *parts, class_="note")


def link(name: str, text: str = "") -> Markup:
    """To a file in the page's folder. Any character of the name stays part of the name."""
    return element("a", text or name, href=urllib.parse.quote(os.fsencode(name)))


def folded(summary: str, parts: Iterable[str]) -> Markup:
    """What shows on a click."""
    content = join(parts)
    return element("details", element("summary", summary), content) if content else content


def definitions(values: dict[str, str], style: str) -> Markup:
    """Names with their values, of which the empty ones are left out. The style is `facts` or `figures`."""
    pairs = [element("div", element("dt", name), element("dd", value)) for name, value in values.items() if value]
    return element("dl", *pairs, class_=style)


def bar(share: float) -> Markup:
    return element("span", _stretch(0, share), class_="bar")


def interval(low: float, high: float, reach: float) -> Markup:
    """On a scale from -`reach` to `reach`, with a line at 0. It is faded if it includes 0."""
    start, end = ((value / reach + 1) / 2 for value in (low, high))
    style = "faded" if low <= 0 <= high else ""
    return element("span", _stretch(start, end, style), _stretch(0.5, 0.5, "origin"), class_="bar")


def _stretch(start: float, end: float, style: str = "") -> Markup:
    return element("span", class_=style, style=f"left: {start:.1%}; width: {end - start:.1%}")


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Markup:
    """Columns of figures are flush right. The rows after the first few show on a click."""
    styles = [_column_style(column) for column in zip(*rows, strict=True)]

    def line(tag: str, cells: Sequence[str], is_folded: bool = False) -> Markup:
        elements = [element(tag, cell, class_=style) for cell, style in zip(cells, styles, strict=False)]
        return element("tr", *elements, class_="folded" if is_folded else "")

    lines = [line("td", row, is_folded=number >= _OPEN_ROWS) for number, row in enumerate(rows)]
    whole = element("div", element("table", line("th", header), *lines), class_="table")
    if len(rows) <= _OPEN_ROWS:
        return whole
    return join([whole, element("details", element("summary", f"{len(rows) - _OPEN_ROWS:,} more"), class_="rows")])


def _column_style(cells: Sequence[str]) -> str:
    texts = [cell for cell in cells if not isinstance(cell, Markup)]
    if all(map(_FIGURE.fullmatch, texts)):
        return "figure"
    return "long" if max(map(len, texts)) >= _LONG_TEXT else ""


def picture(path: Path, caption: str) -> Markup:
    """A picture that is stored in the page. Where it is shrunk to fit, a click shows it at its own size."""
    kind, content = _small_enough(path)
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    zoomable = element("label", element("input", type="checkbox"), element("img", src=source, alt=path.name))
    return element("figure", element("figcaption", caption), zoomable)


def side_by_side(pictures: Iterable[Markup]) -> Markup:
    content = join(pictures)
    return element("div", content, class_="pictures") if content else content


def _small_enough(path: Path) -> tuple[str, bytes]:
    """The format and the bytes of a picture. A large one is encoded again, and shrunk until it fits."""
    if path.stat().st_size <= _PICTURE_BYTES:
        return "png" if path.suffix == ".png" else "jpeg", path.read_bytes()
    with Image.open(path) as stored:
        image = stored.convert("RGB")
    side = min(max(image.size), _PICTURE_SIDE)
    while True:
        image.thumbnail((side, side))
        content = io.BytesIO()
        image.save(content, "JPEG", quality=_JPEG_QUALITY)
        if content.tell() <= _PICTURE_BYTES:
            return "jpeg", content.getvalue()
        side = round(side * _SHRINKING)
