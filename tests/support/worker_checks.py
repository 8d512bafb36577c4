"""Compares a run of `worker_jobs` with what the workers reported, and with NumPy."""

from __future__ import annotations

import numpy as np
from worker_jobs import BATCH, EPOCHS, FEATURES, FITTED, LOOPED, PROJECTION, RATE, X, Y

BATCHES = FITTED // BATCH


def descend(epochs):
    """The kernel before each step of one process's gradient descent, and after the last."""
    kernels = [np.ones((FEATURES, 1))]
    for start in [*range(0, FITTED, BATCH)] * epochs:
        x, y = X[start : start + BATCH], Y[start : start + BATCH]
        kernels.append(kernels[-1] - RATE * 2 * x.T @ (x @ kernels[-1] - y) / BATCH)
    return kernels


def by_step_and_replica(run, name, **filters):
    records = list(run.records(name, **filters))
    keyed = {(record.step, record.replica): record for record in records}
    assert len(keyed) == len(records), f"{name} has doubled records"
    return keyed


def assert_fitted(run, dealt, epochs):
    """Every step of every epoch holds each replica's own examples, and the predictions of that moment."""
    ids, predictions = (by_step_and_replica(run, f"fit/{tap}", mode="train") for tap in ("id", "y_pred"))
    expected = {
        (epoch * BATCHES + batch, replica): examples
        for epoch in range(epochs)
        for (batch, replica), examples in dealt.items()
    }
    assert {key: record.value.tolist() for key, record in ids.items()} == expected
    assert predictions.keys() == expected.keys()
    kernels = descend(epochs)
    for (step, replica), record in predictions.items():
        assert record.epoch == step // BATCHES
        np.testing.assert_allclose(record.value, X[expected[step, replica]] @ kernels[step], atol=1e-4)


def assert_exercised(run, results, *, workers, devices=1, keras):
    assert (run.complete, run.dropped) == (True, {})
    assert len({result["pid"] for result in results}) == len(results) == workers
    assert [result["keras"] for result in results] == [keras] * workers
    assert [result["replicas"] for result in results] == np.arange(workers * devices).reshape(
        workers, -1
    ).tolist()

    dealt = {count: {} for count in (FITTED, LOOPED)}
    for result in results:
        for count, shares in result["dealt"].items():
            dealt[count].update(shares)
        np.testing.assert_allclose(result["fit"]["kernel"], descend(EPOCHS)[-1], atol=1e-5)
        np.testing.assert_allclose(list(result["totals"].values()), (X @ PROJECTION).sum(), rtol=1e-4)
    for count, shares in dealt.items():
        assert sorted(example for share in shares.values() for example in share) == list(range(count))

    assert_fitted(run, dealt[FITTED], EPOCHS)
    validated = np.concatenate([record.value for record in run.records("fit/id", mode="eval")])
    assert sorted(validated) == sorted([*range(BATCH)] * EPOCHS)
    for name in ("graph", "xla") if devices == 1 else ("graph",):
        ids, projected = by_step_and_replica(run, f"{name}/id"), by_step_and_replica(run, f"{name}/projected")
        assert {key: record.value.tolist() for key, record in ids.items()} == dealt[LOOPED]
        assert projected.keys() == ids.keys()
        for key, record in projected.items():
            assert record.worker == record.replica // devices
            np.testing.assert_allclose(record.value, X[dealt[LOOPED][key]] @ PROJECTION, atol=1e-5)


def assert_watched(run, results):
    """Each replica's share of `watch_under_xla`, worked out in NumPy."""
    dealt = {key: share for result in results for key, share in result["dealt"][FITTED].items()}
    kernels = descend(1)
    expected = {name: {} for name in ("output", "output/grad", "kernel", "kernel/grad", "kernel/update")}
    for key, share in dealt.items():
        kernel, after = kernels[key[0] : key[0] + 2]
        back = 2 * (X[share] @ kernel - Y[share]) / BATCH
        values = (X[share] @ kernel, back, kernel, X[share].T @ back, after - kernel)
        for name, value in zip(expected, values, strict=True):
            expected[name][key] = value
    for name, values in expected.items():
        found = by_step_and_replica(run, f"dense/{name}")
        assert found.keys() == values.keys(), name
        for key, value in values.items():
            np.testing.assert_allclose(found[key].value, value, atol=1e-5, err_msg=f"{name} at {key}")


def assert_flight(run, steps, replicas):
    """These steps of `meet_a_nan` and no others, from every replica."""
    expected = {(step, replica): 100.0 * replica + step for step in steps for replica in range(replicas)}
    expected[steps[-1], replicas - 1] = np.nan
    found = {key: record.value.item() for key, record in by_step_and_replica(run, "probe").items()}
    np.testing.assert_equal(found, expected)


def assert_resumed(open_run, results):
    """`fit_and_die_once` ran twice. `open_run` takes the arguments of `capture.open` after the path."""
    dealt = {key: share for result in results for key, share in result["dealt"].items()}
    for result in results:
        np.testing.assert_allclose(result["kernel"], descend(3)[-1], atol=1e-5)
    assert_fitted(open_run(), dealt, 3)
    attempts = {(record.step, record.attempt) for record in open_run().records("fit/id")}
    assert attempts == {(step, int(step >= BATCHES)) for step in range(3 * BATCHES)}
    return sorted(
        {record.step for record in open_run(attempt="all").records("fit/id") if record.attempt == 0}
    )
