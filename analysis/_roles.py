"""What a tap holds, told from its name. The names are those that `capture.watch` gives."""

from __future__ import annotations

import enum
from collections.abc import Container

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
    UNKNOWN = "tap"


def role_of(name: str, taps: Container[str]) -> Role:
    """The role of the tap `name` in a run that has these `taps`."""
    parent, _, leaf = name.rpartition("/")
    if parent and leaf == "grad":
        return Role.WEIGHT_GRADIENT if role_of(parent, taps) is Role.WEIGHT else Role.GRADIENT
    if parent and leaf == "update":
        return Role.UPDATE
    if leaf == "loss" or leaf.endswith("_loss") or "/batch/loss/" in f"/{name}":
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


def is_vector(name: str) -> bool:
    """Whether the tap is a bias or a gain, or the gradient or update of one."""
    return name.removesuffix("/grad").removesuffix("/update").rpartition("/")[2] in _VECTORS
