"""Keeping a step of `fit`, running it again, explaining it and trying another way."""

import inspect

import framework
import keras
import numpy as np
import pytest
from framework import only_jax
from keras import layers, ops
from stored import assert_close, values

import capture

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 2, (400, 3)).astype("float32")
Y = X.sum(1, keepdims=True) + RNG.normal(0, 0.1, (400, 1)).astype("float32")
FIT = {"batch_size": 4, "shuffle": False, "verbose": 0}


class Root(layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=(), initializer="ones", name="factor")

    def call(self, x):
        return ops.sqrt(x * self.factor)


LINE = inspect.getsourcelines(Root.call)[1] + 1


def network(dropout=0.0, **options):
    keras.utils.set_random_seed(0)
    parts = [Root(name="root"), layers.Dropout(dropout), layers.Dense(1, name="out")]
    model = keras.Sequential([keras.Input((3,)), *parts])
    model.compile(keras.optimizers.SGD(0.05), "mse", **options)
    return model


def with_row(array, row, value):
    changed = array.copy()
    changed[row, 0] = value
    return changed


@pytest.mark.parametrize(("value", "phase"), [(-1, "forward"), (0, "backward"), (np.nan, "input")])
def test_a_nan_is_traced_to_its_example_layer_and_line(path, value, phase):
    model = network(steps_per_execution=2 if phase == "forward" else 1)
    with capture.session(path, replay=True, on_nonfinite="ignore"):
        capture.watch(model, what="id")
        model.fit(with_row(X[:40], 22, value), Y[:40], **FIT)
    cause = capture.explain(path, network())
    assert (cause.step, cause.phase, cause.examples, cause.ids) == (5, phase, [2], [22])
    if phase != "input":
        assert (cause.layer, cause.source) == ("root", f"{__file__}:{LINE}")


def test_a_nan_in_validation(path):
    model = network()
    with capture.session(path, replay=True, on_nonfinite="ignore"):
        model.fit(X[:8], Y[:8], validation_data=(with_row(X[:8], 7, -1), Y[:8]), **FIT)
    cause = capture.explain(path, model)
    assert (cause.mode, cause.step, cause.layer, cause.examples) == ("eval", 1, "root", [3])


@pytest.mark.parametrize("eager", [False, True])
def test_a_replay_has_the_same_dropout_and_what_a_callback_assigned(tmp_path, eager):
    model, halve = network(dropout=0.5), keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    with capture.session(tmp_path / "job", replay=[8]):
        capture.watch(model, "out")
        model.fit(X[:12], Y[:12], epochs=3, callbacks=[halve], **FIT)
    twin = network(dropout=0.5)
    with capture.session(tmp_path / "again"):
        capture.watch(twin, "out")
        capture.replay(tmp_path / "job", twin, eager=eager)
    assert_close(twin.get_weights(), model.get_weights(), 1e-6)
    assert_close(
        values(tmp_path / "again", "out/output", step=8), values(tmp_path / "job", "out/output", step=8)
    )


def test_a_spike_is_kept_and_what_if_trains_as_a_job_without_it_does(path):
    with capture.session(path, replay=True):
        network().fit(X, with_row(Y, 241, 40), **FIT)
    cause = capture.explain(path, model := network())
    assert (cause.step, cause.phase, cause.examples) == (60, "input", [1])

    table, expected = capture.what_if(path, model, skip=True), network()
    kept = np.r_[:240, 244 : 4 * (table.index[-1] + 1)]
    expected.fit(X[kept], Y[kept], **FIT)
    assert_close(model.get_weights(), expected.get_weights())
    assert table["what_if"][61] < table["loss"][61] / 10

    before = network()
    before.fit(X[:240], Y[:240], **FIT)
    capture.what_if(path, model, learning_rate=0.0)
    assert_close(model.get_weights(), before.get_weights())


@only_jax
def test_a_step_that_takes_a_gradient_for_each_example(path):
    jax = framework.jax

    class PerExample(keras.Sequential):
        def train_step(self, state, data):
            def loss(weights, x, y):
                return ops.sum((self.stateless_call(weights, [], x[None])[0] - y) ** 2)

            losses, gradients = jax.vmap(jax.value_and_grad(loss), (None, 0, 0))(state[0], *data)
            weights, slots = self.optimizer.stateless_apply(
                state[2], [g.mean(0) for g in gradients], state[0]
            )
            return {"loss": losses.mean()}, (weights, [], slots, state[3])

    model = PerExample([keras.Input((3,)), Root(name="root")])
    model.compile("sgd", "mse")
    with capture.session(path, replay=[0], on_error="raise"):
        capture.watch(model, what="output")
        model.fit(X[:4], Y[:4], **FIT)
    assert_close(values(path, "root/output"), [np.sqrt(X[:4, None])])
    table = capture.what_if(path, model, learning_rate=0.0)
    assert_close([table["loss"][0], table["what_if"][0]], [((X[:4] ** 0.5 - Y[:4]) ** 2).sum(1).mean()] * 2)
