"""Train an attention model on handwritten digits on two replicas, then see which rows it looked at.

The digits are the UCI set by E. Alpaydin and C. Kaynak that scikit-learn ships. Each row of pixels is a token.
"""

import sys
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from attention import classifier
from sklearn.datasets import load_digits

import capture


def two_replicas():
    if len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def train(path):
    digits = load_digits()
    images, labels = (digits.images / 16).astype("float32"), digits.target
    keras.utils.set_random_seed(0)
    with capture.session(path, if_exists="overwrite"), two_replicas().scope():
        model = classifier(keras.Input((8, 8)), keras.layers.Dense(16), classes=10, units=16)
        capture.watch(model, what="batch")
        capture.watch(model, what=("output", "weight", "weight_grad", "update"), keep="stats", histogram=True)
        model.fit(images, labels, batch_size=64, epochs=12, validation_split=0.3, verbose=2)


def plot(run, file):
    last = {"mode": "eval", "epoch": int(run.index("attention")["epoch"].max())}
    weights = run.rows("attention").sel(**last).squeeze("head")
    images, labels = run.rows("batch/x").sel(**last).values, run.rows("batch/y").sel(**last).values

    figure = plt.figure(figsize=(11, 5.5), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(1, 2))
    top.suptitle("A validation image of each digit, and the attention on each of its rows")
    for digit, axes in enumerate(top.subplots(1, 10)):
        example = np.flatnonzero(labels == digit)[0]
        axes.imshow(images[example], cmap="gray_r")
        axes.barh(range(8), 5 * weights.values[example], left=7.7, color="tab:orange")
        axes.set(xlim=(-0.5, 12.5), xticks=[], yticks=[])

    by_digit, by_step = bottom.subplots(1, 2)
    means = [weights.values[labels == digit].mean(0) for digit in range(10)]
    figure.colorbar(by_digit.imshow(np.transpose(means), aspect="auto"), ax=by_digit)
    by_digit.set(title="Mean attention in validation", xlabel="digit", ylabel="row", xticks=range(10))
    training = run.rows("attention").sel(mode="train").squeeze("head").load()
    training.groupby("step").mean().plot(x="step", ax=by_step, yincrease=False, cbar_kwargs={"label": ""})
    by_step.set(title="Mean attention during training", ylabel="row")
    figure.savefig(file, dpi=110)


def main(folder="runs"):
    folder = Path(folder)
    train(folder / "demo")
    run = capture.open(folder / "demo")
    plot(run, folder / "demo-attention.png")
    print(f"Wrote {folder / 'demo-attention.png'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
