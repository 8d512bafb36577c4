"""What a tap holds, such as a weight or a gradient, by which checks, `diff` and the page decide how to treat it.

A record stores its role. Runs of format 1 have none, so there it is told from the tap's name.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from capture._store.values import parse_shape

#: What `describe` needs of the index.
ROLE_COLUMNS = ("name", "role", "dtype", "shape")

#: Weights that mix their inputs. Unlike a bias or a gain, each starts at a scale that means something.
_MATRICES = frozenset({"kernel", "recurrent_kernel", "depthwise_kernel", "pointwise_kernel", "embeddings"})
_VECTORS = frozenset({"bias", "gamma", "beta", "alpha"})
#: Variables that no optimizer trains. They may stand still, and may differ between replicas.
_BOOKKEEPING = frozenset(
    {"moving_mean", "moving_variance", "mean", "variance", "count", "seed_generator_state"}
)


class Role(enum.Enum):
    INPUT = "input"
    BATCH = "batch"
    PREACTIVATION = "preactivation"
    ACTIVATION = "activation"
    ATTENTION = "attention"
    LOSS = "loss"
    WEIGHT = "weight"
    BOOKKEEPING = "bookkeeping"
    GRADIENT = "gradient"
    WEIGHT_GRADIENT = "weight gradient"
    UPDATE = "update"
    LEARNING_RATE = "learning rate"
    SAMPLE = "sample"
    UNKNOWN = "tap"


GRADIENTS = (Role.GRADIENT, Role.WEIGHT_GRADIENT)
OF_WEIGHTS = (Role.WEIGHT, Role.WEIGHT_GRADIENT, Role.UPDATE)

#: Any other stored role, such as one that a later version adds, is `UNKNOWN`.
_STORED = {
    "tap_grad": Role.GRADIENT,
    "input": Role.INPUT,
    "output": Role.ACTIVATION,
    "output_grad": Role.GRADIENT,
    "preactivation": Role.PREACTIVATION,
    "state": Role.ACTIVATION,
    "attention": Role.ATTENTION,
    "weight": Role.WEIGHT,
    "non_trainable": Role.BOOKKEEPING,
    "weight_grad": Role.WEIGHT_GRADIENT,
    "update": Role.UPDATE,
    "slot": Role.BOOKKEEPING,
    "x": Role.INPUT,
    "y": Role.BATCH,
    "sample_weight": Role.BATCH,
    "y_pred": Role.BATCH,
    "loss": Role.LOSS,
    "id": Role.BOOKKEEPING,
    "log": Role.BOOKKEEPING,
    "learning_rate": Role.LEARNING_RATE,
    "sample": Role.SAMPLE,
    "mask": Role.BOOKKEEPING,
}


@dataclass(frozen=True)
class TapInfo:
    role: Role
    stored_role: str | None
    dtype: str
    shape: tuple[int, ...]  # of one of its records
    is_loss: bool  # also a hand-made tap that is named so, which keeps the rules of its own role
    is_bias: bool  # a bias or a gain, or the gradient or update of one
    is_data: bool  # the model's own input


def first_rows(tables: Iterable[pa.Table]) -> dict[str, dict[str, Any]]:
    """For each tap, the `ROLE_COLUMNS` of one record. One with a role wins, as in a resumed run of format 1."""
    rows: dict[str, dict[str, Any]] = {}
    for table in tables:
        for row in table.group_by(ROLE_COLUMNS, use_threads=False).aggregate([]).to_pylist():
            if row["role"] or row["name"] not in rows:
                rows[row["name"]] = row
    return rows


def describe(rows: Mapping[str, Mapping[str, Any]], taps: Container[str]) -> dict[str, TapInfo]:
    """What each of these taps holds, in a run that has `taps`."""
    roles = {name: _role(name, rows, taps) for name in rows}
    shapes = {name: parse_shape(row["shape"]) for name, row in rows.items()}
    layers: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, role in roles.items():
        if role in OF_WEIGHTS:
            layers[_weight_of(name, role).rpartition("/")[0]][_weight_of(name, role)] = shapes[name]
    found = {}
    for name, row in rows.items():
        role, stored, shape = roles[name], row["role"], shapes[name]
        if stored is None:
            bias = name.removesuffix("/grad").removesuffix("/update").rpartition("/")[2] in _VECTORS
            data = role is Role.INPUT and "/batch/x/" in f"/{name}/"
        else:
            weight = _weight_of(name, role)
            layer, _, leaf = weight.rpartition("/")
            others = [other for each, other in layers[layer].items() if layer and each != weight]
            bias, data = role in OF_WEIGHTS and _is_bias(leaf, shape, others), stored == "x"
        # A scalar, or a number for each example or for each of its tokens.
        loss = role is Role.LOSS or (stored == "tap" and _is_named_loss(name) and len(shape) <= 2)
        found[name] = TapInfo(role, stored, row["dtype"], shape, loss, bias, data)
    return found


def _role(name: str, rows: Mapping[str, Mapping[str, Any]], taps: Container[str]) -> Role:
    stored = rows[name]["role"]
    if stored is None:
        return role_of(name, taps)
    if stored == "tap_grad" and rows.get(name.removesuffix("/grad"), {}).get("role") == "weight":
        return Role.WEIGHT_GRADIENT
    return _STORED.get(stored, Role.UNKNOWN)


def _weight_of(name: str, role: Role) -> str:
    return name if role is Role.WEIGHT else name.rpartition("/")[0]


def _is_bias(leaf: str, shape: tuple[int, ...], others: Sequence[tuple[int, ...]]) -> bool:
    """`others` are the shapes of the layer's other weights."""
    if len(shape) <= 1 or (len(shape) > 2 and set(shape[:-1]) == {1}):
        return True
    # Attention's bias has the last axes of its kernel.
    if any(len(other) > len(shape) and other[-len(shape) :] == shape for other in others):
        return True
    # No shape tells a GRU's bias, or a gain over several axes, from a kernel. Keras's own name settles it.
    return leaf in _VECTORS and any(len(other) > 1 and other[-1] == shape[-1] for other in others)


def _is_named_loss(name: str) -> bool:
    leaf = name.rpartition("/")[2]
    return leaf == "loss" or leaf.endswith("_loss") or "/batch/loss/" in f"/{name}"


def role_of(name: str, taps: Container[str]) -> Role:
    """The role of a tap that was stored with none. The names are those that `capture.watch` gives."""
    parent, _, leaf = name.rpartition("/")
    if parent and leaf == "grad":
        return Role.WEIGHT_GRADIENT if role_of(parent, taps) is Role.WEIGHT else Role.GRADIENT
    if parent and leaf == "update":
        return Role.UPDATE
    if _is_named_loss(name):
        return Role.LOSS
    if leaf == "input" or "/batch/x/" in f"/{name}/":
        return Role.INPUT
    if any(f"/batch/{part}/" in f"/{name}/" for part in ("y", "y_pred", "sample_weight")):
        return Role.BATCH
    if leaf in _BOOKKEEPING:
        return Role.BOOKKEEPING
    if leaf in _MATRICES or leaf in _VECTORS or f"{name}/update" in taps:
        return Role.WEIGHT
    if leaf == "output" or parent.endswith("/output") or name.endswith("/state/h"):
        return Role.ACTIVATION
    return {"preactivation": Role.PREACTIVATION, "attention": Role.ATTENTION}.get(leaf, Role.UNKNOWN)
