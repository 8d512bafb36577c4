"""What a value's fingerprint is, computed with NumPy. `_tf/reductions.py` computes the same on the device.

Each element's bits are a number, which is multiplied by an odd key for its place. The products are added modulo
2**64. No order of addition changes that sum, so it is the same on every device.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from capture._core.record import Array, Ragged, Sparse

#: Elements are laid in rows of this length. A place's key is that of its row times that of its column.
COLUMNS = 128
COLUMN_KEYS = np.frombuffer(hashlib.shake_128(b"capture").digest(8 * COLUMNS), "<i8") | 1
#: 2**64 over the golden ratio, as a signed number.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64

_PIECE = 1 << 18  # elements widened at a time


def fingerprint(value: Array | Ragged | Sparse) -> int:
    """A 64-bit digest of the value's bits, in order."""
    if isinstance(value, Ragged):
        return _of_parts([value.values, *(splits.astype(np.int64) for splits in value.row_splits)])
    if isinstance(value, Sparse):
        return _of_parts([value.values, value.indices.astype(np.int64)])
    if value.dtype == object:
        lengths = np.array([len(item) for item in value.flat], np.int64)
        return _of_parts([lengths, np.frombuffer(b"".join(value.flat), np.uint8)])
    return fingerprint_of_pieces([value])


def fingerprint_of_pieces(pieces: Iterable[Array]) -> int:
    """That of a dense value whose elements come a few at a time."""
    total = count = 0
    for piece in pieces:
        width = piece.itemsize // 2 if piece.dtype.kind == "c" else piece.itemsize
        bits = np.ascontiguousarray(piece).reshape(-1).view(f"u{width}")
        for start in range(0, len(bits), _PIECE):
            total += _weighted_sum(bits[start : start + _PIECE], count + start)
        count += len(bits)
    return int(finish(np.array([total % 2**64], np.uint64), count)[0])


def finish(sums: Array, count: int) -> Array:
    """Fingerprints from the sums of records of `count` elements. Zeros add nothing to a sum, so the count goes in."""
    return sums.astype(np.uint64) + np.uint64((count + 1) * GOLDEN % 2**64)


def _weighted_sum(bits: Array, first: int) -> int:
    row, column = divmod(first, COLUMNS)
    rows = -(-(column + len(bits)) // COLUMNS)
    words = np.zeros(rows * COLUMNS, np.uint64)
    words[column : column + len(bits)] = bits
    if bits.itemsize == 8:  # or two changes of the top bit would cancel
        words ^= words >> np.uint64(32)
    keys = np.arange(row + 1, row + rows + 1, dtype=np.int64) * GOLDEN
    return int(words.view(np.int64).reshape(rows, COLUMNS) @ COLUMN_KEYS @ (keys ^ keys >> 32 | 1))


def _of_parts(parts: list[Array]) -> int:
    return fingerprint(np.array(list(map(fingerprint, parts)), np.uint64))
