"""Random runs: each figure that the page draws is held against the reader's, from the words that go with it."""

import contextlib
import re

import browser
import numpy as np
import pytest
from browser import card, opened, show, table, traces
from served import viewing
from synthetic import writing

import capture

pytestmark = pytest.mark.skipif(browser.find_chromium() is None, reason="Chromium is not on PATH")

NAMES = ("a/kernel/grad", "b/kernel/grad", "batch/loss", "ids")


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


def write(path, rng, length, replicas):
    every, start, calls = rng.choice([1, 1, 7]), rng.choice([0, 1000]), rng.choice([1, 2])
    with writing(path) as run:
        for name in NAMES:
            stats = name == "b/kernel/grad"
            shape = () if name == "batch/loss" else tuple(rng.integers(2, 5, rng.integers(1, 4)))
            for mode, count in (("train", length), ("eval", 12)):
                for replica, call in np.ndindex(replicas, calls if name == "ids" else 1):
                    values = rng.normal(size=(count, *shape)) * 10 ** rng.uniform(-6, 3)
                    values[rng.integers(count)] *= 1000
                    values[rng.integers(count)] = 0
                    if name == "ids":
                        values = rng.integers(0, 10**7, values.shape)
                    else:
                        values = values.astype("f4")
                        values[rng.integers(count)] = np.nan
                        values.flat[rng.integers(values.size)] = rng.choice([np.nan, np.inf])
                    steps = start + every * np.arange(count)
                    after = (
                        steps if mode == "train" else start + every * (np.arange(count) // 4) * (length // 3)
                    )
                    keys = {
                        "step": steps,
                        "train_step": after,
                        "replica": replica,
                        "call": call,
                        "mode": mode,
                    }
                    # In pieces and out of order, as workers deliver them.
                    for part in rng.permutation(3):
                        rows = np.array_split(np.arange(count), 3)[part]
                        own = {key: value[rows] if np.ndim(value) else value for key, value in keys.items()}
                        run.taps(name, values[rows], stats=stats, **own)


def numbers(text):
    return [int(word.replace(",", "")) for word in re.findall(r"\d[\d,]*\d|\d", text)]


def assert_shown(shown, true):
    """To the five digits that the page keeps, and a whole number exactly."""
    if np.isnan(true):
        assert shown in (None, "–")  # noqa: RUF001
    else:
        assert float(shown) == (true if true == round(true) else pytest.approx(true, rel=6e-5))


def columns_of(stats):
    columns = {
        key: stats[key].to_numpy(float) for key in ("step", "mean", "min", "max", "count", "nans", "infs")
    }
    return columns | {"l2": np.where(np.isnan(columns["mean"]), np.nan, stats["l2"])}


def check_trace(one, stats, key, mode, *, whole=True):
    """Each point's tooltip says which steps it covers. Together they must cover every record once."""
    records, covered = columns_of(stats), 0
    for x, y, tip in zip(one["x"], one["y"], one["tips"], strict=True):
        heading, text = tip.split("\n")
        assert heading.startswith("Validation step" if mode == "eval" else "Step")
        steps = numbers(re.split(", after| · ", heading)[0])
        own = {
            name: column[(steps[0] <= records["step"]) & (records["step"] <= steps[-1])]
            for name, column in records.items()
        }
        count = len(own["step"])
        covered += count
        assert (numbers(heading.partition(" · ")[2]) or [1]) == [count]
        known = ~np.isnan(own[key])
        if not known.any():
            assert y is None
        elif pick := {
            "max": np.nanargmax,
            "highest": np.nanargmax,
            "min": np.nanargmin,
            "lowest": np.nanargmin,
        }.get(one["name"].split()[-1]):
            best = own[key][pick(own[key])]
            assert_shown(y, best)
            step = numbers(text.partition(" at ")[2])[0] if len(steps) > 1 else steps[0]
            assert step in own["step"][own[key] == best]
            assert mode == "eval" or x == step
        else:
            weights = (own["count"] - own["nans"] - own["infs"])[known] if key == "mean" else None
            mean = np.average(own[key][known], weights=weights)
            assert y == pytest.approx(mean, rel=6e-5, abs=1e-9 * np.abs(own[key][known]).max())
        if y is not None:
            assert float(text.rpartition(": ")[2].split()[0]) == pytest.approx(y, rel=1e-9)
    assert covered == len(stats) or not whole


def check_plots(page, stats, mode, *, whole=True):
    merged = False
    for one in traces(page, "Values"):
        if one["name"] in ("min", "mean", "max"):
            check_trace(one, stats, one["name"], mode, whole=whole)
            merged |= any("merged" in tip for tip in one["tips"])
        elif one["name"] == "NaN or Inf" and whole:
            bad = stats["step"][stats["nans"] + stats["infs"] > 0]
            marked = [numbers(tip.partition(" at ")[2])[0] for tip in one["tips"]]
            assert bad.min() == marked[0]
            assert set(marked) <= set(bad)
    assert merged == ("Merged" in card(page, "Values").inner_text())
    crosses = any(one["name"] == "NaN or Inf" for one in traces(page, "Values"))
    assert not whole or crosses == bool((stats["nans"] + stats["infs"]).any())
    lines = [one for one in traces(page, "Norm") if one["name"].startswith("replica")]
    assert lines
    for one in lines:
        replicas = numbers(one["name"])
        check_trace(one, stats[stats["replica"].between(replicas[0], replicas[-1])], "l2", mode, whole=whole)


def check_record(page, run, name, mode, step, replica):
    stats = run.stats(name, mode=mode, step=step)
    for row, (_, true) in zip(table(page, "Records"), stats.iterrows(), strict=True):
        assert numbers(row["Record"])[0] == true["replica"]
        for key in ("mean", "std", "min", "max"):
            assert_shown(row[key], true[key])
        assert_shown(row["L2 norm"], np.nan if np.isnan(true["mean"]) else true["l2"])
        assert (int(row["NaN"]), int(row["Inf"])) == (true["nans"], true["infs"])
    value = next(run.records(name, mode=mode, step=step, replica=replica)).value
    if value is not None and value.ndim:
        assert page.inner_text(".caption").startswith(f"Replica {replica}")
        drawn = [
            one.get("z", one["y"])
            for one in traces(page, "Record")
            if "coloraxis" in one or one.get("type") == "bar"
        ]
        finite = np.where(np.isfinite(value), value, np.nan)
        np.testing.assert_array_equal(np.array(drawn, float).reshape(value.shape), finite)


def check_map(page, run):
    cells = "({ data: [marks] }) => marks.z.map((row, y) => row.map((_, x) => marks.tell([y, x])))"
    tips = browser.from_plot(page, "Layers by steps", cells)
    for row, name in zip(tips, NAMES[:2], strict=True):
        records, covered = columns_of(run.stats(name, mode="train")), 0
        for tip in row:
            steps = numbers(tip["heading"].removeprefix(f"{name} · "))
            own = (steps[0] <= records["step"]) & (records["step"] <= steps[-1])
            covered += own.sum()
            if records["nans"][own].any() or records["infs"][own].any():
                assert tip["text"].startswith("NaN" if records["nans"][own].any() else "Inf")
            else:
                assert_shown(tip["text"].split()[0].rstrip(","), records["l2"][own].max())
                assert (own.sum() > 1) == (f"the highest of {own.sum()} records" in tip["text"])
        assert covered == len(records["step"])


@pytest.mark.parametrize(
    ("seed", "length", "replicas", "source"),
    [
        (0, 700, 2, "file"),
        *(
            pytest.param(seed, length, replicas, source, marks=pytest.mark.slow)
            for seed, (length, replicas) in enumerate([(40, 1), (3000, 1), (1500, 3), (600, 11)], 1)
            for source in ("file", "server")
        ),
    ],
)
def test_the_page_agrees_with_the_reader(chromium, tmp_path, seed, length, replicas, source):
    rng, path = np.random.default_rng(seed), tmp_path / "run"
    write(path, rng, length, replicas)
    run = capture.open(path)
    chosen = {mode: int(rng.choice(run.index("ids", mode=mode)["step"])) for mode in ("train", "eval")}
    with contextlib.ExitStack() as stack:
        if source == "file":
            url = capture.report(run, tmp_path / "report.html", step=chosen.values()).as_uri()
        else:
            url = stack.enter_context(viewing(path))
        page = stack.enter_context(opened(chromium, url))
        check_map(page, run)
        for one in traces(page, "Loss"):
            if mode := {"train": "train", "validation": "eval"}.get(one["name"].split(",")[0]):
                check_trace(one, run.stats("batch/loss", mode=mode), "mean", mode)
        views = list(zip(NAMES, rng.permutation(["train", "train", "train", "eval"]).tolist(), strict=True))
        for name, mode in views if seed else [(NAMES[0], "train")]:  # the quick case takes one
            stats, step = run.stats(name, mode=mode), chosen[mode]
            show(page, tap=name, mode=mode)
            check_plots(page, stats, mode)
            # A file has one line for all replicas from the eighth on. The server reads any of them anew.
            replica = replicas - 1 if source == "server" else int(rng.integers(min(replicas, 7)))
            show(page, tap=name, mode=mode, step=step, replica=replica)
            check_plots(page, stats[stats["replica"] == replica], mode)
            check_record(page, run, name, mode, step, replica)
            if mode == "train" and source == "server":
                show(page, tap=name, mode=mode, zoom=f"{step},{step + 100}", replica=replica)
                check_plots(page, stats[stats["replica"] == replica], mode, whole=False)
                assert "steps" not in card(page, "Values").locator(".note").inner_text()
