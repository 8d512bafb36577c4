"""One of two processes that train a model with `DataParallel`: `python jax_job.py RUN PORT INDEX`."""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax

X = np.random.default_rng(0).uniform(1, 2, (32, 3)).astype("float32")
X[21, 0] = -1  # in the second process's half of step 2


def network():
    import keras

    keras.utils.set_random_seed(0)
    parts = [keras.layers.Lambda(keras.ops.sqrt, name="root"), keras.layers.Dense(2, name="out")]
    model = keras.Sequential([keras.Input((3,)), *parts])
    model.compile("sgd", "mse")
    return model


def train(path, model, batches):
    import capture

    with capture.session(path, replay=True, on_nonfinite="ignore", on_error="raise"):
        capture.watch(model, "out", what=("output", "weight", "weight_grad"))
        capture.watch(model, "out", keep="stats", prefix="stats")
        for x in batches:
            model.train_on_batch(x, x[:, :2])


if __name__ == "__main__":
    path, port, index = sys.argv[1], sys.argv[2], int(sys.argv[3])
    address = f"127.0.0.1:{port}"
    # Or the collectives would listen on the address of the machine's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    import keras

    keras.distribution.set_distribution(keras.distribution.DataParallel())
    train(path, network(), X.reshape(4, 2, 4, 3)[:, index])
    assert not any(name.startswith("capture._tf") for name in sys.modules)
