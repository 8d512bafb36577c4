"""One loop for a new RNN cell, run eagerly, as a graph, under XLA and in a v1 Session."""

import contextlib

import numpy as np
import tensorflow as tf

import capture

BATCHES = np.random.default_rng(0).normal(size=(4, 5, 2, 3)).astype("float32")  # step, time, example, unit


def cell(x, state, leak):
    gate = capture.tap("gate", tf.sigmoid(x + state))
    return capture.tap("state", gate * state * leak + (1 - gate) * tf.tanh(x))


def unroll(sequence, leak):
    def body(time, state):
        return time + 1, cell(sequence[time], state, leak)

    return tf.while_loop(lambda time, _: time < len(BATCHES[0]), body, (0, tf.zeros_like(sequence[0])))[1]


@contextlib.contextmanager
def runner(way):
    """A function that runs `unroll` on NumPy inputs."""
    if way == "v1":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            # These ops are added after the Session has started.
            inputs = (
                tf.compat.v1.placeholder(tf.float32, BATCHES.shape[1:]),
                tf.compat.v1.placeholder(tf.float32, []),
            )
            state = unroll(*inputs)
            yield lambda *values: session.run(state, dict(zip(inputs, values, strict=True)))
    else:
        function = unroll if way == "eager" else tf.function(unroll, jit_compile=way == "xla")
        yield lambda *values: function(*map(tf.constant, values))


def record(way, path=None, faulty_step=None):
    with capture.session(path) as session, runner(way) as run:
        for number, batch in enumerate(BATCHES):
            with capture.step():
                run(batch, 0.5 if number == faulty_step else 0.9)
    return capture.open(session.path)


def main():
    eager = record("eager")
    for way in ("graph", "xla", "v1"):
        print(way, "parts from eager at:", capture.diff(eager, record(way), rtol=1e-5, atol=1e-6).first)
    print(
        "With a planted fault:",
        capture.diff(eager, record("graph", faulty_step=2), rtol=1e-5, atol=1e-6).first,
    )


if __name__ == "__main__":
    main()
