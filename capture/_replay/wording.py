"""Puts the origin of a bad value into a `Cause`."""

from __future__ import annotations

import linecache
import os
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from capture._core.record import Array
from capture._core.replay import Cause, Share
from capture._core.statistics import statistics
from capture._replay.origins import Origin
from capture._replay.target import arguments_of

_PHASES = {"forward": "the forward pass", "backward": "the backward pass", "update": "the update"}
_MOST_EXAMPLES = 8  # in a message


def cause_of(
    step: int,
    origins: Sequence[Origin],
    shares: Sequence[Share],
    *,
    layer: str | None,
    variable: str | None,
    note: str,
) -> Cause:
    """`origins` are those of one op, on each replica where it went wrong. `variable` names what it read or reached."""
    origin, location = origins[0], origins[0].location
    sizes, owners = zip(*map(_examples, shares), strict=True)
    examples = sorted(
        {
            sum(sizes[: o.replica]) + row
            for o in origins
            for row in _rows(o, sizes[o.replica], owners[o.replica])
        }
    )

    if location.phase == "input":
        text = f"The batch holds {'a' if origin.kind == 'NaN' else 'an'} {origin.kind}"
    else:
        if origin.kind not in ("NaN", "Inf"):
            text = f"{origin.op} failed"
        elif origin.variable is not None:
            text = f"{origin.op} read the first {origin.kind}, which {variable!r} held as the step began"
        else:
            text = f"{origin.op} made the first {origin.kind}"
        text += f", in {_PHASES[location.phase]}" + (f" of the layer {layer!r}" if layer else "")
        text += f", for the variable {variable!r}" if variable and location.phase == "update" else ""
    if examples:
        more = f" and {len(examples) - _MOST_EXAMPLES} more" if len(examples) > _MOST_EXAMPLES else ""
        text += (
            f", for example{'s' * (len(examples) > 1)} {', '.join(map(str, examples[:_MOST_EXAMPLES]))}{more}"
        )
    lines = [f"Step {step}: {text}."]
    if location.source is not None:
        file, line = location.source
        lines.append(f"{os.path.basename(file)}:{line}  {linecache.getline(file, line).strip()}")
    lines += [] if origin.kind in ("NaN", "Inf") else [origin.kind]
    lines += [f"input {index}: {_describe(array)}" for index, array in enumerate(origin.inputs[:4])]
    source = location.source and ":".join(map(str, location.source))
    return Cause(
        step, origin.op, location.phase, layer, source, examples, "\n  ".join([*lines, *filter(None, [note])])
    )


def _examples(share: Share) -> tuple[int, list[Array]]:
    """How many it has, and for each ragged or sparse tensor, the example of each of its values."""
    shapes, owners = [], []
    for leaf in tf.nest.flatten(arguments_of(share)):
        if isinstance(leaf, tf.RaggedTensor):
            rows = np.arange(int(leaf.nrows()))
            shapes.append((len(rows), leaf.shape.rank))
            for ids in leaf.nested_value_rowids():
                rows = rows[ids.numpy()]
            owners.append(rows)
        elif isinstance(leaf, tf.SparseTensor):
            shapes.append((int(leaf.dense_shape[0]), leaf.shape.rank))
            owners.append(leaf.indices.numpy()[:, 0])
        elif isinstance(leaf, tf.Tensor) and leaf.shape.rank:
            shapes.append((leaf.shape[0], leaf.shape.rank))
    # A step may also take what is no batch, such as class weights or a seed.
    sizes = [size for size, _ in shapes]
    return max(shapes, key=lambda shape: (sizes.count(shape[0]), shape[1] > 1), default=(0, 0))[0], owners


def _rows(origin: Origin, size: int, owners: list[Array]) -> list[int]:
    """A first axis that is a multiple of the batch has each example's tokens or pixels in turn."""
    bad = origin.bad
    if bad is None or not bad.ndim or not size or origin.location.phase == "update":
        return []
    for rows in owners:
        if len(bad) == len(rows) != size:
            return rows[bad.reshape(len(bad), -1).any(axis=1)].tolist()  # type: ignore[no-any-return]
    return [] if len(bad) % size else np.flatnonzero(bad.reshape(size, -1).any(axis=1)).tolist()


def _describe(array: Array) -> str:
    if array.dtype == object:
        return f"strings of shape {array.shape}"
    if not array.ndim:
        return f"{array.dtype.name} {array}"
    found = statistics(array[None])[0]
    counts = [
        f"{found[column]:,} {word}"
        for column, word in (("zeros", "zero"), ("nans", "NaN"), ("infs", "Inf"))
        if found[column]
    ]
    extremes = [] if np.isnan(found["min"]) else [f"from {found['min']:.4g} to {found['max']:.4g}"]
    return ", ".join([f"{array.dtype.name} {array.shape}", *extremes, *counts])
