"""How the readers' time and memory grow with a run: with its taps, its steps, one record's size, and its age.

python benchmarks/scaling.py [--only taps,shapes] [--mebibytes 1024] [--workers 64] [--commit-minutes 10]

Times are the process's CPU time, the least of a few rounds.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from reading import write

import capture
from capture._core.record import KEYS, Block
from capture._core.statistics import statistics
from capture._store import manifest, rendezvous
from capture._store.location import Destination, open_files
from capture._store.writer import Writer

ROLES = ("output", "weight", "weight_grad", "output_grad")
# ru_maxrss would count the parent's memory from before the exec.
MEMORY = """
import re, sys, capture
def used(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1e3
a, b, size = sys.argv[1], sys.argv[2], int(sys.argv[3])
"""
RECORD = """
import tensorflow as tf
x = tf.random.uniform([size // 2**14, 2**12])
step = {}(lambda x: capture.tap("x", x) is None)
with capture.session(a, if_exists="overwrite") as session:
    step(x[:1])
    session.flush()
    open("/proc/self/clear_refs", "w").write("5")
    before = used("VmRSS")
    step(x)
print(used("VmHWM") - before)
"""


def block(
    name: str, steps: Any, seq: Any, values: np.ndarray, *, stats: bool = False, role: Any = None
) -> Block:
    keys = np.zeros(len(values), KEYS)
    keys["step"], keys["train_step"], keys["seq"] = steps, steps, seq
    kept: dict[str, Any] = {"stats": statistics(values)} if stats else {"values": values}
    return Block(name, keys, "float32", values.shape[1:], role=role, **kept)


def layers(taps: int, noise: float = 0) -> Iterator[list[Block]]:
    """20 steps of 2 KiB records, as of a watched model."""
    random, steps = np.random.default_rng(0), np.arange(20)
    for tap in range(taps):
        values = random.standard_normal((20, 16, 32), "f4") * np.float32(0.1 + noise)
        role = ROLES[tap % len(ROLES)]
        yield [block(f"layer_{tap // len(ROLES)}/{role}", steps, steps * taps + tap, values, role=role)]


def changing(steps: int) -> Iterator[list[Block]]:
    """Four taps that have another shape at each step, and about the same size."""
    values = np.random.default_rng(0).standard_normal(8192, "f4")
    for step in range(steps):
        rows = 1 + step % 64
        shape = (1, rows, 8192 // rows - step // 64)
        one = values[: np.prod(shape)].reshape(shape)
        yield [block(f"t{tap}", step, 4 * step + tap, one, role="output") for tap in range(4)]


def cpu_seconds(*actions: Callable[[], Any], rounds: int = 3) -> list[float]:
    found = np.empty((rounds, len(actions)))
    for place in np.ndindex(found.shape):
        start = time.process_time()
        actions[place[1]]()
        found[place] = time.process_time() - start
    return list(found.min(axis=0))


def read(*paths: Path) -> int:
    return sum(1 for path in paths for _ in capture.open(path).records())


def readers(folder: Path) -> dict[str, Callable[[Path], Any]]:
    return {
        "reading the records": read,
        "`run.stats()`": lambda path: capture.open(path).stats(),
        "`check`": capture.check,
        "`diff`": lambda path: capture.diff(path, path),
        "CSV export": lambda path: capture.export(path, folder / "out.csv"),
        "npz export": lambda path: capture.export(path, folder / "out.npz"),
    }


def growth(title: str, folder: Path, small: Path, large: Path) -> None:
    print(f"\n| {title} | Before | After | Ratio |\n|---|---|---|---|")
    for name, way in readers(folder).items():
        before, after = cpu_seconds(lambda way=way: way(small), lambda way=way: way(large))
        print(f"| {name} | {before:.3f} s | {after:.3f} s | {after / before:.1f} |")


def overhead(folder: Path, options: argparse.Namespace) -> None:
    a, b = write(folder / "a", layers(500)), write(folder / "b", layers(500, noise=0.01))
    assert capture.diff(a, b).taps["differing"].sum() == read(a) == 10_000
    ways = {
        "`check`": (lambda: capture.check(a), lambda: read(a)),
        "`diff`, equal runs": (lambda: capture.diff(a, a), lambda: read(a, a)),
        "`diff`, every record differs": (lambda: capture.diff(a, b), lambda: read(a, b)),
    }
    print("\n| 500 taps and 20 steps | Time | Reading the same records | Ratio |\n|---|---|---|---|")
    for name, pair in ways.items():
        taken, plain = cpu_seconds(*pair)
        print(f"| {name} | {taken:.2f} s | {plain:.2f} s | {taken / plain:.1f} |")


def taps(folder: Path, options: argparse.Namespace) -> None:
    small, large = (write(folder / str(count), layers(count)) for count in (options.taps, 10 * options.taps))
    growth(f"From {options.taps} to {10 * options.taps:,} taps", folder, small, large)


def shapes(folder: Path, options: argparse.Namespace) -> None:
    small, large = (
        write(folder / str(count), changing(count)) for count in (options.steps, 10 * options.steps)
    )
    growth(
        f"From {options.steps} to {10 * options.steps:,} steps, with shapes that change", folder, small, large
    )


def memory(folder: Path, options: argparse.Namespace) -> None:
    def megabytes(code: str, a: str = "a") -> float:
        arguments = [folder / a, folder / "b", str(options.mebibytes << 20)]
        return float(subprocess.check_output([sys.executable, "-c", MEMORY + code, *arguments], text=True))

    print(f"\n| One record of {options.mebibytes:,} MiB | Peak memory |\n|---|---|")
    for name, wrap, run in (
        ("eagerly", "", "a"),
        ("in a graph", "tf.function", "b"),
        ("under XLA", "tf.function(jit_compile=True)", "c"),
    ):
        print(
            f"| recording it {name}, beyond the tensor itself | {megabytes(RECORD.format(wrap), run):,.0f} MB |"
        )
    ways = {
        "only `capture.open`": "capture.open(a)",
        "`run.stats()`": "capture.open(a).stats()",
        "`check`": "capture.check(a)",
        "`diff`": "assert capture.diff(a, b).first",
        "`report`": "capture.report(a, a + '.html')",
    }
    for name, code in ways.items():
        peak = megabytes(f"{code}\nprint(used('VmHWM'))")
        print(f"| {name} | {peak:,.0f} MB |")


def week(folder: Path, options: argparse.Namespace) -> None:
    """Each worker has the statistics of 10 taps, once a minute. Its writer's clock runs as fast as it can write."""
    files, minutes = open_files(folder / "week"), options.commit_minutes
    attempt, chief = rendezvous.begin(files, Destination(files.path, workers=options.workers))
    values, owners = np.random.default_rng(0).random((minutes, 9), "f4"), []
    for worker in range(options.workers):
        place = Destination(files.path, worker=worker, workers=options.workers)
        own, now = rendezvous.enter(files, place, attempt) if worker else chief, [0.0]
        writer = Writer(files, 0, f"w{worker}", clock=lambda now=now: now[0])
        for first in range(0, 7 * 24 * 60, minutes):
            steps, now[0] = first + np.arange(minutes), 60.0 * first
            blocks = [block(f"t{tap}", steps, 10 * steps + tap, values, stats=True) for tap in range(10)]
            for one in blocks:
                one.keys["worker"] = one.keys["replica"] = worker
            writer.add("local", first + 1, blocks)
            writer.commit()
        own.report(writer.commits)
        owners.append((own, writer))
    manifest.extend(files, attempt.run_id, [(0, worker) for worker in range(options.workers)], {})

    print(
        f"\n| A week from {options.workers} workers | Files | One step of a tap | All of a tap |\n|---|---|---|---|"
    )
    for state in ("still open", "closed"):
        assert len(capture.open(files.path).stats("t3", step=5000)) == options.workers
        one, whole = cpu_seconds(
            lambda: capture.open(files.path).stats("t3", step=5000),
            lambda: capture.open(files.path).stats("t3"),
        )
        print(
            f"| {state} | {len(files.walk('index') + files.walk('live')):,} | {one:.2f} s | {whole:.2f} s |"
        )
        for own, writer in owners if state != "closed" else ():
            writer.close()
            own.report(writer.commits, state="closed")


def fingerprints(folder: Path, options: argparse.Namespace) -> None:
    import tensorflow as tf

    def steps(keep: str, compiled: bool, tensors: list[Any]) -> float:
        step = tf.function(lambda xs: capture.tap("x", xs) is None, jit_compile=compiled)
        with capture.session(folder / "run", keep=keep, if_exists="overwrite") as session:  # type: ignore[arg-type]
            return (
                cpu_seconds(lambda: ([step(tensors) for _ in range(20)], session.flush()), rounds=5)[0] / 20
            )

    print("\n| 16 taps of float32 | Statistics | Fingerprints | Ratio |\n|---|---|---|---|")
    for size in (1000, 250_000):
        for compiled in (False, True):
            tensors = [tf.random.normal([size]) for _ in range(16)]
            stats, digests = (steps(keep, compiled, tensors) for keep in ("stats", "fingerprint"))
            name = f"{size:,} elements, {'XLA' if compiled else 'graph'}"
            print(f"| {name} | {stats * 1e3:.2f} ms | {digests * 1e3:.2f} ms | {digests / stats:.2f} |")


def main() -> None:
    parts = {part.__name__: part for part in (overhead, taps, shapes, memory, week, fingerprints)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(parts))
    sizes = {"taps": 100, "steps": 200, "mebibytes": 1024, "workers": 64, "commit-minutes": 10}
    for flag, default in sizes.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    for name in options.only.split(","):
        with tempfile.TemporaryDirectory() as place:
            parts[name](Path(place), options)


if __name__ == "__main__":
    main()
