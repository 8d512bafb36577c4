"""`capture.diff` on made-up runs. See also test_diff_training.py."""

import ml_dtypes
import numpy as np
import pytest
from synthetic import writing

import capture
from capture import Ragged, Sparse

VALUES = np.random.default_rng(0).normal(size=(6, 8, 3)).astype("f4")


def pair(tmp_path, a, b, **options):
    """Compares two runs that have one record each."""
    for folder, value in (("a", a), ("b", b)):
        with writing(tmp_path / folder) as run:
            run.tap("x", value)
    return capture.diff(tmp_path / "a", tmp_path / "b", **options)


def test_the_first_difference_is_in_the_order_of_computation(tmp_path):
    planted = {"z": 4, "m": 3, "a": 3}
    for folder in "ab":
        with writing(tmp_path / folder) as run:
            for step, value in enumerate(VALUES):
                for name in ("z", "m", "a", "same", f"only {folder}"):
                    run.tap(name, value + 0.5 * (folder == "b" and step >= planted.get(name, 9)), step=step)
                if step == 3:
                    run.tap("valid", np.float32(folder == "a"), mode="eval", step=0, train_step=3)
    result = capture.diff(tmp_path / "a", capture.open(tmp_path / "b"))
    assert (result.first.name, result.first.step) == ("m", 3)
    assert list(result.taps["name"]) == ["m", "a", "valid", "z", "same"]
    assert list(result.taps["differing"]) == [3, 3, 1, 2, 0]
    assert (result.only_a, result.only_b) == (["only a"], ["only b"])
    row = result.taps.iloc[0]
    norms = [max(np.linalg.norm(value), np.linalg.norm(value + 0.5)) for value in VALUES[3:]]
    assert row["max_abs_error"] == pytest.approx(0.5)
    assert row["max_rel_error"] == pytest.approx(0.5 * np.sqrt(24) / min(norms), rel=1e-5)
    assert "'m' at step 3" in repr(result)
    assert capture.diff(tmp_path / "a", tmp_path / "b", taps="[sz]*").first.name == "z"


def test_where_each_tap_counts_its_own_steps_the_order_is_that_of_the_program(tmp_path):
    for folder in "ab":
        with writing(tmp_path / folder) as run:
            run.taps("inner", np.float32([0, 0, folder == "a"]), mode="other")
            run.tap("after", np.float32(folder == "a"), mode="other")
    first = capture.diff(tmp_path / "a", tmp_path / "b").first
    assert (first.name, first.step) == ("inner", 2)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (np.float32([1, np.nan, np.inf]), np.float32([1.00001, np.nan, np.inf]), None),
        (np.float32([1, 2]), np.float32([1, np.nan]), "most at [1]: 2.0 and nan"),
        (np.float32(1), np.float32(np.inf), "1.0 and inf"),
        (np.float32(np.inf), np.float32(-np.inf), "inf and -inf"),
        (np.int64([2**60]), np.int64([2**60 + 1]), str(2**60 + 1)),
        (np.int32([7]), np.int64([7]), None),
        (np.zeros((2, 3)), np.zeros((3, 2)), "(2, 3) and (3, 2)"),
        (np.zeros((0, 3), "f4"), np.zeros((0, 3), "f8"), None),
        (np.float32([0.1]), np.array([0.1], ml_dtypes.bfloat16), "half precision"),
        (np.complex64([1j]), np.complex64([-1j]), "1 of 1"),
        (np.array([b"a", b"b"], object), np.array([b"a", b"c"], object), "b'b' and b'c'"),
        (np.array([b"1"], object), np.float32([1]), "strings"),
        (
            Ragged(np.arange(3), (np.array([0, 1, 3]),)),
            Ragged(np.arange(3), (np.array([0, 2, 3]),)),
            "lengths",
        ),
        (
            Sparse(np.array([[5], [1], [5]]), np.float32([[1], [2], [3]]), (10**12, 1)),
            Sparse(np.array([[1], [5]]), np.float32([[2], [4]]), (10**12, 1)),
            None,
        ),
        (
            Sparse(np.array([[3], [5]]), np.float32([1, 2]), (9,)),
            Sparse(np.array([[3], [7]]), np.float32([1, 2]), (9,)),
            "2 of",
        ),
        (Sparse(np.array([[1]]), np.float32([2]), (3,)), np.float32([0, 2, 0]), None),
    ],
)
def test_values_of_every_kind(tmp_path, a, b, words):
    first = pair(tmp_path, a, b).first
    assert first is None if words is None else words in first.message


