"""A job that writes, trims and merges all the time, and the check of what it has left."""

import numpy as np
from synthetic import block

MAX_SIZE = 600_000


def blocks_of(step):
    return [
        block("large", np.full((1, 3 + step % 2, 3000), step + 1.0, "f4"), step=step, seq=2 * step),
        block("small", np.array([step + 1]), step=step, seq=2 * step + 1),
    ]


def true_steps(run):
    """How many steps the run holds, having checked that they are in a row, and each is true or has given way."""
    records = list(run.records())
    steps = len(records) // 2
    assert [(r.step, r.name) for r in records] == [
        (s, name) for s in range(steps) for name in ("large", "small")
    ]
    for record in records:
        shape = (3 + record.step % 2, 3000) if record.name == "large" else ()
        if record.value is None:
            assert record.stats["count"] == np.prod(shape)
            assert record.stats["min"] == record.stats["max"] == record.step + 1
        else:
            assert record.value.shape == shape
            assert (record.value == record.step + 1).all()
    return steps
