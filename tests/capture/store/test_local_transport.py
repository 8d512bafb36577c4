import gc
import json
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter

import numpy as np
import psutil
import pytest
from faulty import FaultyFiles
from private import Destination, LocalTransport, connect, environment, open_files, replace
from synthetic import block, writing

import capture


class Sender:
    def __init__(self, path, **options):
        self.produced, self.told, self.causes = 0, Counter(), []
        self.transport = connect(Destination(path, via="local", **options), self._on_loss)

    def _on_loss(self, counts, cause):
        self.told.update(counts)
        self.causes.append(cause)

    def send(self, records=4, size=16):
        steps = self.produced + np.arange(records)
        self.transport.send([block("x", np.repeat(steps[:, None], size, 1), step=steps)])
        self.produced += records

    def stored(self):
        run = capture.open(self.transport.path)
        records = list(run.records())
        assert all((record.value == record.step).all() for record in records)
        assert len(records) + run.dropped.get("x", 0) == self.produced
        assert run.dropped == self.transport.dropped
        return len(records)


@pytest.fixture
def files(tmp_path, monkeypatch):
    files = FaultyFiles(open_files(tmp_path))
    replace(monkeypatch, session_files=lambda *_, **__: files)
    yield files
    files.answering.set()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_records_become_readable_while_the_job_idles(tmp_path):
    sender = Sender(tmp_path, flush_every=0.05)
    sender.send()
    sender.transport.lose({"y": 3})
    eventually(
        lambda: capture.open(tmp_path).dropped == {"y": 3} and len(capture.open(tmp_path).index()) == 4
    )
    assert not capture.open(tmp_path).closed
    sender.transport.close(clean=True)
    assert not sender.told


def test_a_slow_store_holds_the_sender_back_and_drops_nothing(tmp_path, files, monkeypatch):
    replace(monkeypatch, QUEUED_BYTES=5 << 20)
    sender = Sender(tmp_path)
    files.answering.clear()
    thread = threading.Thread(target=lambda: [sender.send(size=1 << 16) for _ in range(10)])
    thread.start()
    eventually(lambda: sender.produced >= 8)
    thread.join(0.3)
    assert sender.produced == 8
    files.answering.set()
    thread.join()
    sender.transport.close(clean=True)
    assert sender.stored() == 40


def test_a_stalled_store_is_given_up_on_and_may_come_back(tmp_path, files, monkeypatch):
    replace(monkeypatch, QUEUED_BYTES=5 << 20)
    sender = Sender(tmp_path, stall_timeout=0.5)
    files.answering.clear()
    for _ in range(200):  # were each to wait out the timeout, this would take minutes
        sender.send(size=1 << 16)
    sender.transport.post({})
    sender.transport.flush()
    assert sender.transport.dropped == sender.told == {"x": 800}
    assert "has not answered for 0.5 s" in sender.causes[0]

    files.answering.set()
    eventually(lambda: sender.transport.flush() or sender.transport.dropped["x"] < 800)
    sender.send()
    sender.transport.close(clean=True)
    assert sender.stored() in (8, 12)


def test_posting_waits_for_no_store_and_the_latest_notice_is_stored_by_a_flush_or_a_close(tmp_path, files):
    transport, stored = Sender(tmp_path).transport, tmp_path / "notices" / "0-0.json"
    files.answering.clear()
    for epoch in range(100):
        transport.post({"epoch": epoch})
    assert not stored.exists()
    threading.Timer(0.1, files.answering.set).start()
    transport.flush()
    assert json.loads(stored.read_text()) == {"epoch": 99}

    transport.post({"epoch": 100})
    eventually(lambda: json.loads(stored.read_text()) == {"epoch": 100})
    transport.post({"epoch": 101})
    transport.close(clean=True)
    assert json.loads(stored.read_text()) == {"epoch": 101}
    assert capture.open(tmp_path).complete


@pytest.mark.parametrize("recovers", [True, False])
def test_a_notice_that_fails_is_tried_again_and_the_run_is_not_complete_without_it(tmp_path, recovers):
    transport = Sender(tmp_path).transport
    (tmp_path / "notices").touch()  # a file, where the folder should be
    transport.post({"patched": ["h"]})
    transport.flush()
    if recovers:
        (tmp_path / "notices").unlink()
    transport.close(clean=True)
    run = capture.open(tmp_path)
    assert (run.closed, run.complete, run.patched) == (True, recovers, ["h"] * recovers)


def test_closing_does_not_wait_for_ever(tmp_path, files):
    sender = Sender(tmp_path, stall_timeout=0.1)
    files.answering.clear()
    sender.send()
    sender.transport.close(clean=True)
    assert sender.transport.dropped == sender.told == {"x": 4}
    assert not capture.open(tmp_path).complete
    files.answering.set()
    eventually(lambda: capture.open(tmp_path).closed)
    sender.stored()


