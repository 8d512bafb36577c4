"""Flip 3% of the labels of scikit-learn's digits, train with shuffling, and find them from each example's loss."""

import keras
import numpy as np
import pandas as pd
from sklearn.datasets import load_digits

import capture


def main():
    keras.utils.set_random_seed(0)
    rng, (x, y) = np.random.default_rng(0), load_digits(return_X_y=True)
    flipped = rng.choice(len(y), round(0.03 * len(y)), replace=False)
    y[flipped] = (y[flipped] + rng.integers(1, 10, len(flipped))) % 10

    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with capture.session("memory://", include=["batch/id", "batch/loss"]) as session:
        capture.watch(model, what=("batch", "id"))
        model.fit(x / 16, y, epochs=15, shuffle=True, verbose=0)

    losses = session.run.examples("batch/loss", epoch=slice(5, None))["batch/loss"]
    suspects = pd.Series(losses.values).groupby(losses["id"].values).mean().nlargest(len(flipped)).index
    precision = np.isin(suspects, flipped).mean()
    print(f"Of the {len(flipped)} examples with the highest loss, {precision:.0%} had their label flipped.")
    return precision


if __name__ == "__main__":
    main()
