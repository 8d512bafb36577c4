"""A private name that a release of TensorFlow has dropped stops the feature that needs it, and only that."""

import pkgutil
import re

import pytest
import tensorflow as tf
from private import checked_names
from stored import values

import capture


@pytest.fixture
def drop(monkeypatch):
    """Takes a name out of TensorFlow. Returns a block in which the error for it must be raised."""

    def drop(module, name):
        monkeypatch.delattr(pkgutil.resolve_name(f"tensorflow.python.{module}"), name)
        checked_names.cache_clear()
        return pytest.raises(capture.CaptureError, match=f"tensorflow {re.escape(tf.__version__)}.*`{name}`")

    yield drop
    checked_names.cache_clear()


def test_a_session_is_refused_if_it_could_not_tell_a_vectorized_map(path, drop):
    with drop("ops.parallel_for.control_flow_ops", "_pfor_impl"), capture.session(path):
        pass


def test_watch_ops_is_refused_if_it_could_not_tell_a_loaded_function(path, drop):
    with drop("saved_model.load", "_WrapperFunction"):
        capture.tensors(tf.function(lambda x: x + 1), tf.ones(1))
    with capture.session(path):
        tf.function(lambda x: capture.tap("x", x))(tf.constant(1))
    assert values(path, "x") == [1]


def test_explain_is_refused_if_it_could_not_tell_a_backward_pass(path, drop):
    w = tf.Variable(1.0)
    train = tf.function(lambda x: w.assign_add(x))
    with capture.session(path, replay=[0]), capture.step():
        train(tf.constant(2.0))
    with drop("eager.imperative_grad", "imperative_grad"):
        capture.explain(path, train)
    assert capture.replay(path, train) == 3
