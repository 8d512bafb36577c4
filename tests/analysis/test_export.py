import csv
import zipfile

import duckdb
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from private import LiveEvents
from synthetic import writing

import capture
from capture import Ragged, Sparse

RNG = np.random.default_rng(0)
WIDE = RNG.normal(size=(2, 5, 4, 100)).astype("f4")  # replica, step, example, unit
LOSS = np.float32([4, 3, 2, np.nan, 1])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "run"
    with writing(path) as run:
        for replica in range(2):
            run.taps("d/output", WIDE[replica], replica=replica)
        run.taps("loss", LOSS)
        run.taps("loss", np.float32([7, 9]), mode="eval", train_step=4)
        run.taps("reduced", WIDE[0], stats=True)
        run.tap("half", np.array([1.5, -2], ml_dtypes.bfloat16))
        run.tap("=words", np.array([b"=1+1", b'a,"b"\n'], object))
        run.tap("ragged", Ragged(np.arange(3), (np.array([0, 1, 1, 3]),)))
        run.tap("sparse", Sparse(np.array([[7], [2]]), np.float32([[1, 2], [3, 4]]), (9, 2)))
        run.tap("grows", np.ones((1, 2), "i2"))
        run.tap("grows", np.ones((1, 3), "i2"), step=1)
    return path


def test_npz_holds_every_kind_of_value_with_no_pickle(stored, tmp_path):
    with np.load(capture.export(stored, tmp_path / "a b" / "é.npz")) as file:
        data = dict(file)
    np.testing.assert_array_equal(data["d/output"], WIDE.swapaxes(0, 1).reshape(40, 100), strict=True)
    (entry,) = (row for row in data["d/output#index"] if (row["step"], row["replica"]) == (3, 1))
    np.testing.assert_array_equal(data["d/output"][entry["start"] : entry["stop"]], WIDE[1, 3])
    np.testing.assert_array_equal(data["loss"][data["loss#index"]["mode"] == "train"], LOSS)
    np.testing.assert_allclose(data["reduced#index"]["max"], WIDE[0].max(axis=(1, 2)))
    np.testing.assert_array_equal(data["half"], np.float32([1.5, -2]), strict=True)
    assert data["=words#0"].tolist() == [b"=1+1", b'a,"b"\n']
    assert data["ragged#0.row_splits_0"].tolist() == [0, 1, 1, 3]
    assert data["sparse#0.indices"].tolist() == [[7], [2]]
    assert (data["grows#0"].shape, data["grows#1"].shape) == ((1, 2), (1, 3))


def test_npz_keeps_the_nul_bytes_that_end_a_string(path, tmp_path):
    words = [b"a\0\0", b"\0", b"", b"a\0b"]
    with writing(path) as run:
        run.tap("x", np.array(words, object))
    with np.load(capture.export(path, tmp_path / "a.npz")) as file:
        assert [
            word.ljust(n, b"\0") for word, n in zip(file["x#0"], file["x#0.lengths"], strict=True)
        ] == words


def test_npz_names_stay_apart_and_inside_the_archive(tmp_path):
    names = ["../up", "/root", "a/../b", "a", "a.npy", "a#index", "a%23index", "c:\\d", "a/"]
    with writing(tmp_path / "run") as run:
        for number, name in enumerate(names):
            run.tap(name, np.int32(number))
    path = capture.export(tmp_path / "run", tmp_path / "out.npz")
    with np.load(path) as file, zipfile.ZipFile(path) as archive:
        assert sorted(file[key].item() for key in file if "#" not in key) == list(range(len(names)))
        for member in archive.namelist():
            assert not {"", ".", ".."} & set(member.split("/"))


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_duckdb_queries_the_statistics(stored, tmp_path, suffix):
    path = capture.export(stored, tmp_path / f"out.{suffix}", taps=["d/*", "reduced"], step=slice(1, 3))
    query = f"select step, std from '{path}' where name = 'd/output' and replica = 1"
    steps, stds = zip(*duckdb.sql(query).fetchall(), strict=True)
    assert steps == (1, 2, 3)
    np.testing.assert_allclose(stds, WIDE[1, 1:4].std(axis=(1, 2)), rtol=1e-5)
    assert duckdb.sql(f"select count(*) from '{path}'").fetchall() == [(9,)]


def test_parquet_values(stored, tmp_path):
    frame = pd.read_parquet(
        capture.export(stored, tmp_path / "v.parquet", taps="d/output", values=True, replica=1)
    )
    np.testing.assert_array_equal(np.stack(frame["value"]), WIDE[1].reshape(5, -1))


