"""`format_2/` was written by version 0.1.0, and every later version must read it. Never write it again.

Its first attempt recorded the steps 0 to 5 and kept step 1 for replay. The second had a `max_size`, ran 2 and 3 again
and was killed. The third began at 8 and was killed too.
"""

import io
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import zarr
from private import replace
from stored import assert_same_bits

import capture

X = np.arange(3000, dtype="f4").reshape(10, 3, 100)


@pytest.mark.parametrize("first", ["nothing", "seal", "resume"])
def test_a_run_of_format_2_reads(tmp_path, first):
    path = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "run")
    if first == "seal":
        assert capture.seal(path) == 20
    elif first == "resume":
        with capture.session(path, if_exists="resume"), capture.step():
            capture.tap("later", tf.constant(1))

    run = capture.open(path)
    steps = [0, 1, 4, 5, 2, 3, 8, 9]
    shown = X[steps] * np.array([1, 1, 1, 1, -1, -1, 1, 1], "f4")[:, None, None]
    assert (run["x"].dims[1:], run["x"]["step"].values.tolist()) == (("example", "unit"), steps)
    np.testing.assert_array_equal(run["x"], shown)
    np.testing.assert_array_equal(run.array("x", attempt=0), X[:6])
    np.testing.assert_array_equal(run["y/grad"], np.ones((8, 2)))
    np.testing.assert_allclose(run.stats("summary")["mean"], shown.mean((1, 2)))
    assert run.histogram("summary")["count"].sum() == shown.size
    assert run.index("digest")["fingerprint"].tolist()[:2] == [10382055031271384241, 3691990610265498801]
    assert next(run.records("words")).value.to_list() == [[], [b"a", b"bc"]]
    assert (run.dropped, run.gaps, run.replayable) == ({}, [range(4, 8)], [1])
    if first == "resume":
        assert [(record.attempt, record.step) for record in run.records("later")] == [(3, 10)]


def test_its_kept_step_replays(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("format_2"), tmp_path / "run")
    w = tf.Variable(5.0, name="w")

    @tf.function
    def step(x):
        loss = tf.reduce_sum(capture.tap("y", w * x[0, :2]))
        w.assign_sub(0.0)
        return loss

    assert (float(capture.replay(path, step, 1)), float(w)) == (X[1, 0, :2].sum(), 1)


def as_format_2(path, described):
    """Reads a kept array with plain `zarr` and NumPy, and writes it as version 0.1.0 did, in small chunks."""

    def write(name, array, dtype):
        chunks = tuple(2 + axis for axis in range(array.ndim))
        options = {"compressors": zarr.codecs.Crc32cCodec(), "config": {"write_empty_chunks": True}}
        zarr.create_array(path / name, data=array, chunks=chunks, **options)
        files = [str(file.relative_to(path / name)) for file in (path / name).rglob("*") if file.is_file()]
        return {"path": name, "dtype": dtype, "files": files}

    name, flat = f"{described['path']}-old", zarr.open_array(path / described["path"], mode="r")[:]
    if described["dtype"] != "string":
        return write(
            name, flat[: math.prod(described["shape"])].reshape(described["shape"]), described["dtype"]
        )
    parts = io.BytesIO(flat.tobytes())
    lengths, text = np.load(parts), np.load(parts)
    return {
        "lengths": write(f"{name}-lengths", lengths, "int64"),
        "bytes": write(f"{name}-bytes", text, "uint8"),
    }


@pytest.mark.parametrize("stored_format", [2, 3])
def test_any_kept_tensor_comes_back_bit_for_bit(path, monkeypatch, stored_format):
    replace(monkeypatch, _WHOLE_ARRAY_CHUNK=64)
    batch = [
        tf.random.stateless_normal([5, 7, 3], [0, 0]),
        tf.constant([[1.5, -0.0, np.nan]], tf.bfloat16),
        tf.constant([True, False, True]),
        tf.constant(1 + 2j),
        tf.zeros([3, 0], tf.int64),
        tf.constant([[b"a\0", b""], [b"\xff" * 100, b"d"]]),
    ]
    w = tf.Variable(0.0, name="w")

    @tf.function
    def step(*tensors):
        w.assign_add(capture.tap("one", tf.constant(1.0)))
        return tensors

    with capture.session(path, replay=[0], on_nonfinite="ignore"), capture.step():
        step(*batch)
    if stored_format == 2:
        (file,) = (path / "replay").glob("*.json")
        part = json.loads(
            file.read_text(), object_hook=lambda one: as_format_2(path, one) if "files" in one else one
        )
        file.write_text(json.dumps(part))
    assert capture.open(path).replayable == [0]
    *numbers, strings = capture.replay(path, step, 0)
    assert strings.numpy().tolist() == batch[-1].numpy().tolist()
    for got, wanted in zip(numbers, batch[:-1], strict=True):
        assert_same_bits(np.asarray(got), wanted)
