"""Short ways to look at what a session stored."""

import numpy as np

import capture


def records(path, name, **filters):
    return list(capture.open(path).records(name, **filters))


def values(path, name, **filters):
    return [record.value for record in records(path, name, **filters)]


def column(path, name, field, **filters):
    return [getattr(record, field) for record in records(path, name, **filters)]


def assert_close(actual, expected, tolerance=1e-4):
    """Lists of arrays, whose shapes must match exactly."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        assert np.shape(got) == np.shape(wanted)
        np.testing.assert_allclose(
            np.asarray(got, float), np.asarray(wanted, float), rtol=tolerance, atol=tolerance
        )


def assert_same_bits(got, wanted):
    wanted = np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    assert got.tobytes() == wanted.tobytes()


def assert_equal(actual, expected):
    """Lists of arrays, bit for bit."""
    for got, wanted in zip(actual, expected, strict=True):
        assert_same_bits(got, wanted)
