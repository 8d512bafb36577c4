import numpy as np
import pytest
import tensorflow as tf
from stored import assert_close, column, values

import capture


def test_each_gradient_has_the_call_of_its_forward_record(path, compiled):
    w = tf.Variable(2.0)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            _, h = tf.while_loop(
                lambda i, h: i < 3,
                lambda i, h: (i + 1, capture.tap("h", h * w, grad=True)),
                (0, x),
                maximum_iterations=3,
            )
            loss = 5 * capture.tap("h", h, grad=True)
        return tape.gradient(loss, w)

    with capture.session(path):
        for _ in range(2):
            with capture.step():
                assert step(tf.constant(1.0)) == 60
    assert values(path, "h", step=1) == [2, 4, 8, 8]
    assert values(path, "h/grad", step=1) == [20, 10, 5, 5]
    assert column(path, "h/grad", "call") == [0, 1, 2, 3] * 2


@pytest.mark.parametrize("marked", [True, False])
def test_tapes_outside_the_function_in_any_order(path, compiled, marked):
    w = tf.Variable(2.0)
    forward = compiled(
        lambda x: capture.tap("a", x * w, grad=True) * x + capture.tap("b", w * 3, grad=True) * 7
    )

    def run():
        taped = []
        for x in (1.0, 3.0, 5.0):
            with tf.GradientTape() as tape:
                taped.append((tape, forward(tf.constant(x))))
        return [taped[i][0].gradient(taped[i][1], w) for i in (0, 2)]

    with capture.session(path):
        assert (capture.step()(run) if marked else run)() == [22, 46]
    assert values(path, "a/grad") == [1, 5]
    assert values(path, "b/grad") == [7, 7]
    assert column(path, "a/grad", "call" if marked else "step") == [0, 2]


@pytest.mark.parametrize("jit", [False, True])
def test_a_loop_in_a_function_under_an_outer_tape(path, jit):
    w = tf.Variable(2.0)

    def forward(x):
        body = lambda i, h: (i + 1, capture.tap("h", h * w, grad=True))  # noqa: E731
        return tf.while_loop(lambda i, h: i < 3, body, (0, x), maximum_iterations=3)[1] + capture.tap(
            "s", w * 1, grad=True
        )

    with capture.session(path), capture.step():
        if jit:  # TensorFlow can't do this, and frees the buffer as it fails
            with pytest.raises(tf.errors.UnimplementedError, match="TensorList"), tf.GradientTape():
                tf.function(forward, jit_compile=True)(tf.constant(1.0))
        with tf.GradientTape() as tape:
            y = tf.function(forward)(tf.constant(1.0))
        assert tape.gradient(y, w) == 13
    assert values(path, "h/grad") == [4, 2, 1]
    assert values(path, "s/grad") == [1]


def test_a_gradient_is_seen_where_nothing_below_trains(path, compiled):
    w = tf.Variable(3.0)
    frozen = compiled(lambda x: capture.tap("frozen", x * 2, grad=True))

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.square(frozen(x) * w)
        return tape.gradient(loss, {"w": w, "x": x})

    with capture.session(path, include="*/grad"):
        assert step(tf.constant(1.0)) == {"w": 24, "x": None}
    assert capture.open(path).taps == ["frozen/grad"]
    assert values(path, "frozen/grad") == [36]


def test_recomputation_records_the_forward_pass_once(path, compiled):
    w = tf.Variable(2.0)
    block = tf.recompute_grad(lambda x: capture.tap("h", x * w, grad=True) * 3)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            y = block(block(x))
        return tape.gradient(y, w)

    with capture.session(path), capture.step():
        assert step(tf.constant(1.0)) == 36
    assert values(path, "h") == [2, 12]
    assert values(path, "h/grad") == [18, 3]


def test_when_and_every_apply_to_the_gradient(path, compiled):
    w = tf.Variable(1.0)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            y = tf.square(capture.tap("h", x * w, grad=True, when=x != 4, every=2))
        tape.gradient(y, w)

    with capture.session(path):
        for x in range(7):
            with capture.step():
                step(tf.constant(float(x)))
    assert column(path, "h/grad", "step") == [0, 2, 6]
    assert values(path, "h/grad") == [0, 4, 12]


