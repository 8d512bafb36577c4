"""`patch` and `peek` touch only their target, and only in their own thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from small_models import ONE, ZERO, kernel_of, scale
from stored import values

import capture

X = tf.constant([[1.0]])


def tapped_class(keras):
    class Net(keras.Model):
        def __init__(self, factor, inner):
            super().__init__()
            self.factor, self.inner = factor, inner

        def encode(self, x):
            return self.inner(self.factor * x)

        def call(self, x):
            return self.encode(x)

    return Net


def tap_h(x):
    return capture.tap("h", x)


@pytest.mark.parametrize("inner", [tap_h, tf.function(tap_h)], ids=["plain", "shared function"])
def test_a_teacher_of_the_same_class_keeps_its_tap(keras, compiled, inner):
    net = tapped_class(keras)
    student, teacher = net(2.0, inner), net(3.0, inner)
    step = compiled(lambda x: [teacher(x), student(x), teacher.encode(x), student.encode(x)])
    step(X)
    with capture.patch(student, {"h": tf.zeros_like}):
        assert np.ravel(step(X)).tolist() == [3, 0, 3, 0]
    assert np.ravel(step(X)).tolist() == [3, 2, 3, 2]


def test_a_teacher_that_the_students_step_calls_keeps_its_tap(keras):
    net = tapped_class(keras)
    teacher = net(3.0, tap_h)

    class Student(net):
        def test_step(self, data):
            return {"own": tf.reduce_sum(self(data[0])), "taught": tf.reduce_sum(teacher(data[0]))}

    student = Student(2.0, tap_h)
    student.compile()
    with capture.patch(student, {"h": tf.negative}):
        assert student.test_on_batch(ONE, ONE, return_dict=True) == {"own": -2, "taught": 3}


def test_a_function_keeps_its_tap_unless_the_target_calls_it(mirrored):
    inner = tf.function(tap_h)
    target = tf.function(lambda x: mirrored.experimental_local_results(mirrored.run(lambda: inner(x))))
    both = tf.function(lambda x: [inner(x), *target(x), tap_h(x)])
    concrete = target.get_concrete_function(X)
    with capture.patch(target, {"h": tf.negative}):
        assert np.ravel(both(X)).tolist() == [1, -1, -1, 1]
        assert np.ravel([inner(X), *concrete(X)]).tolist() == [1, -1, -1]
        assert np.ravel(capture.peek(both, X).result).tolist() == [1, -1, -1, 1]


def gan(keras):
    """The discriminator is frozen after its first step, and its own trace goes on training it."""
    generator, discriminator, traces = scale(keras, 2.0, "g"), scale(keras, 3.0, "d"), []

    def loss(y, predicted):
        traces.append(1)
        return (predicted - y) ** 2

    discriminator.compile(keras.optimizers.SGD(0.01), loss)
    discriminator.train_on_batch(ONE, ZERO)
    discriminator.trainable = False
    combined = keras.Sequential([keras.Input((1,)), generator, discriminator])
    combined.compile(keras.optimizers.SGD(0.01), "mse")
    return generator, discriminator, combined, traces


@pytest.mark.parametrize("traced", ["before", "inside"])
def test_an_identity_patch_leaves_a_gan_as_it_is(keras, traced):
    def train(changes):
        generator, discriminator, combined, traces = gan(keras)
        if traced == "before":
            combined.train_on_batch(ONE, ZERO)
            discriminator.trainable = True  # which the combined model's trace doesn't see
        before = len(traces)
        with capture.patch(generator, changes):
            for _ in range(2):
                discriminator.train_on_batch(ONE, ZERO)
                combined.train_on_batch(ONE, ZERO)
        assert len(traces) == before
        return kernel_of(generator), kernel_of(discriminator)

    plain = train({})
    assert plain[1] == pytest.approx(3 * 0.98**3)
    assert train({"g/output": tf.identity}) == plain


def test_a_function_whose_python_state_has_changed_runs_as_it_did(keras):
    model, rate = scale(keras, 2.0), [1.0]
    step = tf.function(lambda x: rate[0] * model(x))
    step(X)
    rate[0] = 5.0
    with (
        pytest.warns(capture.CaptureWarning, match="runs without the patch.*another computation"),
        capture.patch(model, {"d/output": tf.negative}),
    ):
        assert step(X) == 2


def test_seeded_random_ops_do_not_start_again(keras):
    model = scale(keras)
    plain, step = (tf.function(lambda x: model(x) + tf.random.uniform((), seed=1)) for _ in range(2))
    expected = [plain(X) for _ in range(2)]
    assert step(X) == expected[0]
    with pytest.warns(capture.CaptureWarning, match="seed"), capture.patch(model, {"d/output": tf.identity}):
        assert step(X) == expected[1]


def test_a_trace_that_is_first_made_in_the_block_is_kept_unpatched(keras):
    model, rate = scale(keras, 2.0), [1.0]
    step = tf.function(lambda x: rate[0] * model(x) + 0 * tf.random.uniform((), seed=1))
    with capture.patch(model, {"d/output": tf.negative}):
        concrete = step.get_concrete_function(X)
        assert step(X) == concrete(X) == -2
    rate[0] = 5.0
    assert step(X) == concrete(X) == 2


def test_a_watch_that_begins_inside_a_patch_records_the_changed_value(path, keras):
    model = scale(keras, 2.0)
    with capture.session(path), capture.patch(model, {"d/output": tf.negative}):
        model.predict_on_batch(ONE)
        capture.watch(model)
        assert model.predict_on_batch(ONE) == -2
    assert (values(path, "d/output"), model.predict_on_batch(ONE)) == ([-2], 2)


def test_other_threads_run_the_model_unpatched(keras, compiled):
    model = scale(keras, 2.0)
    call = compiled(lambda x: model(x))

    def own_patch(factor):
        with capture.patch(model, {"d/output": lambda y: factor * y}):
            together.wait(60)
            return call(X)

    with ThreadPoolExecutor(2) as pool, capture.patch(model, {"d/output": tf.negative}):
        assert (pool.submit(call, X).result(), call(X)) == (2, -2)
        together = threading.Barrier(2)
        assert np.ravel(list(pool.map(own_patch, (10.0, 100.0)))).tolist() == [20, 200]
    assert "__call__" not in vars(keras.layers.Dense)


def test_a_patch_that_only_another_thread_could_have_used_is_warned_of(keras, compiled):
    model = scale(keras)
    call = compiled(lambda x: model(x))
    call(X)
    with (
        pytest.warns(capture.CaptureWarning, match="only for the thread"),
        ThreadPoolExecutor(1) as pool,
        capture.patch(model, {"d/output": tf.negative}),
    ):
        pool.submit(call, X).result()


def test_a_hundred_peeks_on_four_threads(keras):
    inputs = keras.Input((1, 1))
    hidden = keras.layers.Dense(1, "relu", kernel_initializer="ones", name="d")(inputs)
    attended = keras.layers.Attention(name="dot")([hidden, hidden])
    rnn = keras.layers.SimpleRNN(1, None, kernel_initializer="ones", name="rnn")
    model = keras.Model(inputs, capture.tap("last", rnn(attended)))
    is_eager = tf.function(tf.executing_eagerly)

    def look(number):
        what = ("preactivation", "attention", "state")
        seen = capture.peek(model, np.float32([[[number]]]), what=what)
        assert not is_eager()  # while the other threads are in theirs
        return {name: np.ravel(value).tolist() for name, value in seen.items()}

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(look, range(100)))
    assert found == [
        {"d/preactivation": [n], "dot/attention": [1], "rnn/state/h": [n], "last": [n]} for n in range(100)
    ]
    assert not tf.config.functions_run_eagerly()


def test_a_peek_leaves_other_threads_compiled_and_recorded(path):
    other = tf.function(lambda: capture.tap("eager", tf.constant(tf.executing_eagerly())))

    def target():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(other).result()
        return tf.vectorized_map(tf.square, tap_h(X))

    with capture.session(path):
        assert list(capture.peek(tf.function(target, autograph=False))) == ["h"]
    assert values(path, "eager") == [False]


@pytest.mark.parametrize("way", ["export", "function", "signature"])
def test_a_model_is_exported_unpatched(keras, tmp_path, way):
    model, folder, spec = scale(keras, 2.0), str(tmp_path), tf.TensorSpec([None, 1])
    module = tf.Module()
    module.weights, module.serve = model.weights, tf.function(lambda x: model(x), input_signature=[spec])
    with capture.patch(model, {"d/output": tf.negative}):
        assert module.serve(X) == model.predict_on_batch(ONE) == -2
        if way == "export":
            model.export(folder)
        else:
            tf.saved_model.save(
                module, folder, module.serve.get_concrete_function() if way == "signature" else None
            )
        assert module.serve(X) == -2
    loaded = tf.saved_model.load(folder)
    assert loaded.serve(X) == 2
    assert list(loaded.signatures["serving_default"](X).values()) == [2]


def test_an_activity_regularizer_sees_the_changed_output(keras):
    layer = keras.layers.Dense(
        1, kernel_initializer="ones", activity_regularizer=keras.regularizers.L1(1.0), name="d"
    )
    with capture.patch(layer, {"d/output": lambda y: 3 * y}):
        assert (layer(X), layer.losses) == (3, [3])


def test_a_dataset_that_is_built_in_the_block_is_patched(keras):
    model, rows = scale(keras, 2.0), tf.data.Dataset.from_tensors(X)
    with capture.patch(model, {"d/output": tf.negative}):
        inside = rows.map(lambda x: model(x))
    assert np.ravel([*inside, *rows.map(lambda x: model(x))]).tolist() == [-2, 2]
