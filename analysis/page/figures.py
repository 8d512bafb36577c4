"""`run.plot`: the page's plots as Plotly figures.

Each is drawn from the document that the page's scripts are given for it, so the two show the same numbers.
"""

from __future__ import annotations

import base64
import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from capture._analysis.page import Document, plots, records
from capture._analysis.page.summary import modes_of
from capture._analysis.read.history import History
from capture._analysis.read.roles import GRADIENTS, Role
from capture._analysis.read.run import Run
from capture._core.errors import StoreError
from capture._core.record import MODES, Array
from capture._store.index import STATISTICS

#: The colours of plots.js.
_MODE_COLORS = {"train": "59,120,216", "eval": "232,132,44", "predict": "46,158,107", "other": "138,99,201"}
_SIGNED = [[0, "#2563c9"], [0.5, "#f4f4f4"], [1, "#b8700a"]]
_RED, _GREY, _CLEAR = "#e0352b", "#b4bac4", "rgba(0,0,0,0)"
_STEP_WORDS = {
    "train": "training step",
    "eval": "validation step",
    "predict": "prediction step",
    "other": "step",
}
_ACROSS = 4  # panels


def figure(run: Run, names: Sequence[str], where: Mapping[str, Any]) -> go.Figure:
    history = History(run, names, where, extremes=True)
    history.update()
    if not history.taps:
        why = (
            "They kept only fingerprints." if history.fingerprinted else "`run.overview()` lists their steps."
        )
        raise ValueError(
            f"No record of {', '.join(map(repr, names[:3]))} has statistics under these filters. {why}"
        )
    if len(history.taps) > 1:
        return _map(history)
    (label,) = history.taps
    mode = modes_of(history, label)[0]
    total = history.trends[label, mode].total()
    if total["first_step"][0] == total["last_step"][0] and history.taps[label].shape:
        name, backward = history.sources[label]
        own = {"backward": history.passes_of(backward), **where, "mode": mode}
        if (picture := _record(run, name, history.taps[label].role, own)) is not None:
            return picture
    return _curves(history, label)


def _styled(made: go.Figure, title: str, **layout: Any) -> go.Figure:
    """It has a background of its own, so it is as readable in a dark notebook."""
    margin = {"l": 60, "r": 20, "t": 70, "b": 45}
    made.update_layout(
        {"template": "plotly_white", "height": 380, "margin": margin, "title": _text(title)} | layout
    )
    return made.update_yaxes(exponentformat="e")


