"""A session leaves a model with the training that its own traces give it."""

import contextlib
import gc
import importlib
import weakref

import numpy as np
import pytest
import tensorflow as tf
from small_models import ONE, ZERO, kernel_of, scale
from stored import assert_close, assert_same_bits, column, values

import capture

QUIET = {"verbose": 0, "shuffle": False}


@pytest.fixture
def keras3():
    return importlib.import_module("keras")


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("options", [{}, {"jit_compile": True}], ids=["graph", "xla"])
def test_a_model_that_is_frozen_after_its_first_step_goes_on_training(path, keras3, watched, options):
    model = scale(keras3)
    model.compile(keras3.optimizers.SGD(0.25), "mse", **options)
    model.train_on_batch(ONE, ZERO)
    model.trainable = False
    kernels = [kernel_of(model)]
    with capture.session(path):
        if watched:
            capture.watch(model, what="weight_grad")
        model.train_on_batch(ONE, ZERO)
        kernels.append(kernel_of(model))
        assert not model.trainable_weights
    model.train_on_batch(ONE, ZERO)
    assert [*kernels, kernel_of(model)] == [0.5, 0.25, 0.125]
    assert capture.open(path).taps == ["d/kernel/grad"] * watched
    assert not watched or values(path, "d/kernel/grad") == [1]


def test_a_trace_that_a_session_saw_being_made_outlives_it_and_its_watch_does_not(tmp_path, keras):
    model = scale(keras)
    model.compile(keras.optimizers.SGD(0.25), "mse")
    with capture.session(tmp_path / "first"):
        capture.watch(model)
        model.train_on_batch(ONE, ZERO)
    model.trainable = False
    model.train_on_batch(ONE, ZERO)
    with capture.session(tmp_path / "empty"):
        model.train_on_batch(ONE, ZERO)
    for name, what in (("same", "output"), ("other", "weight")):
        with capture.session(tmp_path / name):
            capture.watch(model, what=what)
            model.train_on_batch(ONE, ZERO)
    assert kernel_of(model) == 1 / 32
    assert capture.open(tmp_path / "empty").taps == []
    assert values(tmp_path / "same", "d/output") == [1 / 8]
    assert capture.open(tmp_path / "other").taps == ["d/kernel"]


def scaled_by_python(keras):
    class Scaled(keras.Model):
        factor, traces = 1.0, 0

        def __init__(self):
            super().__init__()
            self.inner = scale(keras)

        def call(self, x):
            type(self).traces += 1
            return self.factor * self.inner(x)

    model = Scaled()
    model.compile(keras.optimizers.SGD(0.25), "mse")
    model.train_on_batch(ONE, ZERO)
    return model


def test_only_a_function_that_gains_a_tap_is_traced_again(path, keras):
    model, other = scaled_by_python(keras), scale(keras, name="other")
    traces = model.traces
    with capture.session(path):
        capture.watch(other)
        other(ONE)
        model.train_on_batch(ONE, ZERO)
    assert model.traces == traces


def test_a_watch_gives_way_where_a_new_trace_would_train_differently(path, keras):
    model = scaled_by_python(keras)
    model.factor = 3.0
    with pytest.warns(capture.CaptureWarning, match="Python state"), capture.session(path) as session:
        capture.watch(model, "*/d")
        model.train_on_batch(ONE, ZERO)
        model.train_on_batch(ONE, ZERO)
    assert kernel_of(model) == 0.125
    assert list(session.dropped.values()) == [2]


