"""Checks that taps are exact on this machine's GPUs, or on a TPU: `check_accelerator.py [TPU_NAME]`."""

import sys
import tempfile

import numpy as np
import tensorflow as tf

import capture


def find_strategy(tpu):
    if tpu is None:
        return tf.distribute.MirroredStrategy()
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def check(strategy, jit_compile, path):
    def replica(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(capture.tap("x", x, grad=True) ** 2)
        capture.tap("half", tf.cast(x, tf.bfloat16))
        capture.tap("stats", tape.gradient(loss, x), keep="stats", histogram=True)

    inner = tf.function(replica, jit_compile=True) if jit_compile else replica
    step = tf.function(lambda x: strategy.run(inner, (x,)))
    replicas = strategy.num_replicas_in_sync
    data = np.random.default_rng(0).integers(-100, 100, (60, replicas, 64, 128)).astype("float32")
    with capture.session(path, every=2, buffer="1MiB", on_error="raise"):
        for batch in data:
            shares = strategy.experimental_distribute_values_from_function(
                lambda context, batch=batch: tf.constant(batch[context.replica_id_in_sync_group])
            )
            with capture.step():
                step(shares)

    run, wanted = capture.open(path), data[::2].reshape(-1, 64, 128)
    for name, factor in (("x", 1), ("half", 1), ("x/grad", 2)):
        np.testing.assert_array_equal(run[name].values.astype("float32"), factor * wanted)
    np.testing.assert_allclose(run.stats("stats")["std"], 2 * wanted.std((1, 2)), rtol=1e-4)
    print(f"Exact on {', '.join(strategy.extended.worker_devices)}", "under XLA" * jit_compile)


def main(tpu=None):
    strategy = find_strategy(tpu)
    with tempfile.TemporaryDirectory() as folder:
        for jit_compile in (False,) if tpu else (False, True):  # a TPU always compiles
            check(strategy, jit_compile, f"{folder}/{jit_compile}")


if __name__ == "__main__":
    main(*sys.argv[1:])
