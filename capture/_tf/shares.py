"""A replica's share of a batch, as it is stored and as a step takes it, and batches made of chosen examples.

An example is a row on the first axis of each tensor whose first axis has the batch's length.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

import tensorflow as tf
from google.protobuf import json_format

from capture._core.errors import ReplayError
from capture._core.nests import Nest
from capture._store.replay import Share
from capture._tf import internals

#: The positional arguments of a step, and its keywords with their names.
Arguments = tuple[tuple[Nest, ...], tuple[tuple[str, Nest], ...]]


def encode(specs: Nest) -> str:
    """A nest of `tf.TypeSpec` and plain Python values as JSON. Raises `TypeError` for anything else."""
    leaves = tf.nest.flatten(specs, expand_composites=True)
    if any(isinstance(leaf, tf.TensorSpec) and leaf.dtype in (tf.resource, tf.variant) for leaf in leaves):
        raise TypeError("it takes an iterator, a dataset or a variable")
    try:
        return json.dumps(json_format.MessageToDict(internals.structure_coder.encode_structure(specs)))
    except internals.structure_coder.NotEncodableError:
        raise TypeError("it takes a Python object other than a number, a string or a container") from None


def decode(structure: str) -> Nest:
    if "jax" in json.loads(structure):
        raise ReplayError("The step was kept on the 'jax' back end. Set KERAS_BACKEND=jax to replay it.")
    empty = internals.structure_coder.encode_structure(None)
    return internals.structure_coder.decode_proto(json_format.Parse(structure, type(empty)()))


def arguments(share: Share) -> Arguments:
    specs, remaining = decode(share.structure), iter(share.tensors)
    leaves = [
        tf.constant(next(remaining), leaf.dtype) if isinstance(leaf, tf.TensorSpec) else leaf
        for leaf in tf.nest.flatten(specs, expand_composites=True)
    ]
    return tf.nest.pack_sequence_as(specs, leaves, expand_composites=True)  # type: ignore[no-any-return]


def keyed(nest: Nest) -> list[tuple[str, Nest]]:
    """Each leaf, with composite ones expanded, and the keys of the dicts around it."""
    paths = tf.__internal__.nest.yield_flat_paths(nest)
    return [
        ("/".join(key for key in path if isinstance(key, str)), part)
        for path, leaf in zip(paths, tf.nest.flatten(nest), strict=True)
        for part in tf.nest.flatten(leaf, expand_composites=True)
    ]


def size(share: Share) -> int:
    """How many examples it has. A step may also take what is no batch, such as class weights or a seed."""
    leaves = [leaf for leaf in tf.nest.flatten(arguments(share)) if _rows(leaf) is not None]
    sizes = [_rows(leaf) or 0 for leaf in leaves]
    pairs = zip(sizes, leaves, strict=True)
    return max(pairs, key=lambda pair: (sizes.count(pair[0]), pair[1].shape.rank > 1), default=(0,))[0]


def select(shares: Sequence[Share], rows: Sequence[Sequence[int]]) -> list[Share]:
    """A share like the first of `shares` for each list of `rows`, which count through all of them.

    Raises `ValueError` if their examples differ in shape.
    """
    sources, sizes = [tf.nest.flatten(arguments(share)) for share in shares], list(map(size, shares))
    try:
        pools = [
            _joined(leaves) if list(map(_rows, leaves)) == sizes else None
            for leaves in zip(*sources, strict=True)
        ]
    except (tf.errors.InvalidArgumentError, TypeError) as error:
        raise ValueError("the examples differ in shape") from error
    chosen = []
    for share, own, wanted in zip(shares, sources, rows, strict=False):
        leaves = [
            leaf if pool is None else _gather(pool, wanted) for leaf, pool in zip(own, pools, strict=True)
        ]
        structure = decode(share.structure)
        specs = [
            tf.type_spec_from_value(leaf)
            if tf.is_tensor(leaf) and not spec.is_compatible_with(leaf)
            else spec
            for spec, leaf in zip(tf.nest.flatten(structure), leaves, strict=True)
        ]
        parts = tf.nest.flatten(leaves, expand_composites=True)
        tensors = [internals.as_array(part) for part in parts if isinstance(part, tf.Tensor)]
        chosen.append(Share(encode(tf.nest.pack_sequence_as(structure, specs)), tensors))
    return chosen


def _rows(leaf: Nest) -> int | None:
    if isinstance(leaf, tf.RaggedTensor):
        return int(leaf.nrows())
    if isinstance(leaf, tf.SparseTensor):
        return int(leaf.dense_shape[0])
    return leaf.shape[0] if isinstance(leaf, tf.Tensor) and leaf.shape.rank else None


def _joined(leaves: Sequence[Nest]) -> Nest:
    if len(leaves) == 1:
        return leaves[0]
    if isinstance(leaves[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(leaves), expand_nonconcat_dims=True)
    return tf.concat(leaves, 0)


def _gather(leaf: Nest, rows: Sequence[int]) -> Nest:
    if isinstance(leaf, tf.SparseTensor):
        each = tf.sparse.split(leaf, int(leaf.dense_shape[0]), 0)
        return _joined([each[row] for row in rows])
    return tf.gather(leaf, tf.constant(rows, tf.int64))
