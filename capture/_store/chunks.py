"""The Zarr v3 arrays that hold values: their metadata, and the bytes of a chunk.

The `zarr` package reads these, but we don't go through it. It writes more slowly (benchmarks/writing.py),
and would read a missing one as zeros, and run whichever codec a stranger's metadata names.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from crc32c import crc32c

from capture._core.record import Array
from capture._store import layout
from capture._store.dtypes import stored_dtype
from capture._store.protocol import Files, Pieces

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
        """A chunk's bytes, checked."""
        key = self.key(chunk)
        try:
            data = files.read(key)
        except FileNotFoundError:
            raise layout.damaged(files, key, "the index names this chunk, and it is missing") from None
        body = np.frombuffer(data, np.uint8)[:-4]
        if len(data) <= 4 or crc32c(body.data) != int.from_bytes(data[-4:], "little"):
            raise layout.damaged(files, key, "its checksum does not match")
        if self._codec:
            try:
                body = _compressor(self._codec).decode(body, np.zeros(self.chunk_bytes, np.uint8))
            except (RuntimeError, ValueError) as error:
                raise layout.damaged(files, key, f"it does not decompress ({error})") from None
        if len(body) != self.chunk_bytes:
            raise layout.damaged(files, key, f"it holds {len(body)} bytes, not {self.chunk_bytes}")
        return body


def read_grid(files: Files, path: str) -> Grid:
    key = f"{path}/{layout.METADATA}"
    try:
        document = layout.read_json(files, key)
    except FileNotFoundError:
        raise layout.damaged(files, key, "the index names this array, and it is missing") from None
    try:
        chunk_rows, *tail = (int(n) for n in document["chunk_grid"]["configuration"]["chunk_shape"])
        (compression,) = (name for name in _CODECS if _codecs(name) == document["codecs"])
        grid = Grid(path, document["attributes"]["dtype"], tuple(tail), chunk_rows, compression)
        if min([chunk_rows, *tail]) > 0 and stored_dtype(grid.dtype).name == document["data_type"]:
            return grid
    except (KeyError, TypeError, ValueError, AttributeError):
        pass
    raise layout.damaged(files, key, "it does not describe an array that capture wrote")


def _codecs(compression: str | None) -> list[dict[str, Any]]:
    return [
        {"name": "bytes", "configuration": {"endian": "little"}},
        *_CODECS[compression],
        {"name": "crc32c"},
    ]


def _compressor(compression: str) -> Any:
    import numcodecs

    return numcodecs.Zstd(1) if compression == "zstd" else numcodecs.Blosc("lz4", 5, shuffle=0)
