"""What a session hooks, and what `help()` shows."""

import doctest
import inspect
import subprocess
import sys
import typing

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras  # noqa: F401
from small_models import scale

import capture

RECORDING = [
    "session",
    "tap",
    "step",
    "watch",
    "watch_ops",
    "tensors",
    "log_spaced",
    "replay",
    "explain",
    "peek",
    "patch",
    "layers",
]
HOOKED = """
import gc, sys, types
import keras, numpy as np, tensorflow as tf, tf_keras
import capture

def is_ours(value):
    function = value.fget if type(value) is property else value
    return type(function) is types.FunctionType and function.__globals__["__name__"].startswith("capture.")

def hooked():
    "The attributes of TensorFlow's and Keras's modules and classes, and of the models, that hold a function of ours."
    libraries = ("tensorflow", "keras", "tf_keras")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(libraries)]
    classes = {id(one): one for module in modules for one in vars(module).values() if issubclass(type(one), type)}
    owners = [*modules, *classes.values(), *models, *(layer for model in models for layer in model.layers)]
    return {
        (getattr(owner, "__name__", "instance"), name)
        for owner in owners
        for name, value in vars(owner).items()
        if is_ours(value) or type(value).__module__.startswith("capture.")
    }

x, models = np.ones((1, 2, 1), "float32"), []
for line in (keras, tf_keras):
    models.append(line.Sequential([line.Input((2, 1)), line.layers.GRU(1), line.layers.Dense(1, name="d")]))
    models[-1].compile("sgd", "mse", run_eagerly=True)
losses, tapes = ("Loss", "__call__"), ("GradientTape", "gradient")
finders = list(sys.meta_path)
assert not hooked()

with capture.session("memory://"):
    empty = hooked()
    capture.tap("x", tf.ones(1))
    assert ("Layer", "__call__") in empty and hooked() == empty
    capture.watch(models[0], "d")
    assert not {losses, tapes, ("BaseOptimizer", "apply"), ("BaseSession", "_do_run")} & hooked()
    for number, model in enumerate(models):
        capture.watch(model, what=("batch", "id", "state", "weight_grad", "preactivation"), prefix=f"m{number}")
        capture.watch(model, "d", what="output_grad", prefix=f"g{number}")
        model.fit(x, x[:, 0], verbose=0)
    assert {losses, tapes} <= hooked()
assert not hooked()

# These end in another order than they began in.
session, patch = capture.session("memory://"), capture.patch(models[0], {"d/preactivation": abs})
session.__enter__()
patch.__enter__()
session.__exit__(None, None, None)
assert capture.peek(models[0], x, what="preactivation")["d/preactivation"] >= 0
patch.__exit__(None, None, None)
assert not hooked() and sys.meta_path == finders
"""


def test_unused_features_hook_nothing_and_all_is_put_back(tmp_path):
    """In a new process, since the hooks that a trace needs are in every later session."""
    done = subprocess.run([sys.executable, "-c", HOOKED], cwd=tmp_path, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_a_callback_list_gives_epochs_and_is_left_as_it_was(path, keras):
    model = scale(keras)
    model.compile("sgd", "mse")
    callbacks = keras.callbacks.CallbackList(add_history=True, model=model)
    before = list(callbacks.callbacks)
    with capture.session(path):
        capture.watch(model)
        model.fit(np.ones((1, 1)), np.ones(1), None, 2, 0, callbacks)
    assert (capture.open(path).index()["epoch"].tolist(), callbacks.callbacks) == ([0, 1], before)


@pytest.mark.parametrize("name", [*RECORDING, "launch"])
def test_help_names_every_argument_and_the_result(name):
    function = getattr(capture, name)
    names, hints = (
        [],
        typing.get_type_hints(function, localns={"pd": sys.modules["pandas"], "Run": capture.Run}),
    )
    for parameter in inspect.signature(function).parameters.values():
        keywords = typing.get_args(hints[parameter.name]) if parameter.kind is parameter.VAR_KEYWORD else ()
        names += keywords[0].__optional_keys__ if keywords and name == "session" else [parameter.name]
        assert keywords or parameter.name not in ("options", "tap_options")
    assert [part for part in (*names, "Returns", "Example") if f"{part}:" not in function.__doc__] == []


@pytest.mark.parametrize("name", [*RECORDING, pytest.param("launch", marks=pytest.mark.slow)])
def test_the_example_in_the_docstring(name, tmp_path, monkeypatch, request):
    if name == "launch":
        request.getfixturevalue("ray_connected")
    monkeypatch.chdir(tmp_path)
    names = {"capture": capture, "tf": tf, "keras": keras, "np": np, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(getattr(capture, name).__doc__, names, name, None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried
    assert not failed
