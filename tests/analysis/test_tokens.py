"""`run.tokens` and `run.batches`."""

import numpy as np
import pytest
from private import replace
from synthetic import writing

import capture


@pytest.fixture
def text(path):
    rng, batches = np.random.default_rng(0), []
    with writing(path) as run:
        for step, shape in enumerate([(2, 5), (3, 1), (0, 4), (1, 7)]):
            ids, hidden = rng.integers(0, 3, shape), rng.normal(size=(*shape, 4)).astype("float32")
            run.tap("ids", ids, step=step)
            run.tap("hidden", hidden, step=step, dims=("example", "token", "unit"))
            batches.append((ids, hidden))
        run.tap("short", np.ones((2, 4)), step=0)
    return capture.open(path), batches


@pytest.mark.parametrize("mask", [None, "ids"])
def test_tokens_of_batches_of_different_lengths(text, mask):
    run, batches = text
    sequences = [pair for ids, hidden in batches for pair in zip(ids, hidden, strict=True)]
    places = [
        (n, at) for n, (ids, _) in enumerate(sequences) for at, id_ in enumerate(ids) if id_ or not mask
    ]
    expected = np.array([sequences[n][1][at] for n, at in places])
    tokens = run.tokens("hidden", mask)
    assert tokens.dims == ("token", "unit")
    assert list(zip(tokens["example"].values, tokens["position"].values, strict=True)) == places
    np.testing.assert_array_equal(tokens[[-1, 0, 3], 1], expected[[-1, 0, 3], 1])
    np.testing.assert_array_equal(tokens.sel(step=3), expected[[n == 5 for n, _ in places]])
    np.testing.assert_array_equal(np.concatenate(list(run.batches(tokens, 4))), expected)


def test_what_is_no_batch_of_tokens_is_refused(text):
    run, _ = text
    with pytest.raises(ValueError, match=r"step 0.*2 examples of 5 tokens.*shape \(2, 4\)"):
        run.tokens("hidden", "short")
    with pytest.raises(ValueError, match="`size` is 0"):
        run.batches("short", 0)


@pytest.mark.parametrize("memory", [8, 2000, 1 << 20])
def test_batches_give_each_row_once_in_an_order_that_the_seed_decides(path, monkeypatch, memory):
    replace(monkeypatch, _SHUFFLED_BYTES=memory, _RUNS=50)
    with writing(path) as run:
        run.taps("x", np.arange(403).reshape(13, 31))
    run = capture.open(path)
    plain, first, again, other = (
        [b.tolist() for b in run.batches("x", 100, seed)] for seed in (None, 0, 0, 1)
    )
    assert list(map(len, first)) == [100] * 4 + [3]
    assert np.concatenate(plain).tolist() == sorted(np.concatenate(first)) == [*range(403)]
    assert other != first == again
    assert 150 < np.mean(first[0]) < 250
