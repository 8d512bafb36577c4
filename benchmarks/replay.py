"""What `replay=True` costs a training step, with no tap and no watch.

Two copies of a model take turns, one with no session. Each figure is the median of a ratio within one
round, with its quartiles.
"""

import argparse
import contextlib
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
from training import nothing, trainer

import capture


def dense(loop, way):
    """The medium step of `training.py`."""
    train = trainer("medium", loop, way, nothing)

    def marked(steps):
        for _ in range(steps):
            with capture.step():
                train(1)

    return train if loop == "fit" else marked


def resnet(batch=4, size=96):
    options = tf.data.Options()
    options.autotune.enabled = False  # see training.py
    data = tf.data.Dataset.from_tensors((tf.random.normal((batch, size, size, 3)), tf.zeros(batch)))
    model = keras.applications.ResNet50(weights=None, input_shape=(size, size, 3))
    model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
    data = data.repeat().with_options(options)
    return lambda steps: model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)


def compare(name, make, steps, rounds):
    plain, followed = make(), make()
    plain(2)
    times = {"none": [], "replay": []}
    for number in range(rounds):
        for kind in sorted(times, reverse=bool(number % 2)):
            with tempfile.TemporaryDirectory() as folder:
                session = capture.session(f"{folder}/run", replay=True) if kind == "replay" else None
                train = followed if session else plain
                with session or contextlib.nullcontext():
                    train(2)
                    start = time.perf_counter()
                    train(steps)
                    times[kind].append((time.perf_counter() - start) / steps)
    low, middle, high = np.percentile(np.divide(times["replay"], times["none"]), [25, 50, 75])
    print(
        f"{name:18}{np.median(times['none']) * 1e3:7.1f} ms  {middle:.3f} ({low:.3f}-{high:.3f})", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=["medium", "resnet"], default=["medium", "resnet"])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for loop, way in (("fit", "graph"), ("fit", "xla"), ("hand", "graph"), ("hand", "xla")):
        if "medium" in options.models:
            compare(f"medium {loop} {way}", lambda: dense(loop, way), 128, options.rounds)  # noqa: B023
    if "resnet" in options.models:
        compare("ResNet50 fit", resnet, 64, options.rounds // 5)  # which has one copy of the state


if __name__ == "__main__":
    main()
