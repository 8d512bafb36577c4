"""The pass that reduces values in the host's memory, against exact arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from private import SIDE, bin_edges, histograms, statistics

RNG = np.random.default_rng(0)
BLOCK = 2048


def exact(array):
    x = array.astype(float).ravel()
    finite = list(map(Fraction, x[np.isfinite(x)].tolist()))
    counts = {"count": x.size, "zeros": (x == 0).sum(), "nans": np.isnan(x).sum(), "infs": np.isinf(x).sum()}
    unit = max(map(abs, finite)) or 1
    mean, squares = sum(finite) / len(finite), sum(one * one for one in finite)
    roots = {"std": squares / len(finite) - mean * mean, "l2": squares}
    moments = {name: math.sqrt(square / unit**2) * unit for name, square in roots.items()}
    return counts | {"min": min(finite), "max": max(finite)}, moments, float(mean)


def wild(dtype):
    info, normal = np.finfo(dtype), RNG.normal(size=2 * BLOCK + 13)
    yield from (normal[:size] for size in (1, 7, 8, 9, BLOCK, BLOCK + 1))
    yield np.maximum(normal, 0)
    yield normal + 0.01 / info.eps
    yield normal * (float(info.max) / 1000)
    yield normal * float(info.smallest_subnormal) * 1e6
    yield np.concatenate([[1e30], normal])
    yield np.concatenate(
        [np.zeros(BLOCK), normal * float(info.tiny), normal, normal * float(info.max) ** 0.9]
    )
    yield np.concatenate([np.full(BLOCK, np.nan), np.where(normal > 1, -np.inf, normal), [np.inf]])
    yield np.full(3 * BLOCK, 0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_statistics_are_exact_for_huge_tiny_and_nonfinite_values(dtype):
    for array in wild(dtype):
        (found,) = statistics(array.astype(dtype)[None])
        same, close, mean = exact(array.astype(dtype))
        assert {name: found[name].item() for name in same} == same
        assert {name: found[name] for name in close} == pytest.approx(close, rel=1e-11, abs=1e-323)
        assert found["mean"] == pytest.approx(mean, rel=1e-15, abs=1e-13 * close["std"] + 1e-323)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_is_read_as_its_own_value(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = halves.astype(float)
    found = statistics(halves)
    np.testing.assert_array_equal(found["max"], np.where(np.isfinite(wide), wide, np.nan))
    np.testing.assert_array_equal([found["nans"], found["infs"]], [np.isnan(wide), np.isinf(wide)])


def test_the_layout_of_an_array_in_memory_makes_no_difference():
    whole = RNG.normal(size=(6, 5, 4)).astype("float32")
    unaligned = np.frombuffer(b"\0" + whole.tobytes(), "float32", offset=1).reshape(whole.shape)
    views = [
        whole[::2],
        whole[:, 1:],
        whole[:, :, ::2],
        whole.T,
        whole[:, 0, 0],
        unaligned,
        whole.astype(">f4"),
    ]
    for view in [*views, np.broadcast_to(whole[:1, :1], whole.shape)]:
        plain = view.astype(float).reshape(len(view), -1)
        np.testing.assert_allclose(statistics(view)["mean"], plain.mean(axis=1), rtol=1e-12)
        np.testing.assert_allclose(statistics(view)["std"], plain.std(axis=1), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_bin_takes_its_edge_that_is_nearer_zero(dtype):
    edges = bin_edges()[0][SIDE + 2 :].astype(dtype)
    below, ends = np.nextafter(edges, dtype(0)), [np.finfo(dtype).smallest_subnormal, np.finfo(dtype).max]
    x = np.concatenate([edges, below, ends], dtype=dtype)
    found = histograms(np.stack([x, -x, x * 0, x * np.nan]))
    wanted = [0] * (SIDE + 1) + [2] * SIDE
    assert found.tolist() == [wanted, wanted[::-1], [0] * SIDE + [len(x)] + [0] * SIDE, [0] * len(wanted)]
