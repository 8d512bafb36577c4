"""Checks that taps are exact on this machine's GPUs or on a TPU, and prints what they cost a step there."""

import argparse
import contextlib
import functools
import tempfile
import time

import numpy as np
import tensorflow as tf

import capture

LAYERS = 8
SETTINGS = {
    "no capture": None,
    "no capture again": None,
    "every=100": {"every": 100},
    'keep="stats"': {"keep": "stats"},
    "all values": {},
}


def find_strategy(tpu):
    if tpu is None:
        return tf.distribute.MirroredStrategy()
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu)
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def distributed(strategy, replica, jit_compile):
    inner = tf.function(replica, jit_compile=True) if jit_compile else replica
    return capture.step()(tf.function(lambda x: strategy.run(inner, (x,)), autograph=False))


def shares(strategy, arrays):
    """One of the arrays on each replica's device."""
    return strategy.experimental_distribute_values_from_function(
        lambda context: tf.identity(arrays[context.replica_id_in_sync_group])
    )


def check(strategy, jit_compile, path):
    def replica(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(capture.tap("x", x, grad=True) ** 2)
        capture.tap("half", tf.cast(x, tf.bfloat16))
        capture.tap("stats", tape.gradient(loss, x), keep="stats", histogram=True)

    step = distributed(strategy, replica, jit_compile)
    replicas = strategy.num_replicas_in_sync
    data = np.random.default_rng(0).integers(-100, 100, (60, replicas, 64, 128)).astype("float32")
    with capture.session(path, every=2, buffer="1MiB", on_error="raise"):
        for batch in data:
            step(shares(strategy, batch))

    run, wanted = capture.open(path), data[::2].reshape(-1, 64, 128)
    for name, factor in (("x", 1), ("half", 1), ("x/grad", 2)):
        np.testing.assert_array_equal(run[name].values.astype("float32"), factor * wanted)
    np.testing.assert_allclose(run.stats("stats")["std"], 2 * wanted.std((1, 2)), rtol=1e-4)
    print(f"Exact on {', '.join(strategy.extended.worker_devices)}", "under XLA" * jit_compile)


def dense_layers(kernels, tapped, x):
    """The forward and the backward pass."""
    with tf.GradientTape() as tape:
        for index, kernel in enumerate(kernels):
            x = tf.tanh(x @ kernel)
            if tapped:
                capture.tap(f"dense_{index}", x)
        loss = tf.reduce_mean(x**2)
    return tf.add_n([tf.reduce_sum(gradient) for gradient in tape.gradient(loss, kernels)])


def seconds_per_step(strategy, step, x, options, steps):
    """With the time that it takes to store the records, and without the time to compile."""

    def run(count):
        for _ in range(count):
            result = step(x)
        for part in strategy.experimental_local_results(result):
            part.numpy()  # waits for the device

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        flush = lambda: None  # noqa: E731
        if options is not None:
            flush = stack.enter_context(capture.session(f"{folder}/run", on_error="raise", **options)).flush
        run(2)  # a step that is recorded, and one that may not be
        flush()
        start = time.perf_counter()
        run(steps)
        flush()
        return (time.perf_counter() - start) / steps


def measure(strategy, jit_compile, arguments):
    width = arguments.width or (256 if "CPU" in strategy.extended.worker_devices[0] else 2048)
    with strategy.scope():
        kernels = [tf.Variable(tf.eye(width)) for _ in range(LAYERS)]
    x = shares(
        strategy, np.random.default_rng(0).random((strategy.num_replicas_in_sync, 128, width), "float32")
    )
    steps = {
        name: distributed(
            strategy, functools.partial(dense_layers, kernels, options is not None), jit_compile
        )
        for name, options in SETTINGS.items()
    }
    # The settings take turns, since a machine's speed drifts.
    times = np.array(
        [
            [seconds_per_step(strategy, steps[name], x, SETTINGS[name], arguments.steps) for name in SETTINGS]
            for _ in range(arguments.rounds)
        ]
    )
    print(
        f"  {LAYERS} tapped layers of width {width} take {np.median(times[:, 0]) * 1e3:.2f} ms a step with no capture,",
        f"and give {LAYERS * 128 * width * 4 / 2**20:.3g} MiB on each replica. Overhead:",
    )
    for name, ratio in list(zip(SETTINGS, np.median(times / times[:, :1], axis=0), strict=True))[1:]:
        print(f"    {name:18}{ratio - 1:+5.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tpu", nargs="?", help="a TPU's name; without it, the machine's GPUs or its CPU")
    parser.add_argument("--width", type=int, help="of the layers: by default 2048, or 256 on a CPU")
    parser.add_argument("--steps", type=int, default=100, help="in a round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.rounds, 1 if arguments.width is None else arguments.width) < 1:
        parser.error("--width, --steps and --rounds must be at least 1")
    tf.get_logger().setLevel("ERROR")  # it takes each setting's step for a retrace of the last
    strategy = find_strategy(arguments.tpu)
    with tempfile.TemporaryDirectory() as folder:
        for jit_compile in (False,) if arguments.tpu else (False, True):  # a TPU always compiles
            check(strategy, jit_compile, f"{folder}/{jit_compile}")
            measure(strategy, jit_compile, arguments)


if __name__ == "__main__":
    main()
