"""A batch as it is stored for replay and as a step takes it, and batches made of chosen examples.

A share is one process's rows of the batch. An example is a row of each array whose first axis has the batch's length.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from capture._core.errors import ReplayError
from capture._core.nests import Nest, leaves
from capture._jax import values
from capture._jax.internals import Array
from capture._store.replay import Share

_ARRAY = "array"


def encode(data: Nest) -> tuple[str, list[Array]]:
    """Its structure as JSON, and its arrays. Raises `TypeError` if it holds anything else."""

    def outline(part: Nest) -> Any:
        if isinstance(part, Mapping):
            return {"dict": [[key, outline(one)] for key, one in part.items()]}
        if type(part) in (list, tuple):
            return {type(part).__name__: list(map(outline, part))}
        if part is not None and not values.is_tensor(part):
            raise TypeError(f"its batch holds a {type(part).__name__}")
        return None if part is None else _ARRAY

    return json.dumps({"jax": outline(data)}), [leaf for leaf in leaves(data) if leaf is not None]


def batch_of(shares: Sequence[Share]) -> Nest:
    """The whole batch, with the rows of each process in turn."""
    if "jax" not in (structure := json.loads(shares[0].structure)):
        raise ReplayError(
            "The step was kept on the 'tensorflow' back end. Set KERAS_BACKEND=tensorflow to replay it."
        )

    def filled(part: Any, arrays: Iterator[Array]) -> Nest:
        if not isinstance(part, dict):
            return None if part is None else jax.device_put(next(arrays))
        ((kind, items),) = part.items()
        if kind == "dict":
            return {key: filled(one, arrays) for key, one in items}
        return (list if kind == "list" else tuple)(filled(one, arrays) for one in items)

    return filled(structure["jax"], iter(_joined(shares)))


def size(share: Share) -> int:
    """How many examples it has: the commonest length of a first axis."""
    lengths = [len(array) for array in share.tensors if array.ndim]
    return max(lengths, key=lengths.count, default=0)


def select(shares: Sequence[Share], rows: Sequence[Sequence[int]]) -> list[Share]:
    if len({share.structure for share in shares}) > 1:
        raise ValueError("the examples differ in structure")
    pools, count = _joined(shares), sum(map(size, shares))
    return [
        Share(shares[0].structure, [one[list(own)] if one.shape[:1] == (count,) else one for one in pools])
        for own in rows
    ]


def _joined(shares: Sequence[Share]) -> list[Array]:
    sizes = [(size(share),) for share in shares]
    return [
        np.concatenate(arrays) if [one.shape[:1] for one in arrays] == sizes else arrays[0]
        for arrays in zip(*(share.tensors for share in shares), strict=True)
    ]
