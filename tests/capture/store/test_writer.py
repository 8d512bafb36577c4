"""The writer against a model: a dict of the records that it was given."""

import contextlib
import itertools
import math
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faulty import FaultyFiles, new_run
from hypothesis import given, settings
from hypothesis import strategies as st
from private import Encoder, Writer, replace
from synthetic import block

import capture
from capture import Ragged, Sparse

DTYPES = [bool, "i1", "u2", "i8", "f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
NAMES = ["a", "A", "a/grad", "../../x", "é 名\n\0", "n" * 1024]


def exactly(value):
    """Something that is equal only for values of the same type, dtype, shape and bits."""
    if isinstance(value, Ragged):
        return "ragged", exactly(value.values), [exactly(splits) for splits in value.row_splits]
    if isinstance(value, Sparse):
        return "sparse", exactly(value.values), exactly(value.indices), value.dense_shape
    if value is None:
        return None
    return value.dtype, value.shape, value.tolist() if value.dtype == object else value.tobytes()


def stored(path):
    records = list(capture.open(path).records())
    found = {record.seq: (record.name, exactly(record.value)) for record in records}
    assert len(found) == len(records)
    return found


def random_block(random, seqs):
    count, kind = (
        int(random.integers(1, 6)),
        random.choice(["dense"] * 8 + ["string", "ragged", "sparse", "stats"]),
    )
    shape = [(), (3,), (0, 2), (5, 2), (2, 2), (40, 2), (1,) * 16, (2, int(random.integers(9)))][
        random.integers(8)
    ]
    dtype = np.dtype(DTYPES[random.integers(len(DTYPES))] if random.random() < 0.3 else "f4")
    # As in a drained buffer: any bits, and a gap after each record.
    size = math.prod(shape) * dtype.itemsize
    pages = random.integers(0, 2 if dtype == "?" else 256, (count, size + 16), np.uint8)
    values = pages[:, :size].view(dtype).reshape(count, *shape)
    if kind == "string":
        values = np.array([random.bytes(n % 4) for n in range(values.size)], object).reshape(values.shape)
    elif kind == "ragged":
        values = [Ragged(v.reshape(-1), (np.array([0, 0, v.size], "i4"),)) for v in values[:, None]]
    elif kind == "sparse":
        values = [Sparse(np.array([[4]]), v, (7, *shape)) for v in values[:, None]]
    numbers = [next(seqs) for _ in range(count)]
    return block(NAMES[random.integers(len(NAMES))], values, step=numbers, stats=kind == "stats", nonfinite=0)


@pytest.mark.filterwarnings("ignore:invalid value")  # random bits include signalling NaNs
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**32),
    actions=st.lists(
        st.sampled_from(["add"] * 5 + ["commit"] * 2 + ["age", "crash", "seal", "fail"]), min_size=12
    ),
    compression=st.sampled_from([None, None, "zstd", "lz4"]),
    chunk=st.sampled_from([48, 256, 4096]),
)
def test_what_is_durable_is_read_back_exactly(tmp_path_factory, seed, actions, compression, chunk):
    path, random, seqs = tmp_path_factory.mktemp("run"), np.random.default_rng(seed), itertools.count()
    files, now, batches = FaultyFiles(new_run(path)), [0.0], []

    def start():
        files.fail_after = None
        return Writer(files, 0, "w0", compression=compression, clock=lambda: now[0])

    def expected(last):
        records = [b.record(row, 0) for blocks in batches[:last] for b in blocks for row in range(len(b))]
        return {record.seq: (record.name, exactly(record.value)) for record in records}

    def send():  # as a sender that holds each batch until it is durable
        for number, blocks in enumerate(batches, 1):
            writer.add("sender", number, blocks)

    with pytest.MonkeyPatch.context() as patch:
        small = {"CHUNK_BYTES": chunk, "HELD_BYTES": 1024, "_SMALLEST_CHUNK": 32, "_SMALLEST_VIEW": 64}
        replace(patch, **small, _PINNED_BATCHES=3, _MOST_CHUNKS=8)
        writer, early = start(), []
        for action in actions:
            with contextlib.suppress(capture.StoreError):
                if action == "add":
                    batches.append([random_block(random, seqs) for _ in range(random.integers(1, 5))])
                    send()
                elif action == "commit":
                    writer.commit()
            if action == "age":
                now[0] += 601
            elif action == "crash":
                writer = start()
            elif action == "seal":
                capture.seal(path)
            elif action == "fail":
                files.fail_after, files.landing = int(random.integers(6)), bool(random.integers(2))
            elif action == "commit":
                durable = expected(writer.durable.get("sender", 0))
                assert stored(path) == durable
                early.append((capture.open(path), capture.open(path).records(), durable))
        files.fail_after = None
        send()
        writer.close()
    assert stored(path) == expected(len(batches))
    assert not list(path.glob("live/*/*"))
    assert sum(pq.read_metadata(file).num_rows for file in path.glob("index/*/*")) == len(stored(path))
    # Readers from before the sealing still see what they saw then.
    for run, records, durable in early[:2]:
        for found in (records, run.records()):
            assert {record.seq: (record.name, exactly(record.value)) for record in found} == durable


