"""How large a run of `what="health"` gets: for 1,000 steps of a small model, and for a million steps of ResNet50.

The second is worked out from two shorter runs. One gives the bytes of the loss and the learning rate, which every step
has, and the other those of a step of ResNet50 that has everything.
"""

import math
import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np

import capture

BATCH, MILLION, FIRST_STEPS = 32, 10**6, 32
SCALARS = ["health/loss", "health/learning_rate"]


def size_of(model, shape, classes, steps, **options):
    random = np.random.default_rng(0)
    x = random.normal(size=(BATCH * min(steps, 100), *shape)).astype("f4")
    y = np.eye(classes, dtype="f4")[random.integers(classes, size=len(x))]
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(1e-3, steps)), "categorical_crossentropy"
    )
    with tempfile.TemporaryDirectory() as folder:
        with capture.session(f"{folder}/run", **options):
            capture.watch(model, what="health")
            model.fit(x, y, batch_size=BATCH, epochs=max(steps // 100, 1), verbose=0)
        return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def small():
    hidden = [keras.layers.Dense(128, "relu") for _ in range(3)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])


if __name__ == "__main__":
    print(f"1,000 steps of 4 dense layers: {size_of(small(), (784,), 10, 1000) / 1e6:.1f} MB", flush=True)
    tiny = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    scalars = size_of(tiny, (4,), 2, 10_000, include=SCALARS) / 10_000
    resnet = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3))
    everything = size_of(resnet, (32, 32, 3), 1000, FIRST_STEPS) / FIRST_STEPS
    total = MILLION * scalars + (FIRST_STEPS + math.isqrt(MILLION)) * everything
    print(
        f"{scalars:.0f} bytes on every step, and {everything / 1e3:.0f} kB on a step of ResNet50 that has everything"
    )
    print(f"A million steps of ResNet50: {total / 1e6:.0f} MB")
