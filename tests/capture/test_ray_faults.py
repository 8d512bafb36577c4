"""Writers and workers are real processes here, and are really killed, stopped and starved of disk."""

import contextlib
import errno
import os
import random
import signal
import time
from collections import Counter
from dataclasses import replace

import psutil
import pytest
import ray
from ray_writers import eventually, in_writer, steps, stored_steps, writer_names, writer_pid
from synthetic import writing

import capture
from capture._transport import ray_transport, ray_writer
from capture._transport.protocol import Destination
from capture._transport.ray_transport import RayTransport

pytestmark = pytest.mark.usefixtures("ray_connected")

MIB = 2**18  # of float32


class Losses:
    def __init__(self):
        self.counts, self.causes = Counter(), []

    def __call__(self, counts, cause):
        self.counts.update(counts)
        self.causes.append(cause)


def dying_after(marker, prefix, operations=1):
    """Has a writer kill itself once it has written or deleted this many files under `prefix`."""

    def arm(writer):
        left = [operations]

        def counted(operation):
            def wrapper(keys, *arguments, **options):
                operation(keys, *arguments, **options)
                left[0] -= (keys if isinstance(keys, str) else "".join(keys)).startswith(prefix)
                if not left[0]:
                    marker.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

            return wrapper

        files = writer._files
        files.write, files.delete = counted(files.write), counted(files.delete)
        if not prefix:  # chunks, and files that are not yet renamed into place
            files._fill = counted(files._fill)

    return arm


def test_a_writer_killed_between_its_write_and_its_answer_doubles_nothing(tmp_path):
    path, losses = tmp_path / "run", Losses()
    transport = RayTransport(Destination(path, flush_every=600), losses)
    transport.send(steps(0, 10))
    transport.flush()

    in_writer(dying_after(tmp_path / "committed", "live/"))
    transport.send(steps(10, 20, size=MIB))
    transport.send(steps(20, 30))
    transport.flush()
    assert (tmp_path / "committed").exists()
    assert stored_steps(path) == list(range(30))

    os.kill(writer_pid(), signal.SIGKILL)
    transport.post({"reaches": "the successor"})
    transport.flush()
    assert (path / "notices" / "0-0.json").exists()

    in_writer(dying_after(tmp_path / "sealed", "index/"))
    transport.send(steps(30, 40))
    transport.close(clean=True)
    assert (tmp_path / "sealed").exists()
    assert stored_steps(path) == list(range(40))
    assert (capture.open(path).complete, capture.open(path).dropped, losses.causes) == (True, {}, [])
    assert not list(path.glob("live/*/*"))

    for file in list(path.glob("index/*/*")):  # of the writers that died, too
        file.rename(tmp_path / "away")
        assert f"index/{file.parent.name}/" in repr(capture.open(path, attempt="all"))
        (tmp_path / "away").rename(file)


