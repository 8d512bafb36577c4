"""How long checks and the report take on a large run, and how quickly the page then responds.

python benchmarks/report.py [--taps 500] [--steps 40000] [--keep FOLDER]
"""

from __future__ import annotations

import argparse
import contextlib
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import capture
from capture._analysis.checks import LiveCheck
from capture._core.record import KEYS, Block
from capture._core.statistics import STATS
from capture._transport import connect
from capture._transport.protocol import Destination

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "support"))
import browser

PARTS = ("output", "output/grad", "kernel", "kernel/grad", "kernel/update")
SIZES = (1, 1e-3, 0.05, 1e-3, 1e-4)
COUNT, STEPS_AT_ONCE, STEPS_IN_POLL = 4096, 500, 50


def blocks(taps: int, steps: np.ndarray, spike: int) -> list[Block]:
    """Made-up statistics that differ in every record, with one spike in the gradient of layer 0."""
    rng, found = np.random.default_rng(int(steps[0])), []
    for tap in range(taps):
        keys, stats = np.zeros(len(steps), KEYS), np.zeros(len(steps), STATS)
        keys["step"] = keys["train_step"] = steps
        keys["seq"] = steps * taps + tap
        std = SIZES[tap % 5] * (1 + np.sin(steps / 9000 + tap // 5) / 2) * rng.lognormal(0, 0.1, len(steps))
        std[(steps == spike) & (tap == 3)] = 1e3
        stats["count"] = COUNT
        for name, factor in {"std": 1, "mean": 0.01, "min": -4, "max": 4, "l2": COUNT**0.5}.items():
            stats[name] = (factor * std).astype("f4")
        found.append(Block(f"layer_{tap // 5}/{PARTS[tap % 5]}", keys, "float32", (64, 64), stats=stats))
    return found


@contextlib.contextmanager
def timed(label: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(
        f"{label:<40}{time.perf_counter() - wall:8.2f} s ({time.process_time() - cpu:.2f} s of CPU)",
        flush=True,
    )


def measure_run(path: Path, taps: int, steps: int) -> None:
    spike = steps * 7 // 9
    transport = connect(Destination(path, "local", if_exists="overwrite"), print)
    for first in range(0, steps, STEPS_AT_ONCE):
        transport.send(blocks(taps, np.arange(first, min(first + STEPS_AT_ONCE, steps)), spike))
    transport.flush()
    poll = LiveCheck(path, True)
    with timed("all checks"):
        assert [(found.name, found.step) for found in poll()] == [("layer_0/kernel/grad", spike)]
    for first in range(steps, steps + 3 * STEPS_IN_POLL, STEPS_IN_POLL):
        transport.send(blocks(taps, np.arange(first, first + STEPS_IN_POLL), spike))
        transport.flush()
        with timed(f"a live check of {STEPS_IN_POLL} new steps"):
            poll()
    transport.close(clean=True)


def measure_findings(path: Path, taps: int, steps: int) -> None:
    """Each tap turns to zeros at its own step, which `check` has to look up."""
    transport = connect(Destination(path, "local", if_exists="overwrite"), print)
    for first in range(0, steps, STEPS_AT_ONCE):
        made = blocks(taps, np.arange(first, min(first + STEPS_AT_ONCE, steps)), -1)
        for tap, block in enumerate(made):
            assert block.stats is not None
            block.stats[block.keys["step"] > steps // 2 + tap] = COUNT, 0, 0, 0, 0, 0, COUNT, 0, 0
        transport.send(made)
    transport.close(clean=True)
    times = [time.process_time()]
    capture.open(path).stats()
    times.append(time.process_time())
    named = {finding.name for finding in capture.check(path)}
    ratio = (time.process_time() - times[1]) / (times[1] - times[0])
    print(
        f"check, with findings in {len(named)} taps, takes {ratio:.1f} times the CPU time of reading the records"
    )


def measure_page(file: Path) -> None:
    with browser.chromium() as chromium:
        page = chromium.new_page(viewport={"width": 1400, "height": 900})
        start = time.perf_counter()
        page.goto(file.as_uri())
        browser.drawn(page)
        print(f"{'opening the page':<40}{time.perf_counter() - start:8.2f} s")
        waits = []
        for link in page.locator("#taps a").all()[:10]:
            start = time.perf_counter()
            link.click()
            browser.drawn(page)
            waits.append(time.perf_counter() - start)
        print(f"{'showing a tap (median of 10)':<40}{statistics.median(waits):8.2f} s")
        start = time.perf_counter()
        page.fill("#search", "layer_1 grad")
        print(f"{'a search':<40}{time.perf_counter() - start:8.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--taps", type=int, default=500)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--keep", type=Path, help="a folder to leave the run and the page in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        print(f"{options.taps} taps by {options.steps:,} steps")
        measure_findings(folder / "faulty", options.taps, options.steps // 10)
        measure_run(folder / "run", options.taps, options.steps)
        with timed("the report, checks included"):
            file = capture.report(folder / "run", folder / "report.html")
        print(f"{'the page':<40}{file.stat().st_size / 1e6:8.1f} MB")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"{'peak memory, writing the run included':<40}{peak / 1e6:8.0f} MB")
        if browser.find_chromium():
            measure_page(file)
        else:
            print("Chromium is not on PATH, so the page was not opened.")


if __name__ == "__main__":
    main()