@pytest.mark.parametrize(
    ("rtol", "atol"), [(0, 0), (0, 0.11), (0, 0.09), (0.051, 0), (0.045, 0), (0.03, 0.05)]
)
def test_tolerances_are_those_of_numpy(tmp_path, rtol, atol):
    result = pair(tmp_path, np.float64(2.1), np.float64(2), rtol=rtol, atol=atol)
    assert (result.first is None) == np.isclose(2.1, 2, rtol, atol)


def test_only_shared_steps_are_compared_in_whatever_order_they_ran(tmp_path):
    for folder, steps in (("a", [0, 1, 2, 3]), ("b", [5, 2, 4, 0])):
        with writing(tmp_path / folder) as run:
            run.taps("x", VALUES[steps], step=steps)
    result = capture.diff(tmp_path / "a", tmp_path / "b")
    assert (result.first, result.compared, result.taps["unmatched"].sum()) == (None, 2, 4)


def test_a_missing_call_is_a_difference(tmp_path):
    for folder, calls in (("a", 2), ("b", 3)):
        with writing(tmp_path / folder) as run:
            run.taps("cell", VALUES[:calls], step=0, call=np.arange(calls))
    first = capture.diff(tmp_path / "a", tmp_path / "b").first
    assert first.call == 2
    assert "second run" in first.message


@pytest.mark.parametrize("stats", [False, True])
@pytest.mark.parametrize("fault", [None, "d/output", "d/kernel", "loss"])
def test_replicas_are_put_together(tmp_path, stats, fault):
    with writing(tmp_path / "one") as run:
        run.taps("d/output", VALUES)
        run.taps("d/kernel", VALUES)
        run.taps("d/kernel/grad", VALUES.sum(axis=1))
        run.taps("loss", VALUES.mean(axis=(1, 2)))
    with writing(tmp_path / "three") as run:
        for replica, rows in enumerate([slice(0, 5), slice(5, 8), slice(8, 8)]):
            taps = {
                "d/output": VALUES[:, rows],
                "d/kernel": VALUES,
                "d/kernel/grad": VALUES[:, rows].sum(axis=1),
            }
            for name, values in (taps | {"loss": VALUES[:, rows].sum(axis=(1, 2)) / 8}).items():
                values = values + np.float32(name == fault)
                run.taps(name, values, replica=replica, stats=stats and name != "loss")
    result = capture.diff(tmp_path / "one", tmp_path / "three")
    assert (result.first and result.first.name) == fault
    unmatched = result.taps.set_index("name")["unmatched"]
    assert list(unmatched[unmatched > 0].index) == ["d/kernel/grad"] * stats


def test_the_way_to_combine_can_be_given(tmp_path):
    with writing(tmp_path / "a") as run:
        run.tap("total", np.float32(3))
    with writing(tmp_path / "b") as run:
        run.tap("total", np.float32(1))
        run.tap("total", np.float32(2), replica=1)
    assert "by mean" in capture.diff(tmp_path / "a", tmp_path / "b").first.message
    assert capture.diff(tmp_path / "a", tmp_path / "b", combine={"tot*": "sum"}).first is None


def test_runs_with_nothing_in_common_do_not_pass_in_silence(tmp_path):
    for folder in "ab":
        with writing(tmp_path / folder) as run:
            run.tap("x", np.float32(1), mode="train" if folder == "a" else "other")
    with pytest.warns(capture.CaptureWarning, match="Nothing was compared"):
        assert capture.diff(tmp_path / "a", tmp_path / "b").compared == 0


@pytest.mark.parametrize(
    "options", [{"rtol": -1}, {"atol": "1e-3"}, {"atol": np.nan}, {"combine": {"x": "max"}}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        capture.diff("a", "b", **options)


def test_it_says_how_many_records_it_knew_only_by_their_statistics(tmp_path):
    with writing(tmp_path / "a") as run:
        run.taps("x", VALUES[:4, ::-1], stats=True)
        run.taps("x", VALUES[4:], step=[4, 5])
    with writing(tmp_path / "b") as run:
        run.taps("x", VALUES[1:], step=np.arange(1, 6))
        run.taps("x", VALUES[0].reshape(2, 4, 3), step=0, replica=[0, 1])
    result = capture.diff(tmp_path / "a", tmp_path / "b")
    assert (result.first, result.compared, result.by_statistics) == (None, 6, 4)
    assert "4 records had no values" in repr(result)
    assert capture.diff(tmp_path / "b", tmp_path / "b").by_statistics == 0
