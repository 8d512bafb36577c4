"""Readers of a run whose values give way to `max_size` while they are read."""

import threading

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from private import LiveCheck, LocalFiles, main, replace
from synthetic import writing

import capture

STEPS, SIZE = 60, 5000


def value(step, replica=0):
    return np.arange(SIZE, dtype="f4").reshape(10, -1) + step + 0.5 * replica


def record(run, steps):
    for step in steps:
        for replica in range(2):
            run.tap("x", value(step, replica), step=step, replica=replica)
        run.tap("words", np.array([str(step).encode()], object), step=step)
    run.flush()


@pytest.fixture(
    params=[pytest.param((0, False), marks=pytest.mark.slow), (2, False), (2, True)],
    ids=["at once", "midway", "in pieces"],
)
def live(path, monkeypatch, request):
    """A run at its limit. Its job goes on by 12 steps just before some of a reader's reads of values."""
    skipped, in_pieces = request.param
    if in_pieces:
        replace(monkeypatch, BATCH_BYTES=SIZE)
    read, reader, reads = LocalFiles.read, threading.current_thread(), []
    with writing(path, max_size=2_500_000) as job:
        record(job, range(STEPS))
        run = capture.open(path)
        before = int(run.overview("x")["values"].iloc[0])

        def read_as_the_job_goes_on(files, key):
            if threading.current_thread() is reader and files.path == run.path and key.startswith("values/"):
                reads.append(key)
                if len(reads) - skipped in (1, 5):
                    first = STEPS + 12 * (len(reads) - skipped > 1)
                    record(job, range(first, first + 12))
            return read(files, key)

        monkeypatch.setattr(LocalFiles, "read", read_as_the_job_goes_on)
        yield run
        assert 0 < run.overview("x")["values"].iloc[0] < before < 2 * STEPS, "some gave way, and some did not"


def assert_true_and_all_that_remain(run, found):
    """`found` has the elements of some records, by step and replica."""
    for (step, replica), elements in found.items():
        np.testing.assert_array_equal(np.ravel(elements), value(step, replica).ravel())
    remaining = run.index("x").query("kind == 'dense'")
    assert set(zip(remaining["step"], remaining["replica"], strict=True)) <= found.keys()


def test_npz_has_every_record_and_the_values_that_remain(live, tmp_path):
    with np.load(capture.export(live, tmp_path / "a.npz")) as file:
        index, rows = file["x#index"], file["x"]
        assert file[f"words#{STEPS - 1}"].tolist() == [b"59"]
    np.testing.assert_allclose(index["mean"], [value(*key).mean() for key in np.ndindex(STEPS, 2)])
    kept = index[index["stop"] > index["start"]]
    assert len(rows) == 10 * len(kept)
    assert_true_and_all_that_remain(
        live, {(e["step"], e["replica"]): rows[e["start"] : e["stop"]] for e in kept}
    )


def test_parquet_has_a_null_for_each_value_that_went(live, tmp_path):
    rows = pq.read_table(capture.export(live, tmp_path / "a.parquet", taps="x", values=True)).to_pylist()
    assert len(rows) == 2 * STEPS
    assert all((row["kind"] == "stats") == (row["value"] is None) for row in rows)
    assert_true_and_all_that_remain(live, {(r["step"], r["replica"]): r["value"] for r in rows if r["value"]})


def test_a_tidy_table_leaves_out_what_went(live):
    table = live.to_pandas("x")
    assert_true_and_all_that_remain(
        live, {key: part["value"] for key, part in table.groupby(["step", "replica"])}
    )


def test_tensorboard_gets_every_steps_statistics_and_only_whole_histograms(live, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    capture.export(live, tmp_path / "logs", format="tensorboard")
    events = EventAccumulator(str(tmp_path / "logs/train"), {"histograms": 0}).Reload()
    assert [event.value for event in events.Scalars("x/min")] == list(range(STEPS))
    assert {event.histogram_value.num for event in events.Histograms("x")} == {2 * SIZE}
    assert events.Histograms("x")[-1].step == STEPS - 1


@pytest.mark.parametrize("replicas", ["paired", "joined"])
def test_diff_compares_the_statistics_of_what_went(live, tmp_path, replicas):
    with writing(tmp_path / "other") as other:
        for step in range(STEPS):
            parts = [value(step, replica)[:: -1 if step == 57 else 1] for replica in range(2)]
            for replica, part in enumerate(parts if replicas == "paired" else [np.concatenate(parts)]):
                other.tap("x", part, step=step, replica=replica)
    runs = (tmp_path / "other", live) if replicas == "paired" else (live, tmp_path / "other")
    result, each = capture.diff(*runs, taps="x"), 2 if replicas == "paired" else 1
    assert (result.first.step, result.compared, result.taps["differing"].sum()) == (57, each * STEPS, each)
    assert 0 < result.by_statistics <= (live.index("x")["kind"] == "stats").sum()


def test_a_report_takes_nothing_that_went_for_damage(live, tmp_path):
    page = capture.report(live, tmp_path / "a.html", step=range(0, STEPS, 4)).read_text()
    assert '"unreadable":[]' in page


def test_the_commands_succeed(live, tmp_path, capsys):
    output = tmp_path / "a.csv"
    assert main(["export", live.path, "words", "--values", "-o", str(output)]) == 0
    table = pd.read_csv(output)
    assert table["value"].tolist() == table["step"].tolist() != []
    for command in (["show", "x", "-n", "0"], ["stats"], ["ls"], ["diff", live.path]):
        assert main([command[0], live.path, *command[1:]]) == 0
    assert "capture:" not in capsys.readouterr().err


def test_a_live_check_finds_a_constant_whose_first_values_have_gone(path):
    with writing(path, max_size=1_000_000) as job:
        check, found = LiveCheck(path, ["unchanging"]), []
        for first in range(0, 240, 10):
            job.taps("x", np.stack([value(0)] * 10), step=first + np.arange(10), role="output")
            job.flush()
            found += check()
    assert [(finding.rule, finding.name, finding.step) for finding in found] == [("unchanging", "x", 0)]
