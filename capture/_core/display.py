"""The HTML with which results show in a notebook.

All that is passed here is text, unless it is `Html` that was made here. Nothing sets a colour of text or of the
background, so the notebook's own theme applies, and nothing is loaded.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import Literal

Tone = Literal["bad", "good", "unsure", "plain"]
_EDGES = {"bad": "#e0352b", "good": "#2e9e6b", "unsure": "#d99a1e", "plain": "#8a93a3"}
_MOST_ROWS = 50


class Html(str):
    """Markup, which is not escaped again."""


def _element(tag: str, parts: Iterable[object], style: str = "", attributes: str = "") -> Html:
    inner = "".join(part if isinstance(part, Html) else html.escape(str(part)) for part in parts)
    styled = f' style="{style}"' * bool(style)
    return Html(f"<{tag}{attributes}{styled}>{inner}</{tag}>")


def panel(tone: Tone, *parts: object) -> Html:
    # Without these classes, Jupyter would typeset what lies between two dollar signs.
    style = f"border-left:4px solid {_EDGES[tone]};padding:2px 12px;margin:6px 0;overflow-wrap:anywhere"
    return _element("div", parts, style, ' class="tex2jax_ignore mathjax_ignore"')


def line(*parts: object) -> Html:
    return _element("div", parts, "margin:3px 0")


def bold(*parts: object) -> Html:
    return _element("b", parts)


def code(text: object) -> Html:
    return _element(
        "span", [text], "font-family:monospace;white-space:pre-wrap;background:#8882;padding:1px 4px"
    )


def fold(title: str, *parts: object) -> Html:
    return _element("details", [_element("summary", [title], "display:list-item;cursor:pointer"), *parts])


def table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> Html:
    """The first rows, and how many more there are."""

    def row(tag: str, cells: Iterable[object]) -> Html:
        return _element("tr", (_element(tag, [cell], "text-align:left;padding:2px 8px") for cell in cells))

    body = _element("tbody", (row("td", cells) for cells in rows[:_MOST_ROWS]))
    more = [line(f"and {len(rows) - _MOST_ROWS:,} more")] * (len(rows) > _MOST_ROWS)
    return _element("div", [_element("table", [_element("thead", [row("th", heads)]), body]), *more])