def test_csv_values_are_exact_and_text_stays_text(stored, tmp_path):
    def cells(name, **options):
        with capture.export(stored, tmp_path / "v.csv", taps=name, **options).open(newline="") as file:
            return list(csv.DictReader(file))

    def values(name):
        return [(row["position"], row["value"]) for row in cells(name, values=True)]

    wide = cells("d/output", values=True, step=2, replica=0)
    np.testing.assert_array_equal(np.float32([row["value"] for row in wide]), WIDE[0, 2].ravel())
    assert values("=words") == [("[0]", "'=1+1"), ("[1]", 'a,"b"\n')]
    assert values("ragged") == [("[0, 0]", "0"), ("[2, 0]", "1"), ("[2, 1]", "2")]
    assert values("sparse") == [("[7, 0]", "1.0"), ("[7, 1]", "2.0"), ("[2, 0]", "3.0"), ("[2, 1]", "4.0")]
    assert values("half") == [("[0]", "1.5"), ("[1]", "-2.0")]
    assert cells("=words")[0]["name"] == cells("=words", values=True)[0]["name"] == "'=words"


def test_tensorboard_reads_the_events(stored, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for _ in range(2):  # a second export replaces the first
        capture.export(stored, tmp_path, format="tensorboard")
    train, valid = (
        EventAccumulator(str(tmp_path / mode), {"histograms": 0}).Reload() for mode in ("train", "eval")
    )
    np.testing.assert_array_equal([event.value for event in train.Scalars("loss")], LOSS)
    assert [(event.step, event.value) for event in valid.Scalars("loss")] == [(4, 8)]
    np.testing.assert_allclose(
        [e.value for e in train.Scalars("d/output/std")], WIDE.std(axis=(0, 2, 3)), 1e-5
    )
    for name, values in (("d/output", WIDE[:, 2]), ("reduced", WIDE[0, 2])):
        histogram = train.Histograms(name)[2].histogram_value
        below = [np.sum(values <= limit) for limit in histogram.bucket_limit]
        assert np.cumsum(histogram.bucket).tolist() == below
        assert histogram.num == values.size


@pytest.mark.parametrize("format", ["npz", "parquet", "csv", "tensorboard"])
def test_an_empty_and_a_live_run_export(tmp_path, format):
    with writing(tmp_path / "run") as run:
        assert capture.export(tmp_path / "run", tmp_path / "empty", format=format).exists()
        run.taps("x", WIDE[0])
        run.flush()
        live = capture.export(tmp_path / "run", tmp_path / "live", format=format)
    closed = capture.export(tmp_path / "run", tmp_path / "closed", format=format)
    live, closed = (next(path.rglob("*tfevents*")) if path.is_dir() else path for path in (live, closed))
    assert live.stat().st_size == closed.stat().st_size > 300


def test_a_failed_export_leaves_the_old_file(tmp_path):
    with writing(tmp_path / "run") as run:
        run.taps("x", WIDE[0])
    (chunk,) = tmp_path.glob("run/values/**/c.*")
    chunk.write_bytes(chunk.read_bytes()[::-1])
    (tmp_path / "out.npz").write_text("old")
    with pytest.raises(capture.StoreError, match=str(chunk)):
        capture.export(tmp_path / "run", tmp_path / "out.npz")
    assert (tmp_path / "out.npz").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npz", "run"]


@pytest.mark.parametrize(
    ("file", "options", "error", "words"),
    [
        ("out.xlsx", {}, ValueError, "suffix"),
        ("out.csv", {"format": "tsv"}, ValueError, "'tsv' is not a format"),
        ("out.csv", {"taps": "los"}, KeyError, "Did you mean 'loss'"),
        ("out.csv", {"stpe": 1}, TypeError, "Did you mean 'step'"),
        ("out.parquet", {"values": True}, ValueError, "holds one tap"),
        ("out.csv", {"values": True, "taps": "reduced"}, ValueError, "Only statistics"),
        ("run/index/out.parquet", {}, ValueError, "inside the run"),
    ],
)
def test_mistakes(stored, file, options, error, words):
    with pytest.raises(error, match=words):
        capture.export(stored, stored.parent / file, **options)
    assert not (stored.parent / file).exists()


def test_live_events_end_with_the_whole_of_a_validation_pass_that_paused(path, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    with writing(path) as run:
        live = LiveEvents(str(path), 0, str(tmp_path / "logs"), None)
        for step, (after, loss) in enumerate([(9, 1.0), (9, 2.0), (9, 6.0), (19, 7.0)]):
            run.tap("loss", loss, mode="eval", step=step, train_step=after)
            run.flush()
            live.write()
            live.write()  # a look that brings nothing
    (file,) = (tmp_path / "logs").glob("eval/*")
    data, shown = file.read_bytes(), {}
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = Event.FromString(data[12:end]), data[end + 4 :]
        for value in event.summary.value:
            shown[event.step] = value.simple_value
    assert shown == {9: 3, 19: 7}
