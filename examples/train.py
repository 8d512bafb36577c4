"""A model that doesn't learn, and that knows nothing of `capture`. To learn why: capture run examples/train.py"""

import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.normal(size=(1000, 8))
y = 2 * x[:, 0] + x[:, 1]

model = keras.Sequential([keras.Input((8,))])
model.add(keras.layers.Dense(32, activation="relu"))
model.add(keras.layers.Dense(1, activation="sigmoid"))
model.compile("adam", "mse")
model.fit(x, y, epochs=10, verbose=0)
