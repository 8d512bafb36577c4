"""Text for terminals, pipes and programs."""

from __future__ import annotations

import json
import math
import numbers
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    import pandas as pd

OK, FOUND, TROUBLE = 0, 1, 2


def printable(text: str) -> str:
    """Control characters spelled out, so that a name can't move the cursor or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "") -> None:
    print(printable(text))


def paragraph(text: str, file: TextIO | None = None) -> None:
    """Wrapped on a terminal. In a pipe it stays one line, for grep."""
    file = file or sys.stdout
    width = min(shutil.get_terminal_size().columns, 110) if file.isatty() else sys.maxsize
    wrapper = textwrap.TextWrapper(width, subsequent_indent="    ", break_on_hyphens=False)
    print(wrapper.fill(printable(text)), file=file)


def complain(problem: BaseException | str, kind: str = "error") -> None:
    text = str(problem.args[0] if isinstance(problem, KeyError) and problem.args else problem)
    print(f"capture: {kind}:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def rows_of(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Plain Python values, with `None` for a missing integer."""
    return [{str(key): value for key, value in row.items()} for row in frame.to_dict("records")]


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Aligned columns under the rows' keys, with numbers to the right."""
    if not rows:
        return
    columns = []
    for key in rows[0]:
        cells = [key, *(_cell(row[key]) for row in rows)]
        pad = str.ljust if any(isinstance(row[key], str) for row in rows) else str.rjust
        width = max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def print_json(document: object) -> None:
    print(json.dumps(_strict(document), indent=2, allow_nan=False))


def print_json_list(items: Iterable[object]) -> None:
    """A JSON list, one item to a line, that is never all in memory."""
    opening = "["
    for item in items:
        print(opening, json.dumps(_strict(item), allow_nan=False), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def _strict(value: object) -> object:
    """JSON has no NaN or Inf. They become the strings that `float()` and JavaScript's `Number()` read."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, complex):
        return _strict([value.real, value.imag])
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value
