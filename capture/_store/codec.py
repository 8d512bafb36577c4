"""How values become bytes and back: their dtypes, Zarr v3 chunks, and the packing of strings, ragged and sparse values.

Records and the steps that are kept for replay both go through here. The `zarr` package reads the result, but we don't
use it: it writes more slowly (benchmarks/writing.py), reads a missing chunk as zeros, and would run whichever codec a
stranger's metadata names.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from crc32c import crc32c
from numpy.lib import format as npy

from capture._core.record import Array, Ragged, Sparse
from capture._store import layout
from capture._store.files import Files, Pieces, Write

_ZARR = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")
_NARROW = re.compile(r"bfloat16|float[468]_e\w+|u?int[124]")


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The dtype of a value that is read back. Quantized integers come back as plain ones."""
    if name == "string":
        return np.dtype(object)
    if _ZARR.fullmatch(name.removeprefix("q")):
        return np.dtype(name.removeprefix("q"))
    if _NARROW.fullmatch(name) and hasattr(ml_dtypes, name):
        narrow: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return narrow
    raise ValueError(f"the dtype {name!r} is not known")


def portable_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Arrow, pandas and plain NumPy have no bfloat16 or the like, so those widen, exactly."""
    if not _NARROW.fullmatch(dtype.name):
        return dtype
    return np.dtype(np.float32 if "float" in dtype.name else np.int8)


@functools.cache
def stored_dtype(name: str) -> np.dtype[Any]:
    """The dtype in Zarr: the same, or where Zarr has none, the unsigned integer that holds its bits."""
    dtype = numpy_dtype(name)
    return dtype if _ZARR.fullmatch(dtype.name) else np.dtype(f"u{dtype.itemsize}")


Value = Array | Ragged | Sparse


def dense(value: Array | Sparse) -> Array:
    return value.to_dense() if isinstance(value, Sparse) else value


def stored_elements(value: Value) -> Array:
    """A value's elements as they are stored. A sparse value has one for each index, even one that repeats."""
    return value if isinstance(value, np.ndarray) else value.values


def pack(value: Value, dtype: str) -> bytes:
    """A value that is no plain array, as bytes: its parts as `.npy` files, one after another."""
    items = stored_elements(value)
    if dtype == "string":
        strings = [item.encode() if isinstance(item, str) else item for item in items.flat]
        lengths = np.array([len(item) for item in strings], np.int64).reshape(items.shape)
        parts = [lengths, np.frombuffer(b"".join(strings), np.uint8)]
    else:
        parts = [items.view(stored_dtype(dtype))]
    if isinstance(value, Ragged):
        parts += value.row_splits
    elif isinstance(value, Sparse):
        parts.append(value.indices)
    out = io.BytesIO()
    for part in parts:
        npy.write_array(out, np.asarray(part, order="C"), allow_pickle=False)
    return out.getvalue()


def unpack(data: bytes, kind: str, dtype: str, shape: tuple[int, ...]) -> Value:
    """The value that `pack` was given. `kind`, `dtype` and `shape` are those of its index row."""
    source, parts = io.BytesIO(data), []
    while source.tell() < len(data):
        parts.append(npy.read_array(source, allow_pickle=False))
    if dtype == "string":
        lengths, text, *rest = parts
        items = split_strings(lengths, text)
    else:
        first, *rest = parts
        items = first.view(numpy_dtype(dtype))
    if kind == "ragged":
        return Ragged(items, tuple(rest))
    if kind == "sparse":
        (indices,) = rest
        return Sparse(indices, items, shape)
    return items


def split_strings(lengths: Array, text: Array) -> Array:
    """An array of `bytes`, from the length of each and all their bytes in a row."""
    joined, items = text.tobytes(), np.empty(lengths.size, object)
    items[:] = [joined[start:stop] for start, stop in itertools.pairwise([0, *np.cumsum(lengths).tolist()])]
    return items.reshape(lengths.shape)


_CODECS: dict[str | None, list[dict[str, Any]]] = {
    None: [],
    "zstd": [{"name": "zstd", "configuration": {"level": 1, "checksum": False}}],
    "lz4": [
        {
            "name": "blosc",
            "configuration": {"cname": "lz4", "clevel": 5, "shuffle": "noshuffle", "blocksize": 0},
        }
    ],
}
_LARGEST_COMPRESSED = 2**31 - 64  # Blosc's limit
_WHOLE_ARRAY_CHUNK = 8 << 20  # bytes at most, in `write_array`


@dataclass(frozen=True)
class Grid:
    """How an array of shape `(rows, *tail)` is cut into chunks of whole rows."""

    path: str
    dtype: str
    tail: tuple[int, ...]
    chunk_rows: int
    compression: str | None

    @property
    def row_bytes(self) -> int:
        return math.prod(self.tail) * stored_dtype(self.dtype).itemsize

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def _codec(self) -> str | None:
        return self.compression if self.chunk_bytes <= _LARGEST_COMPRESSED else None

    def key(self, chunk: int) -> str:
        return f"{self.path}/c.{chunk}{'.0' * len(self.tail)}"

    def metadata(self, rows: int, name: str, dimensions: tuple[str, ...]) -> bytes:
        stored = stored_dtype(self.dtype)
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [rows, *self.tail],
            "data_type": stored.name,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [self.chunk_rows, *self.tail]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0, 0]}.get(stored.kind, 0),
            "codecs": _codecs(self._codec),
            "dimension_names": dimensions,
            "attributes": {"name": name, "dtype": self.dtype},
        }
        return json.dumps(document).encode()

    def encode(self, pieces: Pieces) -> Pieces:
        """The file for a chunk's bytes. Without compression it copies none of them."""
        if self._codec:
            pieces = [_compressor(self._codec).encode(b"".join(pieces))]
        checksum = 0
        for piece in pieces:
            checksum = crc32c(piece, checksum)
        return [*pieces, checksum.to_bytes(4, "little")]

    def read(self, files: Files, chunk: int) -> Array:
        return _read_chunk(files, self.key(chunk), self.chunk_bytes, self._codec)


