"""Keras 3 on a back end that can't be recorded. Keras chooses it once, so each needs a process of its own."""

import os
import subprocess
import sys

PROGRAM = """
import keras, numpy as np, pytest, tensorflow as tf
import capture

backend = keras.backend.backend()
x, y = np.float32([[1], [2]]), np.zeros(2)

def refused():
    return pytest.raises(TypeError, match=f"its '{backend}' back end")

class Double(keras.layers.Layer):
    def call(self, x):
        return capture.tap("doubled", {"x": 2 * x}, grad=True, when=keras.ops.any(x > 0))["x"]

inputs = keras.Input((1,))
hidden = keras.layers.Dense(1, kernel_initializer="ones", name="d")(capture.tap("inputs", inputs))
model = keras.Model(inputs, Double()(hidden))
model.compile("sgd", "mse")
assert model.predict(x, verbose=0).tolist() == [[2], [4]]
assert capture.tap("kernel", model.weights[0]) is model.weights[0]

for target in (model, model.predict, lambda x: model(x)):
    with refused():
        capture.peek(target, x)
with refused(), capture.patch(model, {"d/output": lambda h: h}):
    pass
with refused():
    capture.layers(model)

with capture.session("run", on_nonfinite="raise") as session:
    for use in (
        lambda: capture.watch(model),
        lambda: capture.tap("x", keras.ops.ones(2)),
        lambda: model(x),
        lambda: model.predict(x),  # which has been compiled
        lambda: model.fit(x * np.nan, y),
    ):
        with refused():
            use()
    tf.function(lambda x: capture.tap("plain", x), autograph=False)(tf.ones(2))
assert session.run.rows("plain").values.tolist() == [1, 1]
assert model.predict(x, verbose=0).tolist() == [[2], [4]]
"""


def test_taps_do_nothing_and_all_that_would_record_is_refused_by_name(tmp_path):
    environment = os.environ | {"KERAS_BACKEND": "numpy"}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr
