"""`keep="fingerprint"`."""

import hashlib
import itertools

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from private import fingerprint, fingerprint_of_pieces, main
from small_models import scale
from stored import column, records

import capture

RANDOM = np.random.default_rng(0)
DTYPES = [
    "bool",
    "int8",
    "float16",
    ml_dtypes.bfloat16,
    "float32",
    "int32",
    "int64",
    "uint64",
    "float64",
    "complex64",
]


def by_the_format_page(array):
    """With Python's integers, as docs/reference/format.md defines it."""
    width = array.itemsize // 2 if array.dtype.kind == "c" else array.itemsize
    data, keys = array.tobytes(), hashlib.shake_128(b"capture").digest(1024)
    golden, total = 0x9E3779B97F4A7C15, 0
    words = [int.from_bytes(data[n : n + width], "little") for n in range(0, len(data), width)]
    for place, word in enumerate(words):
        row, at = divmod(place, 128)
        key = ((row + 1) * golden + 2**63) % 2**64 - 2**63
        total += (
            (word ^ word >> 32)
            * (int.from_bytes(keys[8 * at : 8 * at + 8], "little") | 1)
            * (key ^ key >> 32 | 1)
        )
    return (total + (len(words) + 1) * golden) % 2**64


def test_it_is_the_same_in_every_mode_and_for_every_dtype(path, compiled):
    arrays = {
        np.dtype(dtype).name: RANDOM.normal(0, 50, (3, 101)).astype("int64").astype(dtype) for dtype in DTYPES
    }
    arrays |= {
        "scalar": np.float32(-0.0),
        "empty": np.zeros((0, 3), "f4"),
        "odd": np.float32([np.nan, 1e-42, -np.inf]),
    }

    @compiled
    def step(tensors):
        capture.tap("t", tensors)
        capture.tap("masked", tensors["float32"][tensors["float32"] > 0])

    with capture.session(path, keep="fingerprint"):
        step({name: tf.constant(array) for name, array in arrays.items()})
    expected = {f"t/{name}": array for name, array in arrays.items()}
    expected["masked"] = arrays["float32"][arrays["float32"] > 0]
    index = capture.open(path).index().set_index("name")
    assert index["fingerprint"].to_dict() == {name: by_the_format_page(a) for name, a in expected.items()}
    assert index["shape"].to_dict() == {name: array.shape for name, array in expected.items()}
    (record,) = records(path, "t/int8")
    assert (record.value, record.stats, record.fingerprint) == (
        None,
        None,
        by_the_format_page(arrays["int8"]),
    )
    assert not list(path.glob("values/*/*"))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_bit_a_swap_of_rows_and_two_signs_each_change_it(dtype):
    x = RANDOM.normal(size=(6, 64)).astype(dtype)
    variants = [x, -x, np.zeros_like(x), np.zeros_like(x)[1:]]
    for bit in range(0, x.nbytes * 8, 7):
        variants.append(changed := x.copy())
        changed.reshape(-1).view("u1")[bit // 8] ^= 1 << bit % 8
    for pair in itertools.combinations(range(len(x)), 2):
        variants.append(changed := x.copy())
        changed[list(pair)] = x[list(pair[::-1])]
    for pair in itertools.combinations([*range(0, x.size, 16), 1, 129], 2):
        variants.append(changed := x.copy())
        changed.reshape(-1)[list(pair)] *= -1
    assert len(set(map(fingerprint, variants))) == len(variants)
    assert fingerprint_of_pieces(np.split(x.ravel(), [5, 200])) == fingerprint(x)


def record(path, change=0.0, **options):
    w = tf.Variable(tf.ones(300))

    @tf.function
    def step(nudge):
        with tf.GradientTape() as tape:
            h = capture.tap("h", w * (2 + nudge), grad=True)
            loss = tf.reduce_sum(h * h)
        tape.gradient(loss, w)
        capture.tap("other", [tf.constant(["a", "bc"]), tf.ragged.constant([[1], [2, 3]]), tf.sparse.eye(2)])

    with capture.session(path, **options):
        for number in range(4):
            capture.step()(step)(tf.constant(change * (number >= 2)))
    return path


def test_diff_compares_them_with_fingerprints_and_with_values(tmp_path, capsys):
    digests = record(tmp_path / "digests", keep="fingerprint", values_every=3)
    assert [digest is None for digest in column(digests, "h", "fingerprint")] == [True, False, False, True]
    for keep in ("values", "fingerprint"):
        same = capture.diff(digests, record(tmp_path / keep, keep=keep))
        assert (same.first, same.compared) == (None, 20)
        first = capture.diff(record(tmp_path / f"{keep}-off", 2.0**-22, keep=keep), digests).first
        assert (first.name, first.step) == ("h", 2)
        assert "fingerprints differ" in first.message
    assert main(["check", str(tmp_path / "fingerprint")]) == 2  # no rule judged anything
    assert "no rule could judge" in capsys.readouterr().out
    with pytest.warns(capture.CaptureWarning, match="Nothing was compared"):
        capture.diff(tmp_path / "fingerprint", record(tmp_path / "stats", keep="stats"))

    for run in (capture.open(digests), capture.open(tmp_path / "fingerprint")):
        stats = run.stats("h", step=1)
        assert (stats["count"].item(), stats[["mean", "l2", "nans"]].isna().all(axis=None)) == (300, True)
        assert capture.check(run) == []
        for name in ("a.csv", "a.npz", "a.parquet"):
            capture.export(run, tmp_path / name)
        capture.export(run, tmp_path / "events", format="tensorboard")
        capture.report(run, tmp_path / "a.html")
        assert [main([command, run.path, "h"]) for command in ("show", "stats")] == [0, 0]
    printed = capsys.readouterr()
    assert str(fingerprint(np.full(300, 2, "f4"))) in printed.out
    assert "No records have statistics." in printed.out
    assert "so those of 'h' are left out" in printed.err
    assert capture.open(digests).stats("h", by=())["records"].tolist() == [2]
    with pytest.raises(ValueError, match="Only fingerprints"):
        run["h"]


@pytest.mark.parametrize("drifts", [True, False])
def test_check_finds_replicas_that_are_one_bit_apart(path, drifts):
    import keras

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = scale(keras)
    step = tf.function(lambda: strategy.run(model, (tf.ones((1, 1)),)))
    with capture.session(path, keep="fingerprint"):
        capture.watch(model, what="weight")
        for number in range(9):
            if drifts and number == 4:
                strategy.experimental_local_results(model.weights[0].value)[1].assign([[1 + 2.0**-23]])
            capture.step()(step)()
    found = [(finding.rule, finding.name, finding.step) for finding in capture.check(path)]
    assert found == [("replica-drift", "d/kernel", 4)] * drifts