def read_grid(files: Files, path: str) -> Grid:
    """That of an array of records, whose chunks are then read one at a time."""
    with _metadata(files, path) as (document, (chunk_rows, *tail), compression):
        grid = Grid(path, document["attributes"]["dtype"], tuple(tail), chunk_rows, compression)
        if stored_dtype(grid.dtype).name != document["data_type"]:
            raise ValueError
        return grid


def write_array(files: Files, path: str, elements: Array, name: str) -> list[str]:
    """Stores the elements as a flat array, in one go. Returns the names of its files."""
    data = np.ascontiguousarray(elements).reshape(-1).view(np.uint8)
    count = -(-len(data) // _WHOLE_ARRAY_CHUNK)
    # Chunks of even length, so that the last needs next to no padding.
    grid = Grid(path, elements.dtype.name, (), -(-elements.size // count) if count else 1, None)
    writes = [
        Write(f"{path}/{layout.METADATA}", [grid.metadata(elements.size, name, ("element",))], unnamed=True)
    ]
    for chunk in range(count):
        piece = data[chunk * grid.chunk_bytes :][: grid.chunk_bytes]
        writes.append(
            Write(grid.key(chunk), grid.encode([piece, bytes(grid.chunk_bytes - len(piece))]), unnamed=True)
        )
    files.write_all(writes)
    return [write.key.removeprefix(f"{path}/") for write in writes]


def read_array(files: Files, path: str, dtype: str) -> Array:
    """A whole array. Its chunks may be cut along any axes, as those of format 2's kept steps are."""
    with _metadata(files, path) as (document, chunk_shape, compression):
        separator = {".": ".", "/": "/"}[document["chunk_key_encoding"]["configuration"]["separator"]]
        out = np.empty(document["shape"], numpy_dtype(dtype))
        counts = [-(-extent // size) for extent, size in zip(out.shape, chunk_shape, strict=True)]
        if stored_dtype(dtype).name != document["data_type"]:
            raise ValueError
    for place in np.ndindex(*counts) if out.size else ():
        key = separator.join([f"{path}/c", *map(str, place)])
        chunk = _read_chunk(files, key, math.prod(chunk_shape) * out.itemsize, compression)
        region = tuple(slice(n * size, (n + 1) * size) for n, size in zip(place, chunk_shape, strict=True))
        out[region] = chunk.view(out.dtype).reshape(chunk_shape)[tuple(map(slice, np.shape(out[region])))]
    return out


@contextlib.contextmanager
def _metadata(files: Files, path: str) -> Iterator[tuple[dict[str, Any], list[int], str | None]]:
    """An array's metadata, its chunks' shape and its compression. What the block can't make sense of is damage."""
    key = f"{path}/{layout.METADATA}"
    try:
        document = layout.read_json(files, key)
    except FileNotFoundError:
        raise layout.damaged(files, key, "the run names this array, and it is missing") from None
    try:
        chunk_shape = [int(n) for n in document["chunk_grid"]["configuration"]["chunk_shape"]]
        first, *rest = document["codecs"]
        (compression,) = (name for name in _CODECS if _codecs(name)[1:] == rest)
        # The `zarr` package gives elements of one byte no byte order.
        if first not in (_codecs(None)[0], {"name": "bytes"}) or min(chunk_shape, default=1) < 1:
            raise ValueError
        yield document, chunk_shape, compression
    except (KeyError, TypeError, ValueError, AttributeError, MemoryError):
        raise layout.damaged(files, key, "it does not describe an array that capture wrote") from None


def _read_chunk(files: Files, key: str, nbytes: int, compression: str | None) -> Array:
    """A chunk's bytes, checked."""
    try:
        data = files.read(key)
    except FileNotFoundError:
        raise layout.damaged(files, key, "the run names this chunk, and it is missing") from None
    body = np.frombuffer(data, np.uint8)[:-4]
    if len(data) <= 4 or crc32c(body.data) != int.from_bytes(data[-4:], "little"):
        raise layout.damaged(files, key, "its checksum does not match")
    if compression:
        try:
            body = _compressor(compression).decode(body, np.zeros(nbytes, np.uint8))
        except (RuntimeError, ValueError) as error:
            raise layout.damaged(files, key, f"it does not decompress ({error})") from None
    if len(body) != nbytes:
        raise layout.damaged(files, key, f"it holds {len(body)} bytes, not {nbytes}")
    return body


def _codecs(compression: str | None) -> list[dict[str, Any]]:
    return [
        {"name": "bytes", "configuration": {"endian": "little"}},
        *_CODECS[compression],
        {"name": "crc32c"},
    ]


def _compressor(compression: str) -> Any:
    import numcodecs

    return numcodecs.Zstd(1) if compression == "zstd" else numcodecs.Blosc("lz4", 5, shuffle=0)