def _text(text: str) -> str:
    """Plotly reads some HTML in its labels, and LaTeX between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def _columns(document: Document) -> dict[str, Array]:
    return {key: np.array(values, float) for key, values in document.items() if isinstance(values, list)}


def _curves(history: History, label: str) -> go.Figure:
    every = [plots.series(history, label, mode) for mode in modes_of(history, label)]
    # Only validation that knows its training step shares the axis of training.
    shown = every[:1] + [one for one in every[1:] if one["placed"] and every[0]["mode"] == "train"]
    made = go.Figure([trace for one in shown for trace in _traces(one, is_loss=history.taps[label].is_loss)])
    known = np.concatenate([[], *(one.y[~np.isnan(one.y)] for one in made.data if one.yaxis is None)])
    merged = any(max(one["all"]["records"]) > 1 for one in shown)
    return _styled(
        made,
        label + " (a point merges several records)" * merged,
        xaxis_title=_STEP_WORDS["train" if shown[0]["placed"] else shown[0]["mode"]],
        yaxis_type="log" if len(known) and 0 < known.min() < known.max() / 30 else "linear",
        yaxis2={"overlaying": "y", "range": [0, 1], "visible": False},
        showlegend=True,
    )


def _traces(series: Document, *, is_loss: bool) -> Iterator[go.Scatter]:
    """The mean, a band that has each extreme at its own step, and a cross for each NaN or Inf."""
    points, mode = _columns(series["all"]), series["mode"]
    color, name = _MODE_COLORS[mode], "validation" if mode == "eval" else mode
    middle, first = points["x"] + points["until"] / 2, points["x"] + points["first"]

    def place(key: str) -> Array:
        own = first + np.nan_to_num(points.get(f"{key}_step", 0))
        return middle if series["placed"] else own

    edges = {"lowest": "mean_low", "highest": "mean_high"} if is_loss else {"min": "min", "max": "max"}
    for (word, key), fill in zip(edges.items(), ("none", "tonexty"), strict=True):
        if key in points:
            yield go.Scatter(
                x=place(key),
                y=points[key],
                name=f"{name}, {word}",
                mode="lines",
                line={"color": f"rgba({color},0.6)", "width": 0.7},
                fill=fill,
                fillcolor=f"rgba({color},0.15)",
                legendgroup=name,
                showlegend=False,
            )
    form = "lines+markers" if len(middle) < 30 else "lines"
    line = {"color": f"rgb({color})", "width": 1.6}
    yield go.Scatter(x=middle, y=points["mean"], name=f"{name}, mean", mode=form, line=line, legendgroup=name)
    faulty = ~np.isnan(points["faulty_step"])
    expected = ~np.isnan(points["nonfinite_step"]) & ~faulty
    for words, key, marked, tint in (
        ("NaN or Inf", "faulty", faulty, _RED),
        ("expected NaN or Inf", "nonfinite", expected, _GREY),
    ):
        if marked.any():
            yield go.Scatter(
                x=place(key)[marked],
                y=np.full(marked.sum(), 0.97),
                yaxis="y2",
                name=f"{name}, {words}",
                mode="markers",
                marker={"symbol": "x", "size": 8, "color": tint},
                hoverinfo="x+name",
            )


def _map(history: History) -> go.Figure:
    mode = min((mode for _, mode in history.trends), key=MODES.index)
    labels = [label for label in history.taps if (label, mode) in history.trends]
    of_change = all(history.taps[label].role in (*GRADIENTS, Role.UPDATE) for label in labels)
    found = plots.cells(history, plots.LayerMap("l2" if of_change else "rms", mode, labels))
    sizes, bad = np.full((2, len(labels), len(found["x"])), np.nan)
    for row, cells in enumerate(map(_columns, found["rows"])):
        columns = cells["column"].astype(int)
        sizes[row, columns] = cells["high"]
        unknown = np.isnan(cells["high"]) & ~np.isnan(cells["nonfinite_step"])
        bad[row, columns] = unknown | ~np.isnan(cells["faulty_step"])
    with np.errstate(all="ignore"):
        powers = np.where((sizes > 0) & (bad == 0), np.log10(sizes), np.nan)
    starts, measure = found["x"], "L2 norm" if of_change else "RMS"
    end = max(found["end"] + 1, 2 * starts[-1] - starts[max(len(starts) - 2, 0)])
    shared = {"x": np.array([*starts, end]) - 0.5, "y": list(map(_text, labels)), "hoverongaps": False}
    marks = np.where(bad == 1, 1, np.where(sizes == 0, 0, np.nan))
    known = powers[~np.isnan(powers)]
    ticks = np.unique(np.linspace(known.min(), known.max(), 4)) if len(known) else known
    colors = go.Heatmap(
        z=powers,
        customdata=sizes,
        colorscale="Viridis",
        colorbar={"tickvals": ticks, "ticktext": [f"{10**power:.3g}" for power in ticks], "thickness": 10},
        hovertemplate="%{y}<br>step %{x:,d}: %{customdata:.5g}<extra></extra>",
        **shared,
    )
    scale = [[0, _GREY], [1, _RED]]
    marked = go.Heatmap(z=marks, zmin=0, zmax=1, colorscale=scale, showscale=False, hoverinfo="x+y", **shared)
    return _styled(
        go.Figure([colors, marked]),
        f"The highest {measure} of a record. Grey is zero, red NaN or Inf",
        height=min(160 + 20 * len(labels), 900),
        xaxis={"title": _STEP_WORDS["train" if found["placed"] else mode], "showgrid": False},
        yaxis={"autorange": "reversed", "type": "category", "showgrid": False, "automargin": True},
    )


def _record(run: Run, name: str, role: Role, where: Mapping[str, Any]) -> go.Figure | None:
    """The record that the page opens at that step. `None` if it has only statistics."""
    selection = run._select(name, where, "histogram", *STATISTICS)
    row = records.chosen(selection, {}) or 0
    (record,) = records.listing(selection.take(np.array([row])), role, {0: 1})["records"]
    if "damage" in record or "problem" in record:
        raise StoreError(record["damage"]) if "damage" in record else ValueError(record["problem"])
    if (window := record.get("window")) is None:
        return None
    if "data" not in window or 0 in window["shape"]:
        raise ValueError(f"{name!r} holds no numbers to draw at that step. Read it with `run.records`.")
    if not window["axes"]:
        return None
    values = np.frombuffer(base64.b64decode(window["data"]), f"<{window['type']}").reshape(window["size"])
    names, color = window["names"], window["color"]
    ends = [low + size for low, size in zip(window["corner"], values.shape, strict=True)]
    places = [range(start, start + 1) for start in window["at"]]
    for axis, most in zip(window["axes"], window["shown"], strict=True):
        places[axis] = range(places[axis].start, min(places[axis].start + most, ends[axis]))
    order = [*reversed(window["axes"]), *([color["axis"]] if color else [])]
    if color:
        places[color["axis"]] = range(3)
    part = values[np.ix_(*(np.array(own) - low for own, low in zip(places, window["corner"], strict=True)))]
    part = np.moveaxis(part, order, range(len(order))).reshape([len(places[axis]) for axis in order])
    words = [f"{name} at {_STEP_WORDS[where['mode']]} {selection.table['step'][row]}"]
    words += [f"{key} {record[key]}" for key in records.KEYS if len(selection.table[key].unique()) > 1]
    words += [
        f"{names[axis]} {own[0]}{f' to {own[-1]}' * (len(own) > 1)} of {extent}"
        for axis, (own, extent) in enumerate(zip(places, window["shape"], strict=True))
        if len(own) < extent
    ]
    axes = [(_text(names[axis]), list(places[axis])) for axis in window["axes"]]
    made = _vector(part, *axes[0]) if len(axes) == 1 else _planes(part, axes, color)
    return _styled(made, ", ".join(words), height=made.layout.height or 380, showlegend=False)


def _vector(values: Array, title: str, places: list[int]) -> go.Figure:
    finite = np.isfinite(values)
    made = go.Figure(go.Bar(x=places, y=np.where(finite, values, np.nan)), {"xaxis_title": title})
    if len(bad := np.array(places)[~finite]):
        made.add_scatter(
            x=bad, y=0 * bad, name="NaN or Inf", mode="markers", marker={"symbol": "x", "color": _RED}
        )
    return made


def _planes(values: Array, axes: Sequence[tuple[str, list[int]]], color: Document | None) -> go.Figure:
    """All panels have one scale of colours, so that they can be compared."""
    (across, x), (down, y), *panels = axes
    titles = [f"{name} {place}" for name, places in panels for place in places]
    planes, finite = values if panels else values[None], values[np.isfinite(values)].astype(float)
    rows, columns = math.ceil(len(planes) / _ACROSS), min(len(planes), _ACROSS)
    made = make_subplots(rows, columns, subplot_titles=titles, x_title=across, y_title=down)
    for place, plane in enumerate(planes):
        cell, known = {"row": place // _ACROSS + 1, "col": place % _ACROSS + 1}, np.isfinite(plane)
        if color:
            levels = np.round(255 * (plane.astype(float) - color["low"]) / (color["high"] - color["low"]))
            pixels = np.where(known.all(-1, keepdims=True), levels, [224, 53, 43]).astype(np.uint8)
            made.add_image(z=pixels, x0=x[0], y0=y[0], hoverinfo="x+y", **cell)
            continue
        made.add_heatmap(z=np.where(known, plane, np.nan), x=x, y=y, coloraxis="coloraxis", name="", **cell)
        if not known.all():
            marks = {"zmin": 0, "zmax": 1, "colorscale": [[0, _CLEAR], [1, _RED]], "showscale": False}
            made.add_heatmap(z=(~known).astype(int), x=x, y=y, hoverinfo="skip", **marks, **cell)
    reach, signed = np.abs(finite).max(initial=0) or 1, (finite < 0).any()
    scale = {"cmin": -reach * signed, "cmax": reach, "colorscale": _SIGNED if signed else "Viridis"}
    made.update_annotations(font_size=12).update_yaxes(autorange="reversed")
    return made.update_layout(coloraxis=scale, height=180 + 200 * rows)
