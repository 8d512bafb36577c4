"""How soon `capture view` shows a record, in a run of a million records and in one a hundredth as long.

python benchmarks/viewer.py [--records 1000000] [--keep FOLDER]
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlencode

import numpy as np

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "support"))
import browser
from served import viewing
from synthetic import writing

TAPS, SHAPE, STEPS_AT_ONCE, TRIES = 20, (8, 32), 500, 20

# From the change of the address until the record's table and picture have been painted.
TIME_TO_RECORD = """hash => new Promise((resolve) => {
    const start = performance.now();
    const observer = new MutationObserver(() => {
        if (document.querySelector("section[aria-label=Record]")?.dataset.shows !== location.hash) return;
        observer.disconnect();
        resolve((performance.now() - start) / 1000);
    });
    observer.observe(document.body, { subtree: true, attributeFilter: ["data-shows"] });
    location.hash = hash;
})"""


def write(path: Path, steps: int) -> None:
    """Each record's first element is its step, so that the page can be seen to show the right one."""
    values = np.random.default_rng(0).normal(size=(STEPS_AT_ONCE, *SHAPE)).astype("f2").astype("f4")
    with writing(path, if_exists="overwrite") as run:
        for first in range(0, steps, STEPS_AT_ONCE):
            values = values.copy()
            values[:, 0, 0] = numbers = np.arange(first, first + STEPS_AT_ONCE)
            for tap in range(TAPS):
                run.taps(f"layer_{tap}/output", values, step=numbers, role="output")


def measure(path: Path, steps: int) -> dict[str, list[float]]:
    rng, start = np.random.default_rng(1), time.perf_counter()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def times(show: Callable[[str, int], float], *, other_taps: bool) -> list[float]:
        found = []
        for number in range(TRIES):
            step = int(rng.integers(steps))
            tap = f"layer_{(number + 1) % TAPS if other_taps else 0}/output"
            found.append(show(urlencode({"tap": tap, "mode": "train", "step": step}), step))
        return found

    def answer(query: str, step: int) -> float:
        start = time.perf_counter()
        with direct.open(f"{url}step?{query}") as response:
            assert b'"window"' in response.read()
        return time.perf_counter() - start

    def appear(query: str, step: int) -> float:
        seconds = page.evaluate(TIME_TO_RECORD, query)
        browser.drawn(page)
        assert browser.from_plot(page, "Record", "plot => plot.data[0].z[0][0]") == step
        return float(seconds)

    with viewing(path) as url:
        found = {
            "starting": [time.perf_counter() - start],
            "the server's answer": times(answer, other_taps=True),
        }
        if browser.find_chromium():
            with browser.chromium() as chromium, browser.opened(chromium, url) as page:
                found["on screen, another tap"] = times(appear, other_taps=True)
                found["on screen, another step"] = times(appear, other_taps=False)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    options = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        for records in (options.records // 100, options.records):
            steps = max(records // TAPS // STEPS_AT_ONCE, 1) * STEPS_AT_ONCE
            write(path := (options.keep or Path(temporary)) / f"run-{records}", steps)
            results.append(measure(path, steps))
    print(
        f"{'seconds':<26}{'median':>8}{'slowest':>9}   median over that of {options.records // 100:,} records"
    )
    short, long = results
    for label, seconds in long.items():
        median = statistics.median(seconds)
        print(f"{label:<26}{median:8.3f}{max(seconds):9.3f}{median / statistics.median(short[label]):8.2f}")
    if not browser.find_chromium():
        print("Chromium is not on PATH, so the page was not opened.")


if __name__ == "__main__":
    main()