@pytest.mark.parametrize("landing", [False, True])
@pytest.mark.parametrize("failing", range(10))
def test_whichever_write_fails_stored_and_dropped_add_up(tmp_path, files, failing, landing):
    sender = Sender(tmp_path)
    files.fail_after, files.landing = failing, landing
    for _ in range(3):
        sender.send(records=3, size=1 << 16)
        sender.transport.flush()
    sender.transport.close(clean=True)
    assert sender.stored() >= 6
    assert sender.told == Counter(sender.transport.dropped)


def test_a_store_that_vanishes_is_not_made_again(tmp_path):
    sender = Sender(tmp_path / "run")
    sender.send()
    sender.transport.flush()
    shutil.rmtree(tmp_path / "run")
    sender.send(records=5)
    sender.transport.close(clean=True)
    assert sender.transport.dropped == sender.told == {"x": 5}
    assert "removed or unmounted" in sender.causes[0]
    assert not (tmp_path / "run").exists()


FILL = """
import json, sys, numpy as np, capture
from synthetic import block
from private import Destination, connect
causes = []
transport = connect(Destination(sys.argv[1], max_size=10**9), lambda counts, cause: causes.append(cause))
for step in range(400):
    transport.send([block("x", np.full((1, int(sys.argv[2])), step), step=step)])
    if step % 3 == 0:
        transport.flush()
transport.close(clean=True)
run = capture.open(sys.argv[1])
records = list(run.records("x"))
assert all((record.value == record.step).all() for record in records)
assert 0 < len(records) == 400 - run.dropped["x"] == 400 - transport.dropped["x"] < 400
assert "No space left" in causes[0] and "Free some space" in causes[0], causes[0]
"""


HALF = """
import shutil, sys, numpy as np, capture
from synthetic import block
from private import Destination, connect
path, taps, size, steps = sys.argv[1], *map(int, sys.argv[2:])
causes, free = [], shutil.disk_usage(path[:-4]).free
for attempt in range(2):
    transport = connect(Destination(path, if_exists="resume"), lambda counts, cause: causes.append(cause))
    for step in range(attempt * steps, (attempt + 1) * steps):
        transport.send([block(f"x{tap}", np.full((1, size), step), step=step) for tap in range(taps)])
        if step % 3 == 0:
            transport.flush()
            assert shutil.disk_usage(path).free >= free / 2
    transport.close(clean=True)
assert 0.5 * free <= shutil.disk_usage(path).free < 0.8 * free
run = capture.open(path)
whole = [one for one in run.records("x0") if one.value is not None and (one.value == one.step).all()]
assert len(whole) > 2 and run.stats("x0")["mean"].tolist() == list(range(2 * steps))
assert (run.dropped_values["x0"], run.dropped, run.complete) == (2 * steps - len(whole), {}, False)
assert "half of the space" in causes[0] and "max_size=" in causes[0], causes
"""


def on_small_disk(folder, script, *arguments):
    """The disk is a tmpfs that only the child can see."""
    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=6m none "$0" && exec "$@"',
        str(folder),
    ]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("can't mount a tmpfs in a private namespace")
    command = [*mounted, sys.executable, "-c", script, str(folder / "run"), *map(str, arguments)]
    subprocess.run(command, check=True, env=environment())


@pytest.mark.parametrize("size", [3000, 100_000])
def test_a_full_disk(tmp_path, size):
    on_small_disk(tmp_path, FILL, size)


@pytest.mark.parametrize(("taps", "size", "steps"), [(1, 50_000, 30), (20, 200, 120)])
def test_by_default_a_run_takes_half_of_the_free_space_and_then_keeps_statistics(tmp_path, taps, size, steps):
    on_small_disk(tmp_path, HALF, taps, size, steps)


def test_sending_after_closing_is_a_loss(tmp_path):
    sender = Sender(tmp_path)
    sender.transport.close(clean=False)
    sender.send()
    sender.transport.flush()
    sender.transport.close(clean=True)
    assert sender.told == {"x": 4}
    assert (capture.open(tmp_path).closed, capture.open(tmp_path).complete) == (True, False)


def test_threads_may_send_at_once(tmp_path):
    with writing(tmp_path, flush_every=0.01) as run:

        def send(replica):
            for step in range(200):
                run.transport.send([block("x", np.array([[step, replica]]), step=step, replica=replica)])

        threads = [threading.Thread(target=send, args=(replica,)) for replica in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert capture.open(tmp_path)["x"].values.tolist() == [[s, r] for s in range(200) for r in range(4)]


def test_a_hundred_sessions_leave_no_thread_file_or_transport(tmp_path):
    def held():
        gc.collect()
        transports = sum(type(item) is LocalTransport for item in gc.get_objects())
        return threading.active_count(), psutil.Process().num_fds(), transports

    for number in range(101):
        with writing(tmp_path / str(number)) as run:
            run.taps("x", np.ones((3, 300)))
            run.transport.notices()
        assert capture.open(tmp_path / str(number))["x"].sum() == 900
        if number == 0:
            before = held()
    assert all(after <= first for after, first in zip(held(), before, strict=True))
