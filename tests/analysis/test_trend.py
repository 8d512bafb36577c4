import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from private import EMPTY, HEAD, STATS, Role, of_records, role_of, statistics


def trend_of(values, steps, pieces, limit):
    stats, trend = statistics(values), EMPTY
    for rows in pieces:
        flags = dict.fromkeys(("placed", "faulty", "kept"), np.zeros(len(rows), bool))
        keys = dict.fromkeys(("step", "at", "seq"), steps[rows])
        trend = trend.plus(
            of_records({name: stats[name][rows] for name in STATS.names} | keys | flags), limit
        )
    return trend


@settings(deadline=None, max_examples=60)
@given(st.integers(0, 2**32), st.integers(1, 3000), st.integers(1, 9), st.sampled_from([0, 10**9]))
def test_each_point_sums_up_its_own_steps_whatever_the_order(seed, records, pieces, first_step):
    rng = np.random.default_rng(seed)
    steps = first_step + rng.integers(0, rng.integers(1, 50_000), records)
    values = 1e8 + rng.normal(size=(records, 3))
    values[rng.random(records) < 0.05, 0] = np.nan
    trend = trend_of(values, steps, np.array_split(np.arange(records), min(pieces, records)), limit=16)

    assert len(trend) <= HEAD + 16
    assert trend["records"].sum() == records
    assert (trend["until"][:-1] < trend["at"][1:]).all()
    assert trend["until"][:HEAD].tolist() == np.unique(steps)[:HEAD].tolist()
    for point in range(len(trend)):
        own = values[(trend["at"][point] <= steps) & (steps <= trend["until"][point])]
        assert (trend["min"][point], trend["max"][point]) == (np.nanmin(own), np.nanmax(own))
        assert trend["nans"][point] == np.isnan(own).sum()
        assert trend["mean"][point] == pytest.approx(np.nanmean(own), rel=1e-12)
        assert trend["std"][point] == pytest.approx(np.nanstd(own), rel=1e-4, abs=1e-6)


def test_one_spike_in_many_steps_survives():
    values = np.ones((200_000, 1))
    values[123_456] = 1e6
    trend = trend_of(values, np.arange(200_000), np.array_split(np.arange(200_000), 7), limit=100)
    (point,) = np.flatnonzero(trend["l2_max"] == 1e6)
    assert trend["at"][point] <= 123_456 <= trend["until"][point]


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("base/conv/output", Role.ACTIVATION),
        ("lstm/output/1", Role.ACTIVATION),
        ("base/conv/output/grad", Role.GRADIENT),
        ("d/kernel", Role.WEIGHT),
        ("d/kernel/grad", Role.WEIGHT_GRADIENT),
        ("custom/w", Role.WEIGHT),
        ("custom/w/grad", Role.WEIGHT_GRADIENT),
        ("squares/grad", Role.GRADIENT),
        ("bn/moving_mean", Role.BOOKKEEPING),
        ("batch/x/tokens", Role.INPUT),
        ("gen/batch/loss", Role.LOSS),
        ("batch/y_pred", Role.BATCH),
        ("batch/xy", Role.UNKNOWN),
        ("grad", Role.UNKNOWN),
    ],
)
def test_roles_follow_the_names_of_watch(name, role):
    assert role_of(name, {"custom/w/update"}) is role
