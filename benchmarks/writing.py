"""The local transport beside plain files and the `zarr` library, and what compression costs and saves.

python benchmarks/writing.py [--megabytes 256] [--rounds 7]
"""

from __future__ import annotations

import argparse
import functools
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import capture
from capture._core.record import KEYS, Block
from capture._core.statistics import statistics
from capture._store.arrays import CHUNK_BYTES
from capture._transport import connect
from capture._transport.protocol import Destination

DRAIN = 4 << 20
TAPS = 8


def drains(record_bytes: int) -> list[np.ndarray]:
    """Drained buffers of ReLU output as `(step, tap, element)`, so that a tap's records are strided."""
    random = np.random.default_rng(0)
    return [
        random.standard_normal(DRAIN // 4, "f4").clip(0).reshape(-1, TAPS, record_bytes // 4)
        for _ in range(8)
    ]


def keys(first_step: int, steps: int, tap: int, taps: int) -> np.ndarray:
    found = np.zeros(steps, KEYS)
    found["step"] = first_step + np.arange(steps)
    found["seq"] = found["step"] * taps + tap
    return found


def value_batches(buffers: list[np.ndarray], count: int) -> list[list[Block]]:
    steps, _, size = buffers[0].shape
    shape = (32, size // 32)
    return [
        [
            Block(
                f"t{tap}", keys(n * steps, steps, tap, TAPS), "float32", shape, values.reshape(steps, *shape)
            )
            for tap, values in enumerate(buffers[n % len(buffers)].swapaxes(0, 1))
        ]
        for n in range(count)
    ]


def plain(buffers: list[np.ndarray], count: int, folder: Path) -> None:
    for n in range(count):
        (folder / str(n)).write_bytes(buffers[n % len(buffers)].data)


def with_zarr(batches: list[list[Block]], folder: Path) -> None:
    """The same chunks and checksums through `zarr`, at its best.

    Each array is made once at its final length, only whole chunks are written, and there is no index.
    """
    records, shape = len(batches) * len(batches[0][0]), batches[0][0].shape
    in_chunk = CHUNK_BYTES // (4 * math.prod(shape))
    arrays = [
        zarr.create_array(
            folder / block.name,
            shape=(records, *shape),
            chunks=(in_chunk, *shape),
            dtype="float32",
            compressors=zarr.codecs.Crc32cCodec(),
            chunk_key_encoding={"name": "default", "separator": "."},
            config={"write_empty_chunks": True},  # spares it a scan of each chunk
        )
        for block in batches[0]
    ]
    sends = in_chunk // len(batches[0][0])
    for first in range(0, len(batches), sends):
        for tap, array in enumerate(arrays):
            chunk = np.concatenate([blocks[tap].values for blocks in batches[first : first + sends]])
            start = first // sends * in_chunk
            array[start : start + len(chunk)] = chunk


def record(batches: list[list[Block]], compression: Any, folder: Path) -> None:
    transport = connect(Destination(folder, "local", compression=compression), print)
    for blocks in batches:
        transport.send(blocks)
    transport.close(clean=True)


def check(folder: Path, batches: list[list[Block]]) -> None:
    run, last = capture.open(folder), batches[-1][-1]
    assert not run.dropped
    assert run.overview()["records"].sum() == sum(len(block) for blocks in batches for block in blocks)
    if last.values is not None:
        np.testing.assert_array_equal(run.array(last.name, step=last.keys["step"]), last.values)


def measure(
    ways: dict[str, Callable[[Path], None]], rounds: int, batches: list[list[Block]]
) -> dict[str, Any]:
    """The least wall seconds, CPU seconds and bytes on disk of each way. They take turns."""
    results: dict[str, list[tuple[float, float, int]]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            # A virtual machine is slow to hand out pages that have lain free, which would favour whoever
            # follows a large write. So everyone follows one.
            with tempfile.TemporaryFile() as scratch:
                scratch.writelines([bytes(DRAIN)] * (len(batches) + 8 if len(ways) > 1 else 0))
            with tempfile.TemporaryDirectory() as place:
                wall, cpu = time.perf_counter(), time.process_time()
                way(Path(place))
                wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
                size = sum(file.stat().st_size for file in Path(place).rglob("*") if file.is_file())
                results[name].append((wall, cpu, size))
                if name == "the zarr library":
                    last = batches[-1][-1]
                    stored = zarr.open_array(Path(place, last.name), mode="r")
                    np.testing.assert_array_equal(stored[-len(last) :], last.values)
                elif name != "plain files":
                    check(Path(place), batches)
    return {name: np.min(found, axis=0) for name, found in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    count = options.megabytes * 2**20 // DRAIN

    print("| Records | Writer | MB/s | Of plain files | CPU s per GB | Size |\n|---|---|---|---|---|---|")
    for record_bytes, compressions in ((8 << 10, [None]), (128 << 10, [None, "lz4", "zstd"])):
        buffers = drains(record_bytes)
        batches = value_batches(buffers, count)
        ways = {"plain files": functools.partial(plain, buffers, count)}
        ways["the zarr library"] = functools.partial(with_zarr, batches)
        ways |= {
            f"capture, {c or 'no compression'}": functools.partial(record, batches, c) for c in compressions
        }
        results, total = measure(ways, options.rounds, batches), count * DRAIN
        for name, (wall, cpu, size) in results.items():
            print(
                f"| {record_bytes >> 10} KiB | {name} | {total / wall / 1e6:,.0f} | "
                f"{results['plain files'][0] / wall:.2f} | {cpu / total * 1e9:.2f} | {size / total:.2f} |"
            )

    random = np.random.default_rng(0)
    small = {
        "statistics, 500 taps of 20 records to a send": [
            [
                Block(f"t{tap}", keys(20 * n, 20, tap, 500), "float32", (9,), stats=stats)
                for tap, stats in enumerate(statistics(random.random((10_000, 9))).reshape(500, 20))
            ]
            for n in range(50)
        ],
        "scalars, one record to a block": [
            [Block(f"t{tap}", keys(n, 1, tap, 50), "float32", (), np.ones(1, "f4")) for tap in range(50)]
            for n in range(1000)
        ],
    }
    print("\n| Records | CPU µs per record | Bytes per record |\n|---|---|---|")
    for name, batches in small.items():
        _, cpu, size = measure({name: functools.partial(record, batches, None)}, options.rounds, batches)[
            name
        ]
        records = sum(len(block) for blocks in batches for block in blocks)
        print(f"| {name} | {cpu / records * 1e6:.1f} | {size / records:.0f} |")


if __name__ == "__main__":
    main()
