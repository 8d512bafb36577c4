"""A session's options for a long job: the disk warning, `max_size` and live TensorBoard."""

import os
import shutil
import time
import types

import numpy as np
import pytest
import tensorflow as tf
from private import parse_options, replace
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import capture


def train(session, steps):
    for step in range(steps):
        with capture.step():
            capture.tap("large", tf.fill([50_000], float(step)))
            capture.tap("loss", tf.constant(1 / (step + 1)))
        session.flush()


@pytest.mark.parametrize(
    ("free", "options", "warned"),
    [
        (10**7, {}, True),
        (10**15, {}, False),
        (10**7, {"max_size": "2MB"}, False),
        (10**7, {"keep": "stats"}, False),
    ],
)
def test_a_disk_that_will_be_full_within_a_day_is_warned_of_once(
    path, monkeypatch, recwarn, free, options, warned
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=free))
    replace(monkeypatch, RATE_SECONDS=0, RATE_BYTES=1)
    with capture.session(path, **options) as session:
        train(session, 6)
    messages = [str(one.message) for one in recwarn if one.category is capture.CaptureWarning]
    assert len(messages) == warned
    for message in messages:
        assert "10 MB free" in message
        assert "largest taps are 'large' (100%)" in message
        assert 'max_size="5MB"' in message


def test_a_run_stops_at_its_room_even_for_statistics(path, monkeypatch):
    @tf.function
    def step():
        for _ in tf.range(300):
            capture.tap("x", tf.random.normal([300]))

    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=2 * 10**6))
    with pytest.warns(capture.CaptureWarning) as warned, capture.session(path) as session:
        for _ in range(100):
            with capture.step():
                step()
            session.flush()
    run, said = capture.open(path), " ".join(str(one.message) for one in warned)
    assert "keep only their statistics" in said
    assert "no more room for records" in said
    assert len(run.index()) + run.dropped["x"] == 30_000
    assert len(run["x"]) + run.dropped_values["x"] == len(run.index())
    assert sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) < 10**6


@pytest.mark.parametrize(("taps", "size"), [(100, 512), (10, 8192)])
def test_records_that_come_in_a_burst_keep_their_statistics(path, monkeypatch, taps, size):
    """The room that values leave must hold the rows of any one batch before they are compressed: up to 3 MB here."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=48 * 10**6))
    step = tf.function(lambda x: [capture.tap(f"x{tap}", x + tap) for tap in range(taps)])
    with pytest.warns(capture.CaptureWarning, match="only their statistics"), capture.session(path):
        for _ in range(150):
            capture.step()(step)(tf.ones(size))
    run = capture.open(path)
    assert (len(run.index()), run.dropped) == (150 * taps, {})
    assert 0 < sum(run.dropped_values.values()) < 150 * taps
    assert sum(512 * file.stat().st_blocks for file in path.rglob("*")) < 24 * 10**6


def test_a_kept_step_that_has_no_room_is_counted(path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=3 * 10**6))
    weights = tf.Variable(tf.zeros(500_000))
    with pytest.warns(capture.CaptureWarning, match="no more room"), capture.session(path, replay=[0]):
        capture.step()(tf.function(weights.assign_add))(tf.ones(500_000))
    assert (capture.open(path).replayable, capture.open(path).dropped) == ([], {"replay": 1})


def test_max_size_spares_kept_steps(path):
    w = tf.Variable(0.0)
    step = tf.function(lambda: capture.tap("large", tf.fill([50_000], w.assign_add(1))))
    with capture.session(path, max_size="2 MB", replay=[1]):
        for _ in range(30):
            with capture.step():
                step()
    run = capture.open(path)
    assert [record.value is None for record in run.records(step=[0, 29])] == [True, False]
    assert run.stats()["mean"].tolist() == list(range(1, 31))
    assert capture.replay(run, step, 1).numpy()[0] == 2


def test_a_flight_recorder_keeps_its_values_and_says_that_the_limit_cannot_hold(path):
    with (
        pytest.warns(capture.CaptureWarning, match="can't stay within its max_size of 1 MB"),
        capture.session(path, max_size=1e6, flight=2) as session,
    ):
        train(session, 7)
    assert capture.open(path)["large"].values[:, 0].tolist() == list(range(7))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_size": 50}, '"1MB" or more'),
        ({"max_size": "auto"}, "a size like"),
        ({"durable": "yes"}, "True or False"),
        ({"tensorboard": True}, "path of a folder"),
        ({"tensorboard": "s3://logs"}, "folder on this machine"),
        ({"tensorboard": f"{__file__}/logs"}, "is a file"),
    ],
)
def test_bad_options(path, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        capture.session(path, **options)


@pytest.mark.parametrize("given", ["5e9", "5 GB", "5000000000 bytes", 5e9 + 0.25, np.float64(5e9)])
def test_sizes_as_people_give_them(given):
    assert parse_options({"max_size": given}).max_size == 5_000_000_000


def test_durable_syncs(path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    with capture.session(path, durable=True) as session:
        train(session, 1)
        assert {file.stat().st_ino for file in path.rglob("*")} <= synced


def test_tensorboard_gets_each_step_once_while_training_runs_and_after_it_fails(path, tmp_path):
    def read(tag):
        events = EventAccumulator(str(tmp_path / "logs" / "train"), {"histograms": 0})
        events = events.Reload() if (tmp_path / "logs" / "train").exists() else events
        return events, {e.step: e.value for e in events.Scalars(tag)} if tag in events.Tags()[
            "scalars"
        ] else {}

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def replica(step):
        number = step + tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32)
        capture.tap("t", {"loss": number, "h": tf.fill([300], number)})

    step = capture.step()(tf.function(lambda number: strategy.run(replica, (number,))))

    def job():
        with capture.session(path, tensorboard=tmp_path / "logs", flush_every=0.2):
            for number in range(3):
                step(tf.constant(float(number)))
            deadline = time.monotonic() + 60
            while len(read("t/loss")[1]) < 3:
                assert time.monotonic() < deadline
                time.sleep(0.05)
            step(tf.constant(3.0))
            raise KeyError

    with pytest.raises(KeyError):
        job()
    events, losses = read("t/loss")
    assert (losses, len(events.Scalars("t/loss"))) == ({number: number + 0.5 for number in range(4)}, 4)
    assert read("t/h/max")[1] == {number: number + 1 for number in range(4)}
    np.testing.assert_array_equal(
        [event.histogram_value.num for event in events.Histograms("t/h")], [600] * 4
    )


def test_the_limit_holds_through_ray_and_the_statistics_stay(ray_connected, path, tmp_path):
    w = tf.Variable(0.0)
    step = tf.function(lambda: capture.tap("large", tf.fill([20_000], w.assign_add(1))))
    with capture.session(path, via="ray", max_size="2 MB", durable=True, tensorboard=tmp_path / "logs"):
        for _ in range(100):
            with capture.step():
                step()
    run = capture.open(path)
    assert sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) <= 2.2e6
    assert [record.value is None for record in run.records(step=[0, 99])] == [True, False]
    assert run.stats()["mean"].tolist() == list(range(1, 101))
    assert list((tmp_path / "logs").rglob("events.*"))
