"""What capture costs on large models: ResNet50's step, and tracing and compiling with 500 taps."""

import contextlib
import os
import sys
import tempfile
import time

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import tensorflow as tf

import capture


def resnet(rounds=4, steps=10, batch=4, size=96):
    """One session stays open, since each new one traces the model again. Its flush is timed."""
    data = tf.data.Dataset.from_tensors((tf.random.normal((batch, size, size, 3)), tf.zeros(batch))).repeat()
    models = {
        name: keras.applications.ResNet50(weights=None, input_shape=(size, size, 3))
        for name in ("none", "watched")
    }
    times = {"none": [], "watched": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        capture.session(f"{folder}/run", keep="stats", every=10) as session,
    ):
        capture.watch(models["watched"])
        for model in models.values():
            model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
        for _ in range(1 + rounds):
            for name, model in models.items():
                start = time.perf_counter()
                model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)
                session.flush()
                times[name].append(time.perf_counter() - start)
        taps = len(capture.open(session.path).taps)
    none, watched = (sorted(times[name][1:]) for name in models)
    print(
        f"ResNet50, statistics of {taps} layers, every=10: {watched[0] / none[0]:.2f} over no capture "
        f"({none[0] / steps * 1e3:.0f} ms a step; its next quickest round was {none[1] / none[0]:.2f})"
    )


def first_step(jit_compile, options):
    """Seconds for the first call of a training step of 500 small layers."""
    weights = [tf.Variable(tf.eye(16)) for _ in range(500)]

    @tf.function(jit_compile=jit_compile, autograph=False, input_signature=[tf.TensorSpec([None, 16])])
    def step(x):
        with tf.GradientTape() as tape:
            for index, weight in enumerate(weights):
                x = capture.tap(str(index), tf.tanh(x @ weight))
        for weight, gradient in zip(weights, tape.gradient(x, weights), strict=True):
            weight.assign_sub(0.01 * gradient)

    with tempfile.TemporaryDirectory() as folder:
        session = contextlib.nullcontext() if options is None else capture.session(f"{folder}/run", **options)
        with session, capture.step():
            start = time.perf_counter()
            step(tf.ones([8, 16]))
            return time.perf_counter() - start


def tracing():
    for jit_compile in (False, True):
        none = min(first_step(jit_compile, None) for _ in range(2))
        ratios = [
            f"{keep} {first_step(jit_compile, {'keep': keep}) / none:.2f}" for keep in ("values", "stats")
        ]
        print(
            f"Trace and compile with 500 taps, {'xla' if jit_compile else 'graph'}: {none:.1f} s with none;",
            *ratios,
            flush=True,
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("tracing", "resnet"):
        {"tracing": tracing, "resnet": resnet}[name]()