@pytest.mark.parametrize("kills", [2, pytest.param(45, marks=pytest.mark.slow)])  # 50, with the next test's
def test_a_writer_killed_at_seeded_moments_loses_and_doubles_nothing(tmp_path, kills):
    path, losses, chance, sent = tmp_path / "run", Losses(), random.Random(3), 0
    transport = RayTransport(Destination(path, flush_every=0.05), losses)
    for kill in range(kills):
        marker = tmp_path / f"killed-{kill}"
        in_writer(dying_after(marker, "", chance.randint(1, 12)))
        while not marker.exists():
            count = chance.randint(1, 5)
            transport.send(steps(sent, sent + count, size=chance.choice([8, 8, MIB // 4])))
            sent += count
            time.sleep(chance.random() / 50)
        assert len(found := stored_steps(path) if kill % 5 == 0 else []) == len(set(found))
        transport.flush()
    transport.close(clean=True)
    assert stored_steps(path) == list(range(sent))
    assert (capture.open(path).complete, losses.causes) == (True, [])


def work_until_killed(path, seed, group):
    """Resumes the run, flushes once, and is killed at some moment after that, perhaps with its writer."""
    os.environ[ray_writer.GROUP] = group
    chance = random.Random(seed)
    transport = RayTransport(Destination(path, if_exists="resume", flush_every=0.05), Losses())
    victims = [writer_pid(), os.getpid()][seed % 2 :]
    first = transport.next_steps.get("train", 0)
    for step in range(first, first + chance.randint(2, 40)):
        transport.send(steps(step, step + 1, attempt=transport.attempt, size=chance.choice([8, MIB])))
        transport.flush() if step == first else time.sleep(chance.random() / 200)
    for victim in victims:
        os.kill(victim, signal.SIGKILL)


@pytest.mark.parametrize("kills", [2, pytest.param(5, marks=pytest.mark.slow)])
def test_a_worker_killed_at_seeded_moments_leaves_a_run_that_resumes(tmp_path, kills):
    before = 0
    for seed in range(kills):
        with pytest.raises(ray.exceptions.WorkerCrashedError):
            ray.get(ray.remote(max_retries=0)(work_until_killed).remote(tmp_path, seed, "killed"))
        ray_writer.retire("killed")
        eventually(lambda: not writer_names())
        found = stored_steps(tmp_path)
        assert found == list(range(len(found)))
        assert len(found) > before
        assert not capture.open(tmp_path).complete
        before = len(found)


def send_and_die(path, flush_every, lease):
    ray_writer.LEASE_SECONDS = lease
    os.environ[ray_writer.GROUP] = "orphans"
    transport = RayTransport(Destination(path, flush_every=flush_every), Losses())
    transport._schedule = lambda share=0: transport._wake()  # it will never ask for a commit
    eventually(lambda: not transport._client.busy and transport._heartbeat)
    transport.send(steps(0, 5, size=MIB))
    eventually(lambda: in_writer(lambda actor: actor._writer._last))
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_writer_outlives_its_worker_seals_what_it_was_sent_and_ends(tmp_path):
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(ray.remote(max_retries=0)(send_and_die).remote(tmp_path, 1, 4))
    eventually(lambda: not writer_names())
    assert stored_steps(tmp_path) == [0, 1, 2, 3, 4]
    assert not list(tmp_path.glob("live/*/*"))
    assert not capture.open(tmp_path).complete


def test_a_dead_workers_writer_stays_out_of_a_run_that_replaced_its_own(tmp_path):
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(ray.remote(max_retries=0)(send_and_die).remote(tmp_path, 600, 600))
    assert len(writer_names()) == 1
    transport = RayTransport(Destination(tmp_path, if_exists="overwrite"), Losses())
    transport.send(steps(100, 101))
    ray_writer.retire("orphans")
    transport.close(clean=True)
    assert stored_steps(tmp_path) == [100]


@pytest.mark.parametrize("more", [0, 2])
def test_a_worker_whose_run_is_overwritten_is_told_once(tmp_path, more):
    old = RayTransport(Destination(tmp_path), losses := Losses())
    old.send(steps(0, 3))
    old.flush()
    with writing(tmp_path, if_exists="overwrite") as new:
        new.transport.send(steps(100, 101))
    if more:
        old.send(steps(3, 3 + more))
    old.close(clean=True)
    assert ["has overwritten the run" in cause for cause in losses.causes] == [True]
    assert (sum(old.dropped.values()), stored_steps(tmp_path)) == (more, [100])


def test_a_full_disk_is_counted_and_writing_goes_on_after_it(tmp_path):
    path, full, losses = tmp_path / "run", tmp_path / "full", Losses()

    def fill_up(writer):
        fill = writer._files._fill

        def failing(*arguments):
            if full.exists():
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return fill(*arguments)

        writer._files._fill = failing

    transport = RayTransport(Destination(path), losses)
    in_writer(fill_up)
    transport.send(steps(0, 10))
    transport.flush()
    full.touch()
    for step in range(10, 40, 5):
        transport.send(steps(step, step + 5, size=MIB))
    transport.flush()
    full.unlink()
    transport.send(steps(40, 50))
    transport.close(clean=True)

    assert stored_steps(path) == [*range(10), *range(40, 50)]
    assert losses.counts == transport.dropped == capture.open(path).dropped == {"a": 30}
    assert "space" in losses.causes[0]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_stalled_writer_bounds_memory_and_every_record_is_stored_or_counted(
    tmp_path, monkeypatch, comes_back
):
    monkeypatch.setattr(ray_transport, "IN_FLIGHT_BYTES", 21 << 20)
    losses = Losses()
    transport = RayTransport(Destination(tmp_path, stall_timeout=1.5), losses)
    transport.send(steps(0, 5))
    eventually(lambda: stored_steps(tmp_path))
    writer = psutil.Process(writer_pid())
    writer.suspend()
    try:
        for step in range(5, 105, 5):
            transport.send(steps(step, step + 5, size=MIB))
        assert transport.dropped == {"a": 80}, "20 MiB are in flight, and no more"
        transport.flush()
        assert losses.counts == transport.dropped == {"a": 100}
        assert "stall_timeout" in losses.causes[0]
        assert transport.notices() == []
        if comes_back:
            writer.resume()
            eventually(lambda: transport.dropped == {"a": 80})
        transport.close(clean=True)
        eventually(lambda: not writer.is_running() or writer.status() == psutil.STATUS_ZOMBIE)
    finally:
        if writer.is_running():
            writer.kill()

    stored = 25 if comes_back else 5
    assert stored_steps(tmp_path) == list(range(stored))
    assert transport.dropped == capture.open(tmp_path).dropped == {"a": 105 - stored}


def test_a_slow_writer_slows_its_worker_and_drops_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_transport, "IN_FLIGHT_BYTES", 11 << 20)

    def slow_down(writer):
        add = writer._writer.store.add
        writer._writer.store.add = lambda *arguments: (time.sleep(0.1), add(*arguments))

    losses = Losses()
    transport = RayTransport(Destination(tmp_path), losses)
    in_writer(slow_down)
    for step in range(0, 50, 5):
        transport.send(steps(step, step + 5, size=MIB))
        assert step < 10 or len(capture.open(tmp_path).index()) >= step - 5
    transport.close(clean=True)
    assert (stored_steps(tmp_path), losses.causes) == (list(range(50)), [])


def test_losing_ray_inside_a_session_is_a_counted_loss_and_starts_no_new_ray(
    ray_cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_ADDRESS", ray_cluster.address)
    monkeypatch.setenv(ray_writer.GROUP, "left")
    losses = Losses()
    transport = RayTransport(Destination(tmp_path), losses)
    transport.send(steps(0, 5))
    transport.flush()
    ray.shutdown()
    transport.send(steps(5, 8))
    transport.close(clean=True)

    assert not ray.is_initialized()
    assert losses.counts == transport.dropped == {"a": 3}
    assert "Ray was shut down" in losses.causes[0]
    assert stored_steps(tmp_path) == [0, 1, 2, 3, 4]
    assert not capture.open(tmp_path).complete
    ray.init()
    ray_writer.retire("left")


class SlowToUnpickle:
    def __reduce__(self):
        return time.sleep, (11,)


@pytest.mark.slow
def test_a_loss_is_stored_though_the_new_writer_is_slow_to_start(tmp_path, monkeypatch):
    """As on a busy machine, where a new process may take far longer than `stall_timeout`."""
    transport = RayTransport(Destination(tmp_path, stall_timeout=0.5), Losses())
    start = ray_transport.start_writer

    def start_slowly(config):
        destination = replace(config.destination, description={"delay": SlowToUnpickle()})
        return start(replace(config, destination=destination))

    monkeypatch.setattr(ray_transport, "start_writer", start_slowly)
    writer = psutil.Process(writer_pid())
    writer.suspend()
    try:
        transport.send(steps(0, 5))
        transport.close(clean=True)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            writer.kill()
    assert transport.dropped == capture.open(tmp_path).dropped == {"a": 5}
