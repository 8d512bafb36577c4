"""What the format promises: plain files, damage that shows, and safety in opening a stranger's run."""

import errno
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from private import replace
from synthetic import writing

import capture
from capture import Ragged, StoreError

VALUES = np.random.default_rng(0).normal(size=(12, 5, 100)).astype("f4")


@pytest.fixture(autouse=True)
def two_records_to_a_chunk(monkeypatch):
    replace(monkeypatch, CHUNK_BYTES=4000)


@pytest.fixture
def path(tmp_path):
    with writing(tmp_path / "run") as run:
        run.taps("x", VALUES)
        run.taps("y", np.arange(12))
    return tmp_path / "run"


@pytest.fixture
def crashed(tmp_path):
    with writing(tmp_path / "run") as run:
        run.taps("y", np.arange(12))
        run.flush()
        return shutil.copytree(tmp_path / "run", tmp_path / "crashed")


def rewrite(file, column, value):
    """Gives every row one value, and keeps the footer, so that the file is sound in all else."""
    table = pq.read_table(file)
    table = table.set_column(table.schema.get_field_index(column), column, pa.array([value] * len(table)))
    with pq.ParquetWriter(file.with_suffix(".new"), table.schema, store_schema=False) as parquet:
        parquet.write_table(table)
        parquet.add_key_value_metadata(pq.read_metadata(file).metadata)
    file.with_suffix(".new").replace(file)


def plainly(path, name):
    rows = pq.read_table(path / "index", filters=[("name", "=", name)]).sort_by("seq").to_pylist()
    return [(zarr.open_array(path / row["array"], mode="r")[row["start"] : row["stop"]], row) for row in rows]


def test_the_documented_reader_works_where_capture_can_not_be_imported(tmp_path):
    with writing(tmp_path / "runs" / "a") as run:
        run.taps("y_pred", VALUES, dims=("example", "unit"))
    page = (Path(__file__).parents[3] / "docs/reference/format.md").read_text()
    script = "import sys; sys.modules.update(capture=None, analysis=None)\n"
    script += re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    script += "assert array.metadata.dimension_names == ('example', 'unit'); sys.stdout.buffer.write(value)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, stdout=subprocess.PIPE)
    assert done.stdout == VALUES[3].tobytes()
    query = re.search(r"```sql\n(.*?)```", page, re.DOTALL)[1].replace("runs/", f"{tmp_path}/runs/")
    assert duckdb.sql(query).fetchall() == [("y_pred", "train", 11, None)]


def test_duckdb_reads_the_statistics(path):
    query = f"SELECT step, mean, nonfinite FROM '{path}/index/*/*.parquet' WHERE name = 'y' AND step > 9"
    assert duckdb.sql(query).fetchall() == [(10, 10.0, "no"), (11, 11.0, "no")]


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
def test_zarr_reads_every_kind_of_value(tmp_path, compression):
    dtypes = ["?", "u1", "i8", "f2", "c8", ml_dtypes.bfloat16]
    with writing(tmp_path, compression=compression) as run:
        for dtype in dtypes:
            run.taps("x", VALUES[:3].clip(0).astype(dtype))
        run.taps("zeros", np.zeros_like(VALUES))
        run.tap("text", Ragged(np.array([b"ab", b"c"], object), (np.array([0, 2]),)))
    expected = [value.clip(0).astype(dtype) for dtype in dtypes for value in VALUES[:3]]
    for (found, _), value in zip(plainly(tmp_path, "x"), expected, strict=True):
        assert found.dtype == ("u2" if value.dtype == ml_dtypes.bfloat16 else value.dtype)
        np.testing.assert_array_equal(found.view(value.dtype), value)
    sizes = [chunk.stat().st_size for chunk in tmp_path.glob("values/zeros*/*/c.*")]
    assert len(sizes) == 6
    assert max(sizes) < 200 if compression else sizes == [4004] * 6
    parts = io.BytesIO(plainly(tmp_path, "text")[0][0].tobytes())
    assert [np.load(parts).tolist() for _ in range(3)] == [[2, 1], list(b"abc"), [0, 2]]
    assert len(dict(zarr.open_group(tmp_path / "values", mode="r").members(max_depth=None))) == 3 + 8


