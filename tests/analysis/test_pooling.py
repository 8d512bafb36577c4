import numpy as np
import pytest
from private import STATS, pool_statistics, statistics


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e8, 1), (0, 1e200), (0, 1e-200)])
def test_pooled_statistics_are_those_of_the_joined_tensors(offset, scale):
    rng = np.random.default_rng(0)
    tensors = [offset + scale * rng.normal(size=size) for size in (5, 0, 40, 3, 1, 7, 2)]
    tensors[0][0], tensors[3][:], tensors[6][:] = np.inf, np.nan, np.nan
    rows = np.concatenate([statistics(tensor[None]) for tensor in tensors])
    pooled = pool_statistics({name: rows[name] for name in STATS.names}, np.array([0, 3, 6]))
    for group, part in enumerate([tensors[:3], tensors[3:6], tensors[6:]]):
        (joined,) = statistics(np.concatenate(part)[None])
        for name in STATS.names:
            np.testing.assert_allclose(pooled[name][group], joined[name], rtol=1e-7, err_msg=name)