def test_a_gathered_gradient_stays_sparse(path, compiled):
    table = tf.Variable(tf.ones([1000, 2]))

    @compiled
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, ids) * [1.0, 2.0])
        capture.tap("g", tape.gradient(loss, table))

    with capture.session(path):
        step(tf.constant([5, 7, 5]))
    (gradient,) = values(path, "g")
    expected = np.zeros((1000, 2))
    expected[5], expected[7] = [2, 4], [1, 2]
    assert gradient.values.shape == (3, 2)
    assert_close([gradient.to_dense()], [expected])


def test_a_gradient_that_never_flows_is_named(path, compiled):
    with pytest.warns(capture.CaptureWarning, match="'x/grad'.*no gradient flowed"), capture.session(path):
        compiled(lambda x: capture.tap("x", x, grad=True))(tf.constant(1.0))


def test_a_gradient_inside_a_branch(path, compiled):
    w = tf.Variable(2.0)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            y = tf.cond(x > 0, lambda: capture.tap("h", x * w, grad=True) * x, lambda: x * w)
        return tape.gradient(y, w)

    with capture.session(path):
        assert [step(tf.constant(x)) for x in (3.0, -1.0, 4.0)] == [9, -1, 16]
    assert values(path, "h/grad") == [3, 4]


def test_a_function_in_a_loop_in_a_function(path, compiled):
    w = tf.Variable(2.0)
    cell = compiled(lambda h: capture.tap("h", h * w, grad=True))

    @compiled
    def unrolled(x):
        _, h = tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, cell(h)), (0, x), maximum_iterations=2)
        return cell(h)

    @compiled
    def step(x):
        with tf.GradientTape() as tape:
            y = unrolled(x)
        return tape.gradient(y, w)

    with capture.session(path), capture.step():
        assert step(tf.constant(1.0)) == 12
    assert values(path, "h/grad") == [4, 2, 1]


@pytest.mark.parametrize("tape_outside", [False, True])
def test_only_passes_through_the_scaled_loss_are_unscaled(path, keras, compiled, tape_outside):
    w = tf.Variable(1.0)
    optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD())
    scale = "scale_loss" if keras.__name__ == "keras" else "get_scaled_loss"

    def forward():
        return getattr(optimizer, scale)(capture.tap("a", w * 1, grad=True) * 3) / 2

    def other():
        return capture.tap("b", w * 1, grad=True) * 5

    def step():
        with tf.GradientTape(persistent=True) as tape:
            scaled, plain = forward(), other()
        return tape.gradient(scaled, w), tape.gradient(plain, w)

    forward, step = (compiled(forward), step) if tape_outside else (forward, compiled(step))
    with capture.session(path):
        for _ in range(2):
            with capture.step():
                assert step() == (1.5 * 2**15, 5)
    assert (values(path, "a/grad"), values(path, "b/grad")) == ([1.5] * 2, [5] * 2)


def test_forward_mode_records_no_gradient(path):
    x = tf.constant(2.0)
    with pytest.warns(capture.CaptureWarning, match="no gradient flowed"), capture.session(path):
        with tf.autodiff.ForwardAccumulator(x, tf.constant(1.0)) as accumulator:
            y = capture.tap("h", x * x, grad=True) * 3
        assert accumulator.jvp(y) == 12
    assert capture.open(path).taps == ["h"]


def test_a_function_of_integers_under_an_outer_tape(path, compiled):
    w = tf.Variable(3.0)
    frozen = compiled(lambda n: capture.tap("h", tf.cast(n, tf.float32), grad=True) * 2)
    with capture.session(path):
        with tf.GradientTape() as tape:
            y = frozen(tf.constant(1)) * w
        assert tape.gradient(y, w) == 2
    assert values(path, "h/grad") == [6]