def test_sealing_makes_an_open_run_plain(tmp_path):
    with writing(tmp_path) as run:
        for step, value in enumerate(VALUES[:9]):
            run.tap("x", value[: 5 - step % 3], step=step)
            run.flush()
        assert (capture.seal(tmp_path), capture.seal(tmp_path)) == (9, 0)
        found = [value.tolist() for value, _ in plainly(tmp_path, "x")]
        assert found == [value[: 5 - step % 3].tolist() for step, value in enumerate(VALUES[:9])]
        run.tap("x", VALUES[9], step=9)
    assert [value.tolist() for value, _ in plainly(tmp_path, "x")] == [*found, VALUES[9].tolist()]


def flip_a_bit(file, place=100):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("harm", [Path.unlink, flip_a_bit, lambda file: file.write_bytes(bytes(4))])
def test_a_damaged_chunk_is_named_and_the_rest_reads(path, harm):
    (chunk,) = path.glob("values/x-*/*/c.2.0")
    harm(chunk)
    run = capture.open(path)
    records = run.records("x")
    assert [next(records).step for _ in range(4)] == [0, 1, 2, 3]
    for read in (lambda: next(records), lambda: run["x"].values, lambda: run.stats("x"), run.rows("x").load):
        with pytest.raises(StoreError, match=re.escape(f"{chunk} is damaged")):
            read()
    np.testing.assert_array_equal(run["x"].sel(step=[3, 6, 11]), VALUES[[3, 6, 11]])
    np.testing.assert_array_equal(run["y"], np.arange(12))


@pytest.mark.parametrize("pattern", ["index/*/*", "workers/*", "values/x-*/*/zarr.json", "zarr.json"])
def test_another_damaged_file_is_named(path, pattern):
    (file,) = path.glob(pattern)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(StoreError, match=re.escape(f"{file} is damaged")):
        capture.open(path)["x"].load()


def test_deleting_a_live_file_that_a_power_cut_emptied_frees_the_rest(tmp_path):
    with writing(tmp_path / "run") as run:
        for step in range(5):
            run.tap("x", VALUES[step, :3], step=step)
            run.flush()
        crashed = shutil.copytree(tmp_path / "run", tmp_path / "crashed")
    (file,) = crashed.glob("live/*/00000003.parquet")
    file.write_bytes(b"")
    with pytest.raises(StoreError, match="delete it to read the rest"):
        capture.open(crashed).index()
    file.unlink()
    with pytest.warns(capture.CaptureWarning, match="missing: commit 3 in"):
        capture.seal(crashed)
    with pytest.warns(capture.CaptureWarning, match="missing: commit 3 in"):
        np.testing.assert_array_equal(capture.open(crashed)["x"], VALUES[[0, 1, 2, 4], :3])


def test_a_flipped_bit_in_the_index_is_found(path):
    (file,) = path.glob("index/*/*")
    step = pq.read_metadata(file).row_group(0).column(2)
    flip_a_bit(file, step.data_page_offset + step.total_compressed_size - 2)
    with pytest.raises(StoreError, match=re.escape(f"{file} is damaged")):
        capture.open(path).index()


def test_a_newer_format_is_refused(path):
    (path / "zarr.json").write_text((path / "zarr.json").read_text().replace('"format": 3', '"format": 4'))
    for use in (capture.open, capture.seal, lambda path: writing(path, if_exists="overwrite").__enter__()):
        with pytest.raises(StoreError, match=r"has format 4.*Upgrade"):
            use(path)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("array", "values/../../elsewhere"),
        ("array", "/elsewhere"),
        ("dtype", "object"),
        ("shape", "[-1]"),
        ("shape", "__import__('os')"),
        ("shape", "[5, 1000000000000]"),
        ("start", -5),
    ],
)
def test_an_index_that_lies_is_an_error(path, column, value):
    rewrite(next(path.glob("index/*/*")), column, value)
    with pytest.raises(StoreError, match="damaged"):
        next(capture.open(path).records("x"))
    with pytest.raises(StoreError, match="damaged"):
        capture.open(path)["x"].load()