#: A setting before and after a change, and how a step uses it on a number.
CHANGES = {
    "another variable": (lambda: (tf.Variable(1.0), tf.Variable(3.0)), lambda x, s: x * s),
    "a long tensor": (lambda: (tf.ones(999), tf.fill([999], 3.0)), lambda x, s: x * tf.reduce_max(s)),
    "swapped weights": (lambda: ((1.0, 0.0), (0.0, 1.0)), lambda x, s: s[0] * (x + x) + s[1] * (x + x * x)),
    "more repeats": (lambda: (2, 3), lambda x, s: sum([x] * s, x)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_keeps_the_kinds_of_op_is_noticed(path, keras3, change):
    make, use = CHANGES[change]
    model, settings = scale(keras3, 2.0), list(make())
    step = tf.function(lambda x: use(model(x), settings[0]))
    before = step(ONE)
    settings.reverse()
    with pytest.warns(capture.CaptureWarning, match="Python state"), capture.session(path):
        capture.watch(model)
        assert step(ONE) == before


def test_a_changed_constant_is_noticed_though_a_watch_of_states_changes_the_ops(tmp_path, keras):
    model, factor = keras.Sequential([keras.Input((2, 1)), keras.layers.LSTM(1, name="lstm")]), [2.0]
    steps = [tf.function(lambda: factor[0] * model(tf.ones((1, 2, 1)))) for _ in range(2)]
    before, _ = (step() for step in steps)
    with capture.session(tmp_path / "same", on_error="raise"):
        capture.watch(model, what="state")
        steps[0]()
    factor[0] = 3.0
    with pytest.warns(capture.CaptureWarning, match="Python state"), capture.session(tmp_path / "changed"):
        capture.watch(model, what="state")
        assert steps[1]() == before


def test_gradient_taps_in_branches_are_no_change(path, keras3):
    first, second = scale(keras3, 2.0, "a"), scale(keras3, 3.0, "b")

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = tf.cond(x[0, 0] > 0, lambda: first(x) * x, lambda: second(first(x)))
        return tape.gradient(y, first.trainable_weights)

    step(ONE)
    with capture.session(path, on_error="raise"):
        capture.watch(first, what="output_grad")
        step(ONE)
    assert values(path, "a/output/grad") == [1]


def test_watch_ops_gives_way_too(path):
    settings = {"factor": 2.0}
    function = tf.function(lambda x: x * settings["factor"])
    function(tf.constant(3.0))
    settings["factor"] = 5.0
    with pytest.warns(capture.CaptureWarning, match="Python state"), capture.session(path) as session:
        capture.watch_ops(function, "mul:0")
        assert function(tf.constant(3.0)) == 6
    assert session.dropped == {"mul:0": 1}


def test_a_function_that_watch_ops_saw_first_keeps_its_state_and_its_variables(path):
    settings, variables = {"factor": 2.0}, []

    @tf.function
    def function(x, *, holder):
        if not variables:
            variables.append(tf.Variable(0.0))
        return variables[0].assign_add(x * settings["factor"] * holder.one)

    holder = tf.Module()
    holder.one = 1.0
    with capture.session(path):
        capture.watch_ops(function, "mul:0")
        function(tf.constant(3.0), holder=holder)
    settings["factor"] = 5.0
    assert function(tf.constant(3.0), holder=holder) == 12
    assert values(path, "mul:0") == [6]


def test_seeded_random_ops_go_on_in_an_empty_session_and_a_retrace_says_that_they_do_not(tmp_path):
    keras = importlib.import_module("tf_keras")

    def train(session):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        for around in (contextlib.nullcontext(), session, contextlib.nullcontext()):
            with around:
                model.train_on_batch(np.ones((4, 8)), np.ones(4))
        return model

    plain, model = train(contextlib.nullcontext()), train(capture.session(tmp_path / "a"))
    assert_same_bits(model.get_weights()[0], plain.get_weights()[0])
    with pytest.warns(capture.CaptureWarning, match="random ops"), capture.session(tmp_path / "b"):
        capture.watch(model)
        model.train_on_batch(np.ones((4, 8)), np.ones(4))


@pytest.mark.parametrize(
    "way", ["graph", "mixed", *(pytest.param(way, marks=pytest.mark.slow) for way in ("several", "mirrored"))]
)
@pytest.mark.slow
def test_watching_everything_in_a_traced_model_finds_no_change(path, keras, way, mirrored):
    keras.mixed_precision.set_global_policy("mixed_float16" if way == "mixed" else "float32")
    strategy = mirrored if way == "mirrored" else tf.distribute.get_strategy()
    with strategy.scope():
        layers = keras.layers
        x = inputs = keras.Input((3,), dtype="int32")
        x = layers.Embedding(5, 4, trainable=False)(x)
        x = layers.GRU(4, return_sequences=True, trainable=False)(x)
        x = layers.BatchNormalization()(layers.MultiHeadAttention(1, 2)(x, x))
        model = keras.Model(inputs, layers.Dense(1, name="head")(layers.Flatten()(x)))
        model.compile("sgd", "mse", steps_per_execution=2 if way == "several" else 1)
    data = np.arange(24).reshape(8, 3) % 5, np.ones(8)
    model.fit(*data, batch_size=4, **QUIET)
    model.trainable = False
    with capture.session(path, on_error="raise", on_nonfinite="ignore"):
        what = (
            "output",
            "output_grad",
            "preactivation",
            "weight",
            "weight_grad",
            "update",
            "attention",
            "batch",
        )
        capture.watch(model, what=what)
        model.fit(*data, batch_size=4, **QUIET)
    assert column(path, "head/kernel/update", "step", replica=0) == [0, 1]


def test_steps_are_counted_in_a_trace_that_has_no_taps(path, keras):
    model = scale(keras)
    model.compile("sgd", "mse", steps_per_execution=2)
    data = np.ones((3, 1)), np.ones(3)
    model.fit(*data, batch_size=1, **QUIET)
    with capture.session(path):
        model.fit(*data, batch_size=1, **QUIET)
        capture.watch(model)
        model.fit(*data, batch_size=1, **QUIET)
    assert column(path, "d/output", "step") == [3, 4, 5]


@pytest.mark.parametrize("from_argument", [False, True])
def test_the_trace_that_makes_a_variable_gets_writes_only_if_it_runs(path, from_argument):
    made, transformed = [], []

    def negated(x):
        transformed.append(x)
        return -x

    @tf.function
    def step(x):
        if not made:
            made.append(tf.Variable(x if from_argument else tf.fill([], 2.0)))
        capture.tap("sum", made[0].assign_add(x), transform=negated)

    with capture.session(path):
        for _ in range(3):
            with capture.step():
                step(tf.constant(2.0))
    assert values(path, "sum") == [-4, -6, -8]
    assert len(transformed) == 1 + from_argument


def test_a_closed_session_holds_no_model(path, keras):
    model = scale(keras)
    model.compile("sgd", "mse")
    with capture.session(path) as session:
        capture.watch(model, what=("output", "output_grad", "weight", "batch"))
        model.fit(ONE, ZERO, **QUIET)
        model(ONE)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert (session.path, session.dropped) == (str(path), {})


WHATS = ("output", "output_grad", "weight", "weight_grad", "update", "batch")


def random_program(keras, seed, folder):
    """The weights after a random program. With a `folder`, sessions open and close at random points of it."""
    program, sessions = np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    first = keras.Sequential([keras.Input((2,)), layers.Dense(2, "tanh"), layers.BatchNormalization()])
    second = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(2)])
    models = [first, second, keras.Sequential([keras.Input((2,)), first, second])]

    def compile_(model):
        model.compile(
            keras.optimizers.SGD(0.1, 0.5), "mse", steps_per_execution=int(program.choice([1, 1, 2]))
        )

    x, outcomes, watched = program.normal(size=(6, 2)).astype("float32"), [], None
    for model in models:
        compile_(model)
    with contextlib.ExitStack() as stack:
        for number in range(22):
            if folder is not None and sessions.random() < 0.35:
                stack.close()
                watched = None
                if sessions.random() < 0.75:
                    stack.enter_context(capture.session(folder / str(number), on_error="raise"))
                    watched = set()
            if watched is not None and sessions.random() < 0.4 and (n := sessions.integers(3)) not in watched:
                watched.add(n)
                capture.watch(models[n], what=list(sessions.choice(WHATS, 2)), prefix=f"m{n}")
            model = models[program.integers(3)]
            action = program.choice(
                ["freeze", "compile", "batch", "fit", "evaluate"], p=[0.3, 0.05, 0.35, 0.2, 0.1]
            )
            if action == "freeze":
                part = [model, *model.layers][program.integers(3)]
                part.trainable = not part.trainable
            elif action == "compile":
                compile_(model)
            else:
                size = int(program.choice([2, 6]))
                try:
                    if action == "batch":
                        model.train_on_batch(x[:size], -x[:size])
                    elif action == "fit":
                        model.fit(x, -x, batch_size=size, **QUIET)
                    else:
                        outcomes.append(model.evaluate(x, -x, verbose=0))
                # An optimizer refuses a variable that it was not built for, and tf-keras one batch for two steps.
                except (ValueError, KeyError, tf.errors.OutOfRangeError):
                    outcomes.append(-1.0)
    return [*models[2].get_weights(), outcomes]


@pytest.mark.filterwarnings("ignore:.*trainable weights", "ignore:.*gave no record:capture.CaptureWarning")
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 16))])
def test_random_programs_train_as_with_no_session(tmp_path, keras, seed):
    recorded, plain = random_program(keras, seed, tmp_path), random_program(keras, seed, None)
    assert_close(recorded, plain, tolerance=1e-6)
    assert any(capture.open(run).taps for run in tmp_path.iterdir())
