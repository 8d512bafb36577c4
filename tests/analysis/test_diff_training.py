"""`capture.diff` on one model trained in different ways."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import capture

X = np.random.default_rng(0).normal(size=(64, 4)).astype("f4")
Y = X[:, :1] * X[:, 1:2]


def train(path, *, x=X, slope=0.1, policy="float32", replicas=1, keep="values", **compile_options):
    devices = [f"CPU:{number}" for number in range(replicas)]
    strategy = tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice())
    with strategy.scope() if replicas > 1 else contextlib.nullcontext():
        first = keras.layers.Dense(8, "tanh", name="first", dtype=policy)
        leaky = keras.layers.LeakyReLU(slope, name="leaky", dtype=policy)
        model = keras.Sequential([keras.Input((4,)), first, leaky, keras.layers.Dense(1, name="last")])
        rng = np.random.default_rng(1)
        model.set_weights([rng.normal(0, 0.5, weight.shape) for weight in model.get_weights()])
        model.compile(keras.optimizers.SGD(0.05), "mse", **compile_options)
    with capture.session(path, keep=keep):
        capture.watch(model, what=("output", "output_grad", "weight", "weight_grad", "update", "batch"))
        model.fit(x, Y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    return path


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    return train(tmp_path_factory.mktemp("diff") / "eager", run_eagerly=True)


@pytest.mark.parametrize("way", [{"jit_compile": True}, {"replicas": 2}, {"keep": "stats"}], ids=str)
def test_the_same_training_done_another_way_does_not_differ(eager, path, way):
    result = capture.diff(eager, train(path, **way))
    assert result.first is None
    assert result.only_a == result.only_b == []
    assert (result.taps["compared"] == 8).all()


def test_a_changed_layer_is_named(eager, path):
    result = capture.diff(eager, train(path, slope=0.2, jit_compile=True))
    assert (result.first.name, result.first.step) == ("leaky/output", 0)
    assert result.taps.set_index("name")["first_step"]["first/output"] == 1


def test_a_changed_example_is_named_across_replicas(eager, path):
    x = X.copy()
    x[2 * 16 + 13, 1] += 1
    first = capture.diff(eager, train(path, x=x, replicas=2)).first
    assert (first.name, first.step) == ("batch/x", 2)
    assert "[13, 1]" in first.message


def test_mixed_precision_parts_at_its_first_layer_and_stays_close(eager, path):
    train(path, policy="mixed_bfloat16")
    first = capture.diff(eager, path).first
    assert (first.name, first.step) == ("first/output", 0)
    assert "rtol=0.02 and atol=0.02" in first.message
    assert capture.diff(eager, path, rtol=0.02, atol=0.02).first is None


def test_a_wrong_gradient_is_named_where_it_enters_though_the_layers_have_other_default_names(tmp_path):
    def train_with(factor):
        @tf.custom_gradient
        def scaled(x):
            return tf.identity(x), lambda gradient: factor * gradient

        keras.utils.set_random_seed(0)
        stack = [keras.layers.Dense(4, "tanh") for _ in range(3)]
        model = keras.Sequential(
            [keras.Input((4,)), *stack, keras.layers.Lambda(scaled), keras.layers.Dense(1)]
        )
        model.compile("sgd", "mse")
        with capture.session(tmp_path / str(factor)):
            capture.watch(model, what=("output", "weight_grad"))
            model.fit(X, Y, shuffle=False, verbose=0)
        return tmp_path / str(factor), stack[2].name

    (right, third), (wrong, other_name) = train_with(1), train_with(2)
    assert third != other_name
    result = capture.diff(right, wrong)
    assert (result.first.name, result.first.step) == (f"{third}/kernel/grad", 0)
    assert "elements differ" in result.first.message
    assert (result.only_a, result.only_b, len(result.taps)) == ([], [], 13)