def test_a_mode_that_is_a_path_does_not_lead_an_export_out_of_its_folder(path):
    rewrite(next(path.glob("index/*/*")), "mode", "../elsewhere")
    with pytest.raises(StoreError, match="is not a mode"):
        capture.export(path, path.parent / "logs", taps="y", format="tensorboard")
    assert not (path.parent / "elsewhere").exists()


def test_a_live_file_has_its_own_columns_checked_too(crashed):
    rewrite(next(crashed.glob("live/*/*")), "value", 1)
    with pytest.raises(StoreError, match="does not have the columns of an index"):
        capture.open(crashed)["y"].load()


def test_a_pickle_among_packed_values_is_not_loaded(tmp_path, monkeypatch):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "loaded",)

    pickled = io.BytesIO()
    np.save(pickled, np.array([Touch()]), allow_pickle=True)
    replace(monkeypatch, pack=lambda *_: pickled.getvalue())
    with writing(tmp_path / "run") as run:
        run.tap("text", np.array([b"a"], object))
    with pytest.raises(StoreError, match="damaged"):
        next(capture.open(tmp_path / "run").records("text"))
    assert not (tmp_path / "loaded").exists()


def test_no_other_codec_is_run(path):
    (file,) = path.glob("values/x-*/*/zarr.json")
    document = json.loads(file.read_text())
    document["codecs"].insert(1, {"name": "numcodecs.pickle"})
    file.write_text(json.dumps(document))
    with pytest.raises(StoreError, match="does not describe an array that capture wrote"):
        capture.open(path)["x"].load()


@pytest.mark.parametrize(
    "pattern", ["values/x-*/*/c.0.0", "values/x-*", "index", "index/*", "index/*/*", "workers/*", "zarr.json"]
)
def test_no_link_out_of_the_run_is_followed(path, pattern):
    (inside,) = path.glob(pattern)
    inside.symlink_to(inside.rename(path.parent / "outside"))
    with pytest.raises(StoreError, match="outside the run's folder"):
        capture.open(path)["x"].load()


@pytest.mark.parametrize("pattern", ["live", "live/*", "live/*/*"])
@pytest.mark.parametrize("use", [lambda path: capture.open(path).taps, capture.seal], ids=["open", "seal"])
def test_no_link_out_of_the_live_files_is_followed(crashed, pattern, use):
    (inside,) = crashed.glob(pattern)
    inside.symlink_to(inside.rename(crashed.parent / "outside"))
    with pytest.raises(StoreError, match="outside the run's folder"):
        use(crashed)


def test_a_folder_of_links_to_runs_is_told_from_a_run(path):
    (folder := path.parent / "runs").mkdir()
    (folder / "latest").symlink_to(path)
    with pytest.raises(StoreError, match="is not a run"):
        capture.open(folder)


def test_an_index_file_that_may_not_be_read_is_not_called_damaged(path, monkeypatch):
    def refuse(_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(pa, "OSFile", refuse)  # permissions don't bind root
    with pytest.raises(StoreError, match=r"Can't read .*Change its permissions"):
        capture.open(path).index()


def test_a_run_may_itself_be_behind_a_link(path):
    (path.parent / "latest").symlink_to(path)
    np.testing.assert_array_equal(capture.open(path.parent / "latest")["x"], VALUES)


def test_a_pipe_in_place_of_a_chunk_does_not_hang(path):
    (chunk,) = path.glob("values/x-*/*/c.0.0")
    chunk.unlink()
    os.mkfifo(chunk)
    with pytest.raises(StoreError, match="not a regular file"):
        capture.open(path)["x"].load()