def test_a_successor_skips_what_each_source_had_committed(tmp_path):
    files = new_run(tmp_path)
    batches = [
        (f"worker{worker}", step, [block("x", np.array([10 * worker + step]), step=step, worker=worker)])
        for step in range(3)
        for worker in range(2)
    ]
    first = Writer(files, 0, "shared")
    for batch in batches[:3]:
        first.add(*batch)
    first.commit()
    first.add(*batches[3])
    assert Writer(files, 0, "other").durable == {}
    second = Writer(files, 0, "shared")
    assert second.durable == {"worker0": 1, "worker1": 0}
    for batch in batches:
        second.add(*batch)
    second.close()
    assert capture.open(tmp_path)["x"].values.tolist() == [0, 10, 1, 11, 2, 12]


def test_rows_that_could_not_be_encoded_for_the_index_are_sealed_from_their_live_files(tmp_path, monkeypatch):
    now, append = [0.0], Encoder.append
    writer = Writer(new_run(tmp_path), 0, "w0", clock=lambda: now[0])

    def out_of_memory(encoder, table):
        if "value" not in table.column_names and table["step"][0].as_py() in (1, 6):
            raise MemoryError
        append(encoder, table)

    monkeypatch.setattr(Encoder, "append", out_of_memory)
    for step in range(8):
        now[0] += 400
        writer.add("sender", step, [block("x", np.array([step]), step=step)])
        with contextlib.suppress(MemoryError):
            writer.commit()
    monkeypatch.undo()
    writer.close()
    assert capture.open(tmp_path)["x"].values.tolist() == list(range(8))
    assert pq.read_table(tmp_path / "index").num_rows == 8


@pytest.mark.slow
def test_a_week_of_500_taps_leaves_few_index_files(tmp_path):
    """Each tap fires twice an hour. Commits are 200 s apart, not 2 s: sealing goes by the clock."""
    now, week = [0.0], 7 * 24 * 3600
    writer = Writer(new_run(tmp_path), 0, "w0", clock=lambda: now[0])
    taps = [block(f"layer{tap}", np.ones((1, 4)), stats=True) for tap in range(500)]
    most_live = most_sealed = 0
    for commit in range(week // 200):
        now[0] += 200
        firing = taps[commit % 9 :: 9]
        for place, one in enumerate(firing):
            one.keys["step"], one.keys["seq"] = commit, 100 * commit + place
        writer.add("sender", commit, firing)
        writer.commit()
        most_live = max(most_live, len(list((tmp_path / "live" / writer.name).iterdir())))
        most_sealed = max(most_sealed, len(list(tmp_path.glob("index/*/*"))))
    writer.close()
    assert most_sealed <= 15  # of 756 that were sealed, 3 wait in each of 5 rounds of merging
    assert len(list(tmp_path.glob("index/*/*"))) == 1
    assert most_live <= 4
    run = capture.open(tmp_path)
    assert (len(run.taps), len(run.index(step=2007))) == (500, 56)


def test_changing_shapes_make_few_arrays(tmp_path):
    writer = Writer(new_run(tmp_path), 0, "w0")
    for step in range(200):
        writer.add("sender", step, [block("x", np.full((1, 2, step + 1), step), step=step)])
    writer.close()
    assert len(list(tmp_path.glob("values/*/*/zarr.json"))) == 5
    for record in capture.open(tmp_path).records("x"):
        np.testing.assert_array_equal(record.value, np.full((2, record.step + 1), record.step))


@pytest.mark.parametrize("taps", [1, 40])
def test_memory_is_bounded_though_each_view_pins_a_whole_buffer(tmp_path, monkeypatch, taps):
    replace(monkeypatch, HELD_BYTES=1 << 20)
    writer = Writer(new_run(tmp_path), 0, "w0")
    tracemalloc.start()
    try:
        for step in range(120):
            drained = np.zeros((1, 1 << 20), np.uint8)
            views = [drained[:, : (33 << 10) + step] for _ in range(taps)]
            writer.add(
                "s", step, [block(f"t{n}", view, step=step, nonfinite=0) for n, view in enumerate(views)]
            )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 24 << 20


@pytest.mark.parametrize(("records", "later_drains"), [(5, 15), (129, 0)])
def test_a_tap_that_falls_silent_lets_go_of_its_drain_and_of_a_huge_one_at_once(
    tmp_path, records, later_drains
):
    writer = Writer(new_run(tmp_path), 0, "w0")
    drained = np.zeros((records, 512 << 10), np.uint8)  # whole chunks, and one record more
    writer.add("s", 0, [block("early", drained, step=range(records), nonfinite=0)])
    drained = weakref.ref(drained)
    for step in range(1, 1 + later_drains):
        writer.add("s", step, [block("late", np.zeros(1, "f4"), step=step, nonfinite=0)])
    assert drained() is None


def test_memory_and_open_files_are_flat_at_ten_times_the_steps(tmp_path):
    now, held = [0.0], []
    writer = Writer(new_run(tmp_path), 0, "w0", clock=lambda: now[0])
    tracemalloc.start()
    try:
        for commit in range(200):
            now[0] += 100
            steps = 512 * commit + np.arange(512)
            writer.add("s", commit, [block(name, np.ones((512, 16)), step=steps) for name in "ab"])
            writer.commit()
            memory = tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes()
            held.append((memory, psutil.Process().num_fds()))
    finally:
        tracemalloc.stop()
    early, late = np.max(held[:20], axis=0), np.max(held[-20:], axis=0)
    assert late[0] < early[0] + (1 << 20)
    assert late[1] <= early[1]
