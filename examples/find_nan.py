"""Trace a NaN in a transformer under XLA to its layer and its example, storing nothing until it happens."""

import keras
import numpy as np

import capture

BAD_EXAMPLE = 173


def transformer(length=12, words=100, width=16):
    tokens, durations = keras.Input((length,), dtype="int32"), keras.Input((length, 1))
    x = keras.layers.Embedding(words, width, name="words")(tokens)
    x = x + keras.layers.Dense(width, name="durations")(
        keras.layers.Lambda(keras.ops.log, name="log")(durations)
    )
    for n in range(2):
        x = keras.layers.LayerNormalization()(
            x + keras.layers.MultiHeadAttention(2, width // 2, name=f"mha_{n}")(x, x)
        )
        x = keras.layers.LayerNormalization()(
            x + keras.layers.Dense(width)(keras.layers.Dense(2 * width, "gelu")(x))
        )
    return keras.Model([tokens, durations], keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)))


def main(path=None):
    rng = np.random.default_rng(0)
    tokens, durations = rng.integers(0, 100, (256, 12)), rng.uniform(0.1, 2, (256, 12, 1))
    durations[BAD_EXAMPLE, 4] = -1  # the planted fault
    model = transformer()
    model.compile("adam", "mse", jit_compile=True)
    try:
        with capture.session(path, flight=3, on_nonfinite="raise") as session:
            capture.watch(model, what=("output", "batch"))
            model.fit([tokens, durations], rng.random(256), batch_size=16, shuffle=False, verbose=0)
    except capture.NonFiniteError as error:
        print(error)

    run = capture.open(session.path)
    first = run.first_nonfinite()
    row = np.flatnonzero(np.isnan(first.value).any((1, 2)))[0]
    print(
        f"It began in {first.name}, on these durations:",
        next(run.records("batch/x/1", step=first.step)).value[row, :, 0],
    )
    return run, first, row


if __name__ == "__main__":
    main()
