"""A record that is read a piece at a time gives what it gives whole."""

import numpy as np
import pytest
from private import replace, statistics
from synthetic import writing

import capture


@pytest.mark.parametrize("shape", [(700, 13), (1, 9100), (9100,)])
@pytest.mark.parametrize("closed", [True, False])
def test_statistics_histograms_and_diff(tmp_path, monkeypatch, shape, closed):
    x = np.random.default_rng(0).normal(1000, 1, shape).astype("f4")
    x.reshape(-1)[[5, 8000]] = 0, np.nan
    y = x.copy()
    y.reshape(-1)[[17, 9099]] += [1, 2]
    replace(monkeypatch, BATCH_BYTES=777, PIECE_ELEMENTS=777, DIFF_PIECE=777, STATISTICS_PIECE=777)
    replace(monkeypatch, CHUNK_BYTES=4096, _WIDEST_ROW=4096)

    def check():
        run, wide = capture.open(tmp_path / "a"), x[np.isfinite(x)].astype(float)
        found = run.stats().iloc[0][["count", "zeros", "nans", "max", "mean", "std", "l2"]].tolist()
        np.testing.assert_allclose(
            found, [9100, 1, 1, wide.max(), wide.mean(), wide.std(), np.linalg.norm(wide)], 1e-12
        )
        assert run.histogram().query("count > 0")["count"].tolist() == [1, 9098]
        np.testing.assert_array_equal(next(run.records()).value, x)
        result = capture.diff(run, tmp_path / "b")
        assert f"2 of 9,100 elements differ, most at {[n - 1 for n in shape]}" in result.first.message
        errors = result.taps[["max_abs_error", "max_rel_error"]].values[0]
        np.testing.assert_allclose(errors, [2, 5**0.5 / np.linalg.norm(wide)], 1e-3)

    with writing(tmp_path / "a") as a, writing(tmp_path / "b") as b:
        for run, array in ((a, x), (b, y)):
            run.tap("x", array)
            run.flush()
        if not closed:
            check()
    if closed:
        check()


def test_a_lone_record_has_the_same_statistics_as_among_others():
    """Checks compare them exactly."""
    random = np.random.default_rng(0)
    for size, scale in [(1, 1), (300, 1e-30), (5000, 1e30), (40_001, 1)]:
        records = (random.normal(1, 1, (2, size)).clip(0) * scale).astype("f4")
        assert statistics(records[:1]).tolist() == statistics(records)[:1].tolist()
