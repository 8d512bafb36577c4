"""How reading scales with the size of a run, how a scan compares with plain zarr, and what memory it takes.

python benchmarks/reading.py [--gigabytes 5] [--statistics-steps 10000]
"""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zarr

import capture
from capture._core.record import KEYS, Block
from capture._core.statistics import statistics
from capture._transport import connect
from capture._transport.protocol import Destination

# ru_maxrss would count the parent's memory from before the exec.
REDUCE = """
import re, sys, capture
mean = capture.open(sys.argv[1])["t0"].chunk(record=256).mean().compute(num_workers=2).item()
print(mean, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write(path: Path, batches: Iterable[list[Block]]) -> Path:
    transport = connect(Destination(path, "local"), print)
    for blocks in batches:
        transport.send(blocks)
    transport.close(clean=True)
    return path


def batches(taps: int, steps: int, values: np.ndarray, *, stats: bool = False) -> Iterator[list[Block]]:
    """Every tap repeats `values`, one record to a step."""
    kept: dict[str, Any] = {"stats": statistics(values)} if stats else {"values": values}
    for first in range(0, steps, len(values)):
        blocks = []
        for tap in range(taps):
            keys = np.zeros(len(values), KEYS)
            keys["step"] = keys["train_step"] = first + np.arange(len(values))
            keys["seq"] = keys["step"] * taps + tap
            blocks.append(Block(f"t{tap}", keys, "float32", values.shape[1:], **kept))
        yield blocks


def seconds(*actions: Callable[[], Any], rounds: int) -> list[float]:
    """The least time of each action. They take turns."""
    found = np.empty((rounds, len(actions)))
    for place in np.ndindex(found.shape):
        start = time.perf_counter()
        actions[place[1]]()
        found[place] = time.perf_counter() - start
    return list(found.min(axis=0))


def one_step(folder: Path) -> None:
    values = np.random.default_rng(0).random((500, 4, 8), "f4")
    ways: dict[str, Callable[[capture.Run], Any]] = {
        "`run.records(name, step=…)`": lambda run: next(run.records("t0", step=777)).value,
        "`run.array(name, step=…)`": lambda run: run.array("t0", step=777).values[0],
        "`run[name].sel(step=…)`": lambda run: run["t0"].sel(step=777).values[0],
    }
    print("| Open and read one step | Taps | 100,000 records | 1,000,000 records | Ratio |")
    print("|---|---|---|---|---|")
    for taps in (100, 1):
        paths = [write(folder / f"{taps}-{n}", batches(taps, n // taps, values)) for n in (10**5, 10**6)]
        for way in ways.values():
            np.testing.assert_array_equal(way(capture.open(paths[1])), values[277])
        rows = [
            (name, way, capture.open)
            for name, way in {"only open, and list `run.taps`": lambda run: run.taps, **ways}.items()
        ]
        rows.append(("the same again, in the open run", rows[-1][1], functools.cache(capture.open)))
        for name, way, opened in rows:
            small, large = seconds(*(lambda p=p, way=way, run=opened: way(run(p)) for p in paths), rounds=25)
            print(f"| {name} | {taps} | {small * 1e3:.1f} ms | {large * 1e3:.1f} ms | {large / small:.2f} |")


def full_scan(folder: Path) -> None:
    values = np.random.default_rng(0).random((32, 128, 256), "f4")
    path = write(folder / "scan", batches(1, 4096, values))
    (array,) = path.glob("values/*/*/zarr.json")
    ways: dict[str, Callable[[], Any]] = {
        "plain `zarr`": lambda: zarr.open_array(array.parent, mode="r")[:],
        "`run[name].values`": lambda: capture.open(path)["t0"].values,
        "`run.rows(name).values`": lambda: capture.open(path).rows("t0").values,
        "`run.records(name)`": lambda: sum(1 for _ in capture.open(path).records("t0")),
    }
    np.testing.assert_array_equal(ways["plain `zarr`"]()[::97], ways["`run.rows(name).values`"]()[::97])
    times = seconds(*ways.values(), rounds=4)
    print("\n| Read all of a 512 MiB tap | MB/s | Of plain `zarr` |\n|---|---|---|")
    for name, taken in zip(ways, times, strict=True):
        print(f"| {name} | {2**29 / taken / 1e6:,.0f} | {times[0] / taken:.2f} |")


def reduction(folder: Path, gigabytes: float) -> None:
    values = np.random.default_rng(0).random((32, 128, 256), "f4")
    path = write(folder / "large", batches(1, int(gigabytes * 1e9 / values[0].nbytes), values))
    mean, peak = map(float, subprocess.check_output([sys.executable, "-c", REDUCE, path], text=True).split())
    np.testing.assert_allclose(mean, values.mean(dtype="f8"), rtol=1e-4)
    print(f"\nThe mean of a {gigabytes:g} GB tap through dask, on 2 threads, peaks at {peak / 1e3:.0f} MB.")


def statistics_scan(folder: Path, steps: int) -> None:
    values = np.random.default_rng(0).random((100, 9), "f4")
    path = write(folder / "statistics", batches(500, steps, values, stats=True))
    ways: dict[str, Callable[[], Any]] = {
        "`run.scan()`": lambda: sum(map(len, capture.open(path).scan())),
        "`run.scan(columns=…)`, 4 columns": lambda: sum(
            map(len, capture.open(path).scan(columns=["name", "step", "mean", "std"]))
        ),
        "`run.stats(name)`": lambda: len(capture.open(path).stats("t250")),
    }
    print(f"\n| Statistics of 500 taps over {steps:,} steps | Rows | Seconds |\n|---|---|---|")
    for (name, way), taken in zip(ways.items(), seconds(*ways.values(), rounds=2), strict=True):
        print(f"| {name} | {way():,} | {taken:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--statistics-steps", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        one_step(Path(place))
        full_scan(Path(place))
        statistics_scan(Path(place), options.statistics_steps)
        reduction(Path(place), options.gigabytes)


if __name__ == "__main__":
    main()
