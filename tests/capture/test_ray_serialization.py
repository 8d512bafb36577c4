import pickle

import ml_dtypes
import numpy as np
import pytest
from synthetic import block

from capture._transport.ray_transport import serialize_blocks

WORDS = np.random.default_rng(0).integers(0, 2**30, (50, 1000), "int32")


def travel(*values):
    """The values after the journey, and the bytes that went straight to shared memory and that did not."""
    buffers = []
    blocks = [block("a", each, nonfinite=0) for each in values]
    stream = pickle.dumps(serialize_blocks(blocks), 5, buffer_callback=buffers.append)
    arrived = [each.values for each in pickle.loads(stream, buffers=buffers)]
    for sent, found in zip(values, arrived, strict=True):
        assert (found.dtype, found.shape, found.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
    return sum(each.raw().nbytes for each in buffers) - sum(each.keys.nbytes for each in blocks), len(stream)


def test_views_of_one_buffer_travel_as_that_buffer_once():
    direct, pickled = travel(WORDS[:, 4:500].view("float32"), WORDS[::-1, 504:].view(ml_dtypes.bfloat16))
    assert direct == WORDS.nbytes
    assert pickled < 2000


def test_a_small_view_leaves_its_buffer_behind():
    assert travel(WORDS[:, :10])[0] == 50 * 10 * 4


@pytest.mark.parametrize(
    "values",
    [
        np.asfortranarray(WORDS),
        np.broadcast_to(WORDS[0], (3, 1000)),
        np.lib.stride_tricks.as_strided(WORDS, (50, 600), WORDS.strides),
        np.frombuffer(WORDS.tobytes(), "int16", offset=2),
        np.array(7.0)[None],
        WORDS[:, :0],
    ],
)
def test_any_layout_arrives_unchanged(values):
    travel(values)
